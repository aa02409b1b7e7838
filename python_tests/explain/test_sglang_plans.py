"""Which fusions SGLang gets, and what the operator is told about FlashMLA."""

import pytest

from configs import compressed, explained, fp8, model, wrapped
from mlafuse.errors import InputError
from mlafuse.fusions import PROLOGUE

FP8 = {"kv_cache_dtype": "fp8"}
FLASHMLA = {"attention_backend": "flashmla"}
FLASHINFER = {"attention_backend": "flashinfer"}
PREFILL_CP = {"tensor_parallel_size": 2, "prefill_context_parallel_size": 2}
TREE = {"speculative_algorithm": "eagle", "speculative_eagle_topk": 4}
HARMLESS = {"tensor_parallel_size": 4, "attn_dp_size": 2, "pipeline_parallel_size": 2}
HARMLESS |= {"enable_dbo": True, "cpu_offload_gb": 4, "speculative_algorithm": "eagle3"}
NORMS, COPIES = {"input_norm_quant", "q_norm_quant"}, {"concat_k", "store_kv", "gather_kv"}
ALL = NORMS | COPIES | {"rope_store", "decode_query"}
SPARSE = model(fp8(), architectures=["DeepseekV32ForCausalLM"], index_topk=2048)
SCALED = model(compressed("token") | {"kv_cache_scheme": {"type": "float", "num_bits": 8}})


@pytest.mark.parametrize(
    ("config", "gpu", "options", "fused"),
    [
        (model(fp8()), "H100", FP8, ALL - {"concat_k"}),
        (model(fp8()), "H100", FP8 | FLASHMLA, ALL),
        (model(fp8()), "H100", {}, ALL - {"gather_kv", "store_kv"}),
        (model(compressed("token")), "H100", FP8 | FLASHMLA, ALL - {"decode_query"}),
        (model(), "H100", FP8 | FLASHMLA, ALL - {"input_norm_quant", "q_norm_quant"}),
        (model(fp8()), "H100", FP8 | {"attention_backend": "triton"}, ALL - {"gather_kv"}),
        (model(fp8()), "H100", FP8 | {"attention_backend": "fa4"}, NORMS | {"store_kv"}),
        (model(fp8()), "H100", FP8 | FLASHMLA | {"enable_lora": True}, COPIES),
        (model(fp8()), "H100", FP8 | FLASHMLA | {"batch_invariant": True}, COPIES),
        (model(fp8()), "H100", FP8 | {"decode_context_parallel_size": 2}, NORMS | {"store_kv"}),
        (model(fp8()), "H100", FP8 | PREFILL_CP, NORMS | {"store_kv"}),
        (model(fp8()), "H100", FP8 | TREE, ALL - {"concat_k", "gather_kv"}),
        (model(fp8()), "H100", FP8 | FLASHMLA | HARMLESS, ALL),
        (model(fp8()), "H100", FP8 | FLASHINFER | HARMLESS, ALL - {"gather_kv"}),
        (model(fp8()), "H100", {"kv_cache_dtype": "fp8_e5m2"}, NORMS | {"concat_k"}),
        (model(fp8(), llama_4_scaling={"beta": 0.1}), "H100", FP8 | FLASHMLA, ALL),
        (wrapped(fp8()), "H100", FP8 | FLASHMLA, ALL),
        (SCALED, "H100", {"attention_backend": "triton"}, ALL - {"gather_kv", "decode_query"}),
        (SPARSE, "H100", FP8, ALL - {"gather_kv"} | {"indexer"}),
        (SPARSE, "H100", {}, ALL - {"gather_kv", "store_kv"} | {"indexer"}),
        (SPARSE, "H100", FP8 | {"enable_hisparse": True}, NORMS | {"concat_k"}),
    ],
)
def test_what_the_hooks_take(config, gpu, options, fused):
    verdicts = explained(config, gpu, host="sglang", **options).plan.layers[0].fusions
    assert {name for name in PROLOGUE if verdicts[name].enabled} == fused


@pytest.mark.parametrize(
    ("options", "fused"),
    [
        (FP8, "decode_attention o_proj"),
        (FLASHINFER, "o_proj"),
        (TREE, "o_proj"),
        (PREFILL_CP, "o_proj"),
        ({"enable_lora": True}, ""),
        ({"cpu_offload_gb": 4}, ""),
    ],
)
def test_what_follows_the_prologue(options, fused):
    layer = explained(model(fp8()), "H100", host="sglang", **options).plan.layers[0]
    assert list(filter(layer.has, ["decode_attention", "o_proj"])) == fused.split()


def test_dp_attention_gives_each_rank_more_heads():
    options = {"host": "sglang", "tensor_parallel_size": 8, "attn_dp_size": 4}
    assert explained(model(), **options).plan.layers[0].layer.mla.shape.num_heads == 8


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"attn_dp_size": 2}, "--attn-dp-size is SGLang's; vLLM has no such flag"),
        ({"host": "sglang", "kv_transfer_config": "{}"}, "is vLLM's; SGLang has no such flag"),
        ({"host": "sglang", "attn_dp_size": 2}, "--tensor-parallel-size 1 must be a multiple"),
        ({"host": "sglang", "attn_dp_size": 2, "tensor_parallel_size": 5}, "must be a multiple"),
        ({"host": "sglang", "moe_a2a_backend": "deep"}, "valid values are deepep"),
    ],
)
def test_settings_that_cannot_be_are_refused(options, said):
    with pytest.raises(InputError, match=said):
        explained(model(), **options)


@pytest.mark.parametrize(
    ("config", "gpu", "options", "said"),
    [
        (model(fp8()), "H100", FP8, "--attention-backend flashmla decodes"),
        (model(fp8()), "H100", FP8 | {"attention_backend": "flashinfer"}, "flashmla decodes"),
        (model(fp8()), "H100", {}, None),
        (model(fp8()), "H100", FP8 | FLASHMLA, None),
        (model(fp8()), "H100", FP8 | {"decode_context_parallel_size": 2}, None),
        (model(fp8()), "B200", FP8 | {"attention_backend": "flashinfer"}, None),
        (SCALED, "H100", FP8, None),
        (SCALED, "H100", FP8 | FLASHMLA, "wrong answers with an FP8 cache and a k_scale"),
    ],
)
def test_flashmla_is_advised_only_where_it_is_safe(config, gpu, options, said):
    notes = explained(config, gpu, host="sglang", **options).notes
    assert [said in each for each in notes if "flashmla" in each] == ([True] if said else [])
