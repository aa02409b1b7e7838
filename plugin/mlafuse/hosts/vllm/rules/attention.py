"""The MLA back end that vLLM picks, and the cache dtype that its layers end up with."""

from mlafuse.hardware import Gpu
from mlafuse.hardware.gpus import AITER_GPUS
from mlafuse.model import families
from mlafuse.model.checkpoint import Model

_PLAIN = ("auto", "bfloat16", "float16")
_FP8 = ("fp8", "fp8_e4m3")
# Back end: the cache dtypes that it reads.
BACKENDS = {
    "FLASH_ATTN_MLA": _PLAIN,
    "FLASHMLA": (*_PLAIN, *_FP8),
    "FLASHINFER_MLA": (*_PLAIN, *_FP8),
    "TOKENSPEED_MLA": _FP8,
    "CUTLASS_MLA": (*_PLAIN, *_FP8),
    "TRITON_MLA": (*_PLAIN, *_FP8),
    "ROCM_AITER_MLA": (*_PLAIN, *_FP8, "fp8_e5m2"),
    "ROCM_AITER_TRITON_MLA": (*_PLAIN, *_FP8, "fp8_e5m2"),
    "FLASH_ATTN_MLA_SPARSE": _PLAIN,
    "FLASH_ATTN_MLA_SPARSE_FA4": ("auto", "bfloat16"),
    "FLASHMLA_SPARSE": ("auto", "bfloat16", "fp8", "fp8_ds_mla", "nvfp4_ds_mla"),
    "FLASHINFER_MLA_SPARSE": (*_PLAIN, *_FP8),
    "FLASHINFER_MLA_SPARSE_SM90": ("auto", "bfloat16", *_FP8),
    "FLASHINFER_MLA_SPARSE_SM120": ("auto", *_FP8, "fp8_ds_mla"),
    "ROCM_AITER_MLA_SPARSE": (*_PLAIN, *_FP8, "fp8_ds_mla", "mxfp4_mla"),
}
CACHE_DTYPES = (
    *(*_PLAIN, *_FP8, "fp8_e5m2", "fp8_ds_mla", "nvfp4_ds_mla", "mxfp4_mla", "nvfp4"),
    # No MLA back end reads these, but another model's norms can be fused beside them.
    *("fp8_inc", "fp8_per_token_head", "int4_per_token_head", "int8_per_token_head"),
    *("nvfp4_4over6", "nvfp4_4over6_swa_fp8", "nvfp4_swa_fp8", "octave_k3v3", "octave_k3v4"),
    *("octave_k3v3_compact", "turboquant_3bit_nc", "turboquant_4bit_nc", "turboquant_k3v4_nc"),
    *("turboquant_k8v4", "ultraquant_4bit"),
)


def requested_dtype(model: Model, gpu: Gpu, flag: str, declared: str | None) -> tuple[str, str]:
    """The cache dtype with which vLLM looks for a back end, and why, if not for the flag."""
    if flag == "auto" and declared:
        return {"fp8": "fp8_e4m3"}.get(declared, declared), "the checkpoint declares it"
    if flag == "auto" and model.family == families.GLM_SPARSE and _major(gpu) == 10:
        return "fp8_e4m3", "vLLM's default for this model and GPU"
    if flag == "bfloat16" and model.family == families.DEEPSEEK_SPARSE:
        return "auto", ""
    return flag, ""


def usable(model: Model, gpu: Gpu, cache_dtype: str, heads: int, aiter: bool) -> list[str]:
    """The back ends that can serve the model, in vLLM's order of preference."""
    if model.sparse:
        order = _sparse(gpu, cache_dtype, heads)
    elif gpu.is_rocm:
        order = ["TRITON_MLA"]
        if aiter and gpu.architecture in AITER_GPUS:
            order = ["ROCM_AITER_MLA", "TRITON_MLA", "ROCM_AITER_TRITON_MLA"]
    else:
        order = _dense(model, gpu, cache_dtype)
    return [name for name in order if cache_dtype in BACKENDS[name]]


def stored_dtype(backend: str | None, cache_dtype: str) -> str:
    """The layer's own cache dtype: two sparse back ends replace what was asked for."""
    if backend == "FLASHINFER_MLA_SPARSE_SM120" or (backend, cache_dtype) == (
        "FLASHMLA_SPARSE",
        "fp8",
    ):
        return "fp8_ds_mla"
    return cache_dtype


def _major(gpu: Gpu) -> int:
    return (gpu.capability or 0) // 10


def _dense(model: Model, gpu: Gpu, cache_dtype: str) -> list[str]:
    shape = model.mla
    assert shape is not None
    nope, rope = shape.qk_nope_head_dim, shape.qk_rope_head_dim
    usual = shape.kv_lora_rank + rope in (320, 512, 576)
    hopper, blackwell = usual and _major(gpu) == 9, usual and _major(gpu) == 10
    fits = {
        "FLASH_ATTN_MLA": hopper,
        "FLASHMLA": hopper,
        "FLASHINFER_MLA": blackwell and nope in (64, 128, 192),
        "TOKENSPEED_MLA": blackwell and (nope, rope, shape.v_head_dim) == (128, 64, 128),
        "CUTLASS_MLA": blackwell,
        "TRITON_MLA": cache_dtype not in _FP8 or gpu.fp8_gemm,
    }
    return [name for name in fits if fits[name]]


def _sparse(gpu: Gpu, cache_dtype: str, heads: int) -> list[str]:
    if gpu.is_rocm:
        return ["ROCM_AITER_MLA_SPARSE"]
    blackwell = ["FLASHINFER_MLA_SPARSE", "FLASHMLA_SPARSE"]
    if cache_dtype in _PLAIN and heads > 16:
        blackwell.reverse()
    elif heads in (8, 16):
        blackwell.insert(0, "FLASH_ATTN_MLA_SPARSE_FA4")
    return {
        9: ["FLASH_ATTN_MLA_SPARSE", "FLASHMLA_SPARSE", "FLASHINFER_MLA_SPARSE_SM90"],
        10: blackwell,
        12: ["FLASHINFER_MLA_SPARSE_SM120"],
    }.get(_major(gpu), [])
