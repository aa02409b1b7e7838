"""How `explain` reads DeepSeek-V4. The tests of each host hold it to the built layers."""

import pytest

from configs import explained, windowed, write
from mlafuse.errors import InputError
from mlafuse.explain.prediction import explain
from mlafuse.explain.table import render
from mlafuse.fusions import WINDOWED, Fusion
from mlafuse.hardware import GPUS
from mlafuse.hosts.sglang.rules import line
from mlafuse.hosts.sglang.rules.windowed import FP8_WO_A
from mlafuse.settings import Settings

KINDS = ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]


@pytest.mark.parametrize(
    ("changes", "ratios"),
    [
        ({}, [1, 4, 128, 1, 1]),
        ({"layer_types": [*KINDS[::-1], KINDS[1]]}, [128, 4, 1, 4, 1]),
        ({"compress_ratios": None}, [128, 128, 128, 4, 1]),
    ],
)
def test_each_layer_pools_as_the_config_says_and_a_draft_never(changes, ratios):
    plan = explained(windowed(0, 4, 128, 0, num_nextn_predict_layers=1, **changes)).plan
    blocks = [planned.layer.windowed for planned in plan.layers]
    assert [block.shape.compress_ratio for block in blocks] == ratios
    assert [bool(block.indexer) for block in blocks] == [ratio == 4 for ratio in ratios]


def test_the_verdict_counts_its_own_fusions_and_quotes_its_own_gain():
    found = explained(windowed(0, 4))
    assert set(found.verdict.fusions) == WINDOWED | {Fusion.INPUT_NORM_QUANT, Fusion.Q_NORM_QUANT}
    assert "7 of 7" in found.verdict.summary and "never run" not in found.verdict.summary
    assert found.verdict.nearest_benchmark.title.startswith("DeepSeek-V4-Flash in vLLM")
    assert (
        "rope_store" not in render(found)
        and "rope_store" in found.as_json()["layers"][0]["fusions"]
    )


@pytest.mark.parametrize("environment", [{}, {FP8_WO_A: "1"}])
def test_sglang_gets_the_output_only_if_told_to_keep_wo_a_in_fp8(environment, tmp_path):
    words = ["--model-path", str(write(tmp_path, windowed(0, 4)))]
    options = line.read(words, environment).options
    found = explain(str(tmp_path), GPUS["sm90"], options, Settings())
    verdict = found.plan.layers[0].fusions[Fusion.GROUPED_OUTPUT]
    assert f"{6 + len(environment)} of 7" in found.verdict.summary
    assert verdict.enabled == bool(environment) == (f"{FP8_WO_A}=1" in found.command)
    assert verdict.enabled or f"{FP8_WO_A}=1" in verdict.reason


@pytest.mark.parametrize(
    ("changes", "launch"),
    [
        ({}, {"host": "sglang", "gpu": "B200"}),
        ({}, {"host": "sglang", "kv_cache_dtype": "bfloat16"}),
        ({}, {"host": "sglang", "prefill_context_parallel_size": 2, "tensor_parallel_size": 2}),
        ({"model_type": "deepseek_v41"}, {"host": "sglang"}),
        ({}, {"gpu": "B200"}),
        ({}, {"gpu": "MI355X"}),
        ({}, {"kv_cache_dtype": "bfloat16"}),
        ({}, {"attention_backend": "flashinfer_mla_sparse_dsv4"}),
        ({"architectures": ["DeepseekV41ForCausalLM"]}, {}),
    ],
)
def test_other_launches_get_nothing(changes, launch):
    assert not explained(windowed(0, 4, **changes), **launch).verdict.supported


@pytest.mark.parametrize(
    ("changes", "ranks", "cause"),
    [
        ({"compress_ratios": [0]}, 1, "compress_ratios.*each of the 2 layers"),
        ({"layer_types": ["sliding_attention", "dense"]}, 1, "layer_types"),
        ({}, 4, "o_groups.*2 groups cannot be split"),
    ],
)
def test_a_config_that_no_host_could_build_is_refused(changes, ranks, cause):
    with pytest.raises(InputError, match=cause):
        explained(windowed(0, 4, **changes), tensor_parallel_size=ranks)
