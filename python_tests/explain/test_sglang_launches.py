"""The plan of each SGLang launch that people are known to run.

hosts/sglang/test_posing.py holds the adapter to the prediction for these models, GPUs and settings.
"""

from collections import Counter

import pytest

from configs import explained, fp8, model

V3 = {"num_hidden_layers": 61, "first_k_dense_replace": 3, "num_nextn_predict_layers": 1}
V3 |= {"hidden_size": 7168, "q_lora_rank": 1536, "num_attention_heads": 128}
R1 = model(fp8(), **V3)
V32 = R1 | {"architectures": ["DeepseekV32ForCausalLM"], "index_topk": 2048}
V32 |= {"quantization_config": fp8(scale_fmt="ue8m0")}
GLM = R1 | {"architectures": ["GlmMoeDsaForCausalLM"], "index_topk": 2048}
GLM |= {"num_hidden_layers": 78, "hidden_size": 6144, "q_lora_rank": 2048}
GLM |= {"num_attention_heads": 64, "qk_nope_head_dim": 192, "v_head_dim": 256}
GLM |= {"indexer_rope_interleave": True}
FP8, EAGLE = {"kv_cache_dtype": "fp8"}, {"speculative_algorithm": "eagle"}
PROLOGUE = "input_norm_quant q_norm_quant rope_store decode_query concat_k"
SMALL_BATCHES = "projections index_projections decode_attention o_proj"
BESIDE_AITER = "input_norm_quant concat_k store_kv"


def fused(config, gpu, **options):
    """The back end, the heads of a rank, and in how many layers each fusion is on."""
    found = explained(config, gpu, host="sglang", tensor_parallel_size=8, **options)
    layers = found.plan.layers
    on = Counter(name for each in layers for name, it in each.fusions.items() if it.enabled)
    return found.attention_backend, layers[0].layer.mla.shape.num_heads, on


@pytest.mark.parametrize(
    ("config", "gpu", "options", "backend", "heads", "fusions"),
    [
        (
            *(V32, "H200", EAGLE | {"attn_dp_size": 8}),
            *("dsa", 128, f"{PROLOGUE} indexer projections index_projections"),
        ),
        (GLM, "H200", EAGLE, "dsa", 8, f"{PROLOGUE} {SMALL_BATCHES} sparse_attention"),
        (V32, "B200", EAGLE | {"attn_dp_size": 8}, "dsa", 128, f"{PROLOGUE} indexer store_kv"),
        (R1, "B200", FP8 | EAGLE, "trtllm_mla", 16, f"{PROLOGUE} store_kv"),
        (
            *(GLM, "H200", FP8 | {"cpu_offload_gb": 64, "enforce_eager": True}),
            *("dsa", 8, f"{PROLOGUE} store_kv sparse_attention"),
        ),
        (R1, "MI300X", FP8 | {"aiter": True}, "aiter", 16, BESIDE_AITER),
        (GLM, "MI300X", FP8 | {"aiter": True}, "dsa", 8, BESIDE_AITER),
    ],
)
def test_the_plan_of_a_launch(config, gpu, options, backend, heads, fusions):
    everywhere = dict.fromkeys(fusions.split(), config["num_hidden_layers"] + 1)
    assert fused(config, gpu, **options) == (backend, heads, everywhere)


@pytest.mark.parametrize(("groups", "layers"), [(8, 62), (2, 5)])
def test_an_all_to_all_costs_the_input_norm_only_where_ranks_share_heads(groups, layers):
    *_, on = fused(R1, "H200", attn_dp_size=groups, moe_a2a_backend="deepep")
    assert (on["input_norm_quant"], on["q_norm_quant"], on["rope_store"]) == (layers, 62, 62)


@pytest.mark.parametrize(
    ("quantised", "ranks", "layers"), [(True, 4, 62), (True, 2, 0), (False, 8, 62), (False, 4, 0)]
)
def test_a_wide_o_proj_stays_with_the_host(quantised, ranks, layers):
    config = R1 if quantised else {k: v for k, v in R1.items() if k != "quantization_config"}
    plan = explained(config, "H200", host="sglang", tensor_parallel_size=ranks).plan
    assert sum(each.fusions["o_proj"].enabled for each in plan.layers) == layers
