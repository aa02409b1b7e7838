"""Whatever vLLM is installed, a dense and a sparse model compute what stock does, and call a KV
connector as it does. scripts/try-host runs these on any release."""

import pytest

import posing
from changed_hosts import with_changed_method
from hosts.vllm.test_proof import MODELS, outcome
from mlafuse.hosts.vllm.seams import HOST

pytestmark = pytest.mark.vllm

INTERPRETED = {"TRITON_INTERPRET": "1"}
BYPASSED = {
    "block": "vllm.model_executor.layers.mla:MultiHeadLatentAttentionWrapper.forward",
    "sparse": "vllm.models.deepseek_v32.attention:DeepseekV32Attention.forward",
}


def _serve(name):
    posing.pose_as_cuda(90)
    return outcome(MODELS[name][0])


def served(name, environment):
    """The fusions that are on, and the warnings, of a model that has been held to stock."""
    found = posing.run_in_subprocess(_serve, name, env=INTERPRETED | environment)
    assert max(found["errors"]) < 0.12  # three FP8 steps in each of two layers
    assert found["calls"][0] == found["calls"][1]
    return [name for name, on in found["fusions"].items() if on is True], found


@pytest.mark.parametrize("name", BYPASSED)
def test_it_is_fused_and_right(name):
    fused, found = served(name, {})
    if any(HOST.version in it.not_in and BYPASSED[name] in it.symbols for it in HOST.seams):
        assert "rope_store" not in fused and "concat_k" in fused
    else:
        assert (set(fused), found["warnings"]) == ({*MODELS[name][1].split(), "o_proj"}, [])
        for calls in found["calls"][0]:
            steps = [call.split()[0] for call in calls]
            assert steps.count("wait") == steps.count("save") == 2


@pytest.mark.parametrize("name", BYPASSED)
def test_a_changed_function_runs_and_costs_only_the_fusions_that_pass_it_by(name, tmp_path):
    environment = with_changed_method(tmp_path, BYPASSED[name], "positions = positions * 3")
    fused, found = served(name, environment)
    assert "rope_store" not in fused and "concat_k" in fused
    assert BYPASSED[name].replace(":", ".") in found["fusions"]["rope_store"]
    assert HOST.version in found["warnings"][0]
    assert found["strictly"].startswith("MLAFUSE_STRICT=1")
