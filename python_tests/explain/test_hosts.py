"""Each host's choice of GEMM, attention back end and cache."""

import pytest

from configs import compressed, explained, first, fp8, model, modelopt, quark
from mlafuse.errors import InputError
from mlafuse.settings import Settings

SPARSE = model(fp8(), architectures=["DeepseekV32ForCausalLM"], index_topk=2048)
SGLANG = {"host": "sglang"}


@pytest.mark.parametrize(
    ("quantization", "gpu", "options", "accepts"),
    [
        (fp8(), "H100", {}, "fp8-group128:tma:ue8m0:swap_ab"),
        (fp8(), "H100", {"linear_backend": "deep_gemm"}, "fp8-group128:tma:ue8m0"),
        (fp8(), "H100", {"dtype": "half"}, "fp8-group128:column"),
        (fp8(), "B200", {}, "fp8-group128:packed:ue8m0"),
        (fp8(), "L40S", {}, "None"),
        (fp8(), "L40S", {"linear_backend": "triton"}, "fp8-group128"),
        (fp8(), "MI300X", {}, "fp8-group128"),
        (fp8(block=None), "MI300X", {}, "None"),
        (compressed("token"), "H100", {}, "fp8-token:reciprocal"),
        (compressed("token"), "H100", {"enforce_eager": True}, "fp8-token"),
        (compressed("token"), "MI355X", {}, "fp8-token:reciprocal"),
        (compressed("token"), "MI355X", {"aiter": True}, "None"),
        (compressed("token"), "MI355X", {"enforce_eager": True}, "None"),
        (quark("tensor"), "H100", {}, "None"),
        (fp8(), "H100", SGLANG, "fp8-group128:tma:fast_group"),
        (fp8(scale_fmt="ue8m0"), "H100", SGLANG, "fp8-group128:tma:ue8m0:fast_group"),
        (fp8(), "H100", SGLANG | {"dtype": "float16"}, "None"),
        (fp8(), "B200", SGLANG, "fp8-group128:packed:ue8m0:fast_group"),
        (fp8(), "sm120", SGLANG, "None"),
        (fp8(), "L40S", SGLANG, "fp8-group128:fast_group"),
        (fp8(), "MI300X", SGLANG | {"aiter": True}, "fp8-group128"),
        (quark("token"), "MI300X", SGLANG | {"aiter": True}, "None"),
        (quark("token"), "MI355X", SGLANG | {"aiter": True}, "fp8-token"),
    ],
)
def test_what_the_gemm_accepts(quantization, gpu, options, accepts):
    assert str(first(model(quantization), gpu, **options)[0].inputs[0].accepts) == accepts


FP8 = {"kv_cache_dtype": "fp8"}


@pytest.mark.parametrize(
    ("config", "gpu", "options", "backend", "layout", "size"),
    [
        (model(), "H100", {}, "FLASH_ATTN_MLA", "16-bit", 1152),
        (model(), "H100", FP8, "FLASHMLA", "fp8", 576),
        (model(modelopt("FP8", kv_cache_quant_algo="FP8")), "H100", {}, "FLASHMLA", "fp8", 576),
        (model(kv_lora_rank=128), "H100", {}, "TRITON_MLA", "16-bit", 384),
        (model(), "MI300X", {"aiter": True}, "ROCM_AITER_MLA", "16-bit", 1152),
        (SPARSE, "H100", FP8, "FLASHMLA_SPARSE", "fp8_ds_mla", 656),
        (SPARSE, "B200", FP8, "FLASHINFER_MLA_SPARSE", "fp8", 576),
        (SPARSE, "sm120", {}, "FLASHINFER_MLA_SPARSE_SM120", "fp8_ds_mla", 656),
        (SPARSE, "MI300X", FP8, "ROCM_AITER_MLA_SPARSE", "fp8", 576),
        (model(), "B200", SGLANG | FP8, "trtllm_mla", "fp8", 576),
        (model(), "H100", SGLANG | {"kv_cache_dtype": "fp8_e5m2"}, "triton", "fp8_e5m2", None),
        (SPARSE, "H100", SGLANG, "dsa", "16-bit", 1152),
        (SPARSE, "H100", SGLANG | FP8, "dsa", "fp8_ds_mla", 656),
        (SPARSE, "B200", SGLANG, "dsa", "fp8", 576),
        (SPARSE, "MI300X", SGLANG | FP8, "dsa", "fp8", 576),
    ],
)
def test_attention_and_cache(config, gpu, options, backend, layout, size):
    explanation = explained(config, gpu, **options)
    cache = explanation.plan.kv_cache()
    assert explanation.attention_backend == backend
    assert (cache["layout"], cache["bytes_per_token"]) == (layout, size)


@pytest.mark.parametrize(
    ("options", "feature"),
    [
        ({"prefill_context_parallel_size": 2}, "prefill context parallelism"),
        ({"enable_hisparse": True}, "HiSparse"),
        ({"enable_lora": True}, "LoRA"),
        ({"batch_invariant": True}, "batch-invariant mode"),
    ],
)
def test_a_flag_reaches_the_adapter_s_rule(options, feature):
    (obstacle,) = explained(model(), **options).plan.launch.obstacles
    assert feature in obstacle.reason


@pytest.mark.parametrize(
    ("gpu", "options", "message"),
    [
        ("sm120", {"moe_backend": "cutlass"}, "not sm120.*triton"),
        ("A100", {"linear_backend": "deep_gemm"}, "--linear-backend deep_gemm.*sm80"),
        ("H100", FP8 | {"attention_backend": "flash_attn_mla"}, "FLASHMLA or TRITON_MLA can"),
        ("H100", {"quantization": "awq"}, "is quantised with fp8"),
        ("H100", {"quantization": "fp9"}, "valid values are fp8,"),
        ("H100", SGLANG | {"quantization": "w8a8_fp8"}, "already quantised"),
        ("H100", SGLANG | {"linear_backend": "cutlass"}, "needs sm120"),
        ("H100", {"aiter": True}, "needs an AMD GPU"),
        ("H100", {"tensor_parallel_size": 3}, "16 heads"),
        ("H100", {"tensor_parallel_size": 0}, "at least 1"),
        ("H100", {"speculative_config": "mtp"}, "not valid JSON"),
        ("H100", SGLANG | {"attention_backend": "trtllm_mla"}, "needs sm100.*this is sm90"),
        ("H100", {"host": "tgi"}, "vllm, sglang"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(gpu, options, message):
    with pytest.raises(InputError, match=message):
        explained(model(fp8()), gpu, **options)


@pytest.mark.parametrize("host", ["vllm", "sglang"])
def test_a_moe_back_end_must_be_one_of_the_host_s_whatever_the_experts(host):
    with pytest.raises(InputError, match="--moe-backend: unknown value 'nope'"):
        explained(model(), host=host, moe_backend="nope")
    plan = explained(model(fp8()), "B200", host=host, moe_backend="flashinfer_cutedsl").plan
    assert plan.moe.selected == "flashinfer_cutedsl"


def test_notes_tell_of_what_the_table_cannot_show():
    unset = {key: value for key, value in model().items() if key != "q_lora_rank"}
    strict = {"given": {"settings": Settings(strict=True)}}
    assert explained(model(), **strict).notes == ()
    assert "q_lora_rank: absent" in explained(unset).notes[0]
    assert "MLAFUSE_STRICT" in explained(model(), dtype="float32", **strict).notes[0]
    assert "all-reduce" in explained(model(fp8()), tensor_parallel_size=8).notes[0]
    assert "changes nothing" in explained(model(fp8()), quantization="fp8_per_block").notes[0]
