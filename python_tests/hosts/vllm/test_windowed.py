"""Steps through vLLM's real layers of DeepSeek-V4, posing as an H100, with csrc on the CPU."""

from collections import Counter
from pathlib import Path

import pytest
from torch.utils._pytree import tree_leaves

import attention_kernels
import posing
import v4_faults
import v4_on_cpu
import vllm_on_cpu
from configs import windowed, write
from mlafuse.bench import command
from mlafuse.fusions import WINDOWED, Fusion
from mlafuse.fusions.steps import Ours, ops_of
from mlafuse.hardware import GPUS
from mlafuse.runtime import backends
from mlafuse.runtime.readback import relative_error
from mlafuse.runtime.workload import Inputs
from mlafuse.settings import Backend, Settings
from v4_faults import changing

pytestmark = pytest.mark.vllm

HOOKED = WINDOWED - {Fusion.MXFP4_MOE_BLOCK} | {Fusion.INPUT_NORM_QUANT, Fusion.Q_NORM_QUANT}
SETTINGS = Settings(backend=Backend.REFERENCE, disable=frozenset({Fusion.MXFP4_MOE_BLOCK}))
PROLOGUE = {"input_projections": 3, "window_query": 3, "grouped_output": 3, "linear": 3}
# Name: the decoding tokens, all tokens, and our launches. The first boundary is the host's.
STEPS = {
    "decodes": (3, 3, {"hyper_connection": 5, "window_attention": 3, **PROLOGUE}),
    "a prompt beside them": (2, 4, {"hyper_connection": 5, "window_attention": 3, **PROLOGUE}),
    "a longer prompt": (1, 33, {"hyper_connection": 5, "window_attention": 3, "norm_quant": 6}),
}
FAULTS = v4_faults.FAULTS | {
    "another slot": ("window_query", changing("slots", abs), Fusion.WINDOW_PROJECTIONS),
    "no rotation": (
        "grouped_output",
        changing("positions", lambda p: 0 * p),
        Fusion.GROUPED_OUTPUT,
    ),
}


def reasons(config, model):
    found = vllm_on_cpu.fused(vllm_on_cpu.fuse(model, config, SETTINGS))
    return {name: found[name] for name in HOOKED}


def served(folder):
    config, model = v4_on_cpu.load(folder, 0, 4, 128, most_tokens=33)

    def step(name):
        return v4_on_cpu.step(config, model, decodes=STEPS[name][0], tokens=STEPS[name][1])

    with vllm_on_cpu.serving(config):
        stock = {name: step(name) for name in STEPS}
        found = {"on": reasons(config, model)}
        for name, (*want, stock_calls) in stock.items():
            with attention_kernels.our_kernels(*STEPS["decodes"][2], "norm_quant") as launched:
                *got, calls = step(name)
            found[name] = {
                "errors": list(map(relative_error, got, want)),
                "same calls": calls == stock_calls and len(calls),
                "launches": Counter(launched),
            }
    return found


def with_faults(folder):
    config, model = v4_on_cpu.load(folder, 4, most_tokens=5)
    with v4_faults.planted(FAULTS), vllm_on_cpu.serving(config):
        found = reasons(config, model)
    decoder = model.model.layers[0]
    hooks = {"forward", "_forward_decode", "_o_proj", "mlafuse_reader"}
    return found | {"left": sorted(hooks & {*vars(decoder.attn), *vars(decoder.hc_attn_fn)})}


def beside_the_peer(folder):
    """How far the steps that `mlafuse bench` times of vLLM are from ours."""
    from mlafuse.hosts.vllm.peer_windowed import WindowedSteps

    layer, planned = command._layer(write(folder, windowed(4)), 1, "fp8", SETTINGS)
    place = {"gpu": GPUS["sm90"], "backend": Backend.NATIVE, "device": vllm_on_cpu.CPU}
    work, errors = command._workload(layer, planned & HOOKED, **place, settings=SETTINGS), {}
    for name in ops_of(work):
        given = Inputs(work, tokens=2)
        with backends.using(Backend.REFERENCE, work.device):
            ours, theirs = (getattr(steps(work), name)(given) for steps in (Ours, WindowedSteps))
        if name != "window_prologue":  # which only calls two of the others
            pairs = zip(tree_leaves(ours), tree_leaves(theirs), strict=False)
            errors[name] = max(relative_error(*pair) for pair in pairs)
    return errors


def everything(folder):
    posing.pose_as_cuda(90)
    v4_on_cpu.stand_in()
    found = {"faults": with_faults(Path(folder, "faults"))}
    return found | {"peer": beside_the_peer(Path(folder, "peer"))} | served(Path(folder, "served"))


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("v4")
    return posing.run_in_subprocess(everything, folder, env={"TRITON_INTERPRET": "1"})


def test_every_hook_passes_the_proof(found):
    assert found["on"] == dict.fromkeys(HOOKED, True)


@pytest.mark.parametrize("name", STEPS)
def test_a_step_gives_the_hosts_output_around_the_same_steps_of_its_own(found, name):
    attention, residual = found[name]["errors"]
    assert found[name]["launches"] == STEPS[name][2]
    assert found[name]["same calls"] >= 4
    # In the largest batch our norms round to FP8 twice in each layer, by 2.7% each time.
    assert max(attention, residual) < (0.02 if "norm_quant" not in STEPS[name][2] else 0.08)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught_and_the_hook_withdrawn(found, fault):
    assert "of layer 0 with" in found["faults"][FAULTS[fault][2]]
    assert not found["faults"]["left"]


def test_the_benchmarks_peer_does_the_work_that_we_do(found):
    assert len(found["peer"]) == 5
    assert max(found["peer"].values()) < 0.02
