"""The plan for sparse attention layers in vLLM."""

import pytest

from configs import explained, fp8, model, names
from mlafuse.errors import InputError
from mlafuse.fusions import PROLOGUE, Fusion
from mlafuse.settings import Settings

PROJECTED = {Fusion.PROJECTIONS, Fusion.INDEX_PROJECTIONS}
ALL = PROLOGUE - PROJECTED - {Fusion.INPUT_NORM, Fusion.STORE_KV, Fusion.GATHER_KV}
APART = {Fusion.INPUT_NORM_QUANT, Fusion.CONCAT_K}


def sparse(quantization=None, **changes):
    architectures = ["DeepseekV32ForCausalLM"]
    sizes = {"num_hidden_layers": 6, "num_nextn_predict_layers": 0, "index_topk": 2048}
    return model(quantization or fp8(), architectures=architectures, **sizes | changes)


def verdicts(config, *args, **options):
    return [planned.fusions for planned in explained(config, *args, **options).plan.layers]


def fused(fusions):
    return {name for name in PROLOGUE & fusions.keys() if fusions[name].enabled}


@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_on_hopper_all_is_fused_but_the_first_input_norm(cache):
    first, second, *_ = verdicts(sparse(), kv_cache_dtype=cache)
    assert fused(first) == ALL - {Fusion.INPUT_NORM_QUANT}
    assert fused(second) == ALL
    assert "wk_weights_proj gets a 16-bit copy" in second[Fusion.INPUT_NORM_QUANT].reason
    assert "copy" not in second[Fusion.Q_NORM_QUANT].reason


def test_an_unquantised_indexer_gets_a_copy_of_the_q_norm():
    layers = verdicts(sparse(fp8(ignored_layers=names(1, "indexer.wq_b"))))
    copies = [
        "wq_b gets a 16-bit copy" in fusions[Fusion.Q_NORM_QUANT].reason for fusions in layers
    ]
    assert copies == [False, True, False, False, False, False]


@pytest.mark.parametrize(
    ("changes", "selecting"),
    [
        ({"index_topk_pattern": "FSSF"}, [0, 3, 4, 5]),
        ({"index_topk_freq": 2}, [0, 1, 3, 5]),
        ({"index_topk_freq": 3, "index_skip_topk_offset": 1}, [0, 3]),
        ({"indexer_types": ["full", "shared"] * 3, "index_topk_freq": 5}, [0, 2, 4]),
    ],
)
def test_layers_that_reuse_a_selection_fuse_the_rest(changes, selecting):
    layers = verdicts(sparse(**changes))
    assert [i for i, fusions in enumerate(layers) if fusions[Fusion.INDEXER].enabled] == selecting
    assert all(fusions[Fusion.ROPE_STORE].enabled for fusions in layers)


@pytest.mark.parametrize(
    ("changes", "options", "reason"),
    [
        ({}, {}, "decode batches of up to 32 tokens"),
        ({"index_n_heads": 12}, {}, "a multiple of 8 heads, got 12"),
        ({"index_topk_pattern": "FS"}, {}, "the layer has no indexer"),
        ({}, {"cpu_offload_gb": 4}, "offloaded weights"),
        ({}, {"enable_lora": True}, "LoRA"),
    ],
)
def test_the_indexer_joins_the_fused_projections(changes, options, reason):
    layer = verdicts(sparse(hidden_size=7168, q_lora_rank=1536, **changes), **options)[1]
    assert reason in layer[Fusion.INDEX_PROJECTIONS].reason
    assert layer[Fusion.INDEX_PROJECTIONS].enabled == (not changes and not options)
    assert layer[Fusion.PROJECTIONS].enabled == (not options)


def test_a_list_of_indexers_must_cover_every_layer():
    with pytest.raises(InputError, match="indexer_types: expected one entry for each of the 6"):
        verdicts(sparse(indexer_types=["full"]))


@pytest.mark.parametrize(
    ("gpu", "options", "reason"),
    [
        ("B200", {}, "on sm100"),
        ("MI300X", {}, "on gfx942"),
        ("H100", {"dtype": "float16"}, "in float16"),
        ("H100", {"attention_backend": "flashmla_sparse"}, "with FLASHMLA_SPARSE and the 16-bit"),
        ("H100", {"kv_cache_dtype": "fp8_e4m3"}, "with FLASHINFER_MLA_SPARSE_SM90"),
        ("H100", {"enable_hisparse": True}, "HiSparse"),
        ("H100", {"prefill_context_parallel_size": 2}, "prefill context parallelism"),
    ],
)
def test_where_the_hosts_kernels_stay_the_input_norm_is_still_ours(gpu, options, reason):
    layer = verdicts(sparse(), gpu, **options)[1]
    assert reason in layer[Fusion.ROPE_STORE].reason
    assert fused(layer) == APART


def test_other_heads_stand_the_forward_pass_down():
    layer = verdicts(sparse(index_head_dim=64))[1]
    assert fused(layer) == APART
    assert "got 64 and 64" in layer[Fusion.INDEXER].reason


@pytest.mark.parametrize("fusion", sorted(ALL))
def test_turning_one_fusion_off(fusion):
    layer = verdicts(sparse(), given={"settings": Settings(disable=frozenset({fusion}))})[1]
    if fusion in (Fusion.ROPE_STORE, Fusion.DECODE_QUERY, Fusion.INDEXER):
        assert fused(layer) == APART
        assert f"needs {fusion}" in layer[Fusion.Q_NORM_QUANT].reason
    else:
        assert fused(layer) == ALL - {fusion}
