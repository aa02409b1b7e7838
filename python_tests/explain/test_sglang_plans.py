"""Which fusions SGLang gets, and what the operator is told about FlashMLA."""

import pytest

from checkpoint.configs import compressed, explained, fp8, model
from mlafuse.settings import Fusion

FP8 = {"kv_cache_dtype": "fp8"}
FLASHMLA = {"attention_backend": "flashmla"}
ALL = {"input_norm_quant", "q_norm_quant", "rope_store", "decode_query", "concat_k"}
ALL |= {"store_kv", "gather_kv"}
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
        (model(fp8()), "H100", FP8 | {"attention_backend": "triton"}, {"store_kv"}),
        (model(fp8()), "H100", FP8 | {"enable_lora": True}, {"store_kv"}),
        (model(fp8()), "H100", FP8 | {"decode_context_parallel_size": 2}, {"store_kv"}),
        (model(fp8()), "H100", FP8 | {"batch_invariant": True}, set()),
        (
            model(fp8()),
            "H100",
            {"kv_cache_dtype": "fp8_e5m2"},
            {"input_norm_quant", "q_norm_quant"},
        ),
        (model(fp8()), "B200", FP8, {"store_kv"}),
        (SPARSE, "H100", FP8, ALL - {"concat_k", "gather_kv"}),
        (SPARSE, "H100", {}, set()),
        (SPARSE, "MI300X", FP8, {"store_kv"}),
    ],
)
def test_what_the_hooks_take(monkeypatch, config, gpu, options, fused):
    monkeypatch.setattr("mlafuse.plan.sglang.UNPROVEN", ())
    verdicts = explained(config, gpu, host="sglang", **options).plan.layers[0].fusions
    assert {name for name in Fusion if verdicts[name].enabled} == fused


@pytest.mark.parametrize("config", [model(fp8()), SPARSE])
def test_only_the_store_is_on_until_an_engine_has_proved_the_rest(config):
    verdicts = explained(config, "H100", host="sglang", **FP8).plan.layers[0].fusions
    assert {name for name in Fusion if verdicts[name].enabled} == {"store_kv"}
    assert "not verified in an SGLang engine" in verdicts[Fusion.ROPE_STORE].reason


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
