"""The attention back end that SGLang picks, and its pool's layout."""

from mlafuse.errors import InputError
from mlafuse.formats import CacheLayout
from mlafuse.hardware import GPUS, Gpu
from mlafuse.hardware.gpus import SM12X
from mlafuse.model import families
from mlafuse.model.checkpoint import Model
from mlafuse.model.layer import Cache

_CUDA = tuple(name for name, gpu in GPUS.items() if not gpu.is_rocm)
_ROCM = tuple(name for name, gpu in GPUS.items() if gpu.is_rocm)
_SM10X = ("sm100", "sm103")
# --attention-backend: the architectures on which it can serve MLA at all.
BACKENDS = {
    **dict.fromkeys(("dsa", "dsv4", "flex_attention", "torch_native", "triton"), tuple(GPUS)),
    **dict.fromkeys(("fa4", "flashinfer", "flashmla", "hpc_ops", "trtllm_mha"), _CUDA),
    **dict.fromkeys(("aiter", "wave"), _ROCM),
    "cutedsl_mla": _SM10X,
    "fa3": ("sm90",),
    "trtllm_mla": (*_SM10X, "sm110", *SM12X),
}
CACHE_DTYPES = (
    *("auto", "bf16", "bfloat16", "fp4_e4m3_block16", "fp4_mx_block16", "fp8", "fp8_e4m3"),
    *("fp8_e5m2", "int8", "mxfp8", "nvfp4"),
)
_PLAIN = ("auto", "bf16", "bfloat16")


def default_backend(model: Model, gpu: Gpu, heads: int) -> str:
    """The back end for an MLA model when none is named."""
    if model.sparse:
        return "dsv4" if model.family == families.DEEPSEEK_V4 else "dsa"
    if gpu.is_rocm:
        return "aiter" if heads in (16, 128) else "triton"
    if gpu.architecture in _SM10X:
        return "trtllm_mla" if model.family == families.DEEPSEEK else "flashinfer"
    return "fa3" if gpu.architecture == "sm90" else "triton"


def check(backend: str, gpu: Gpu) -> None:
    """Raise InputError for a back end that does not exist for the GPU."""
    if gpu.known and gpu.architecture not in BACKENDS[backend]:
        raise InputError(
            f"--attention-backend {backend}: it needs {', '.join(BACKENDS[backend])}, "
            f"and this is {gpu.architecture}"
        )


def cache(model: Model, gpu: Gpu, dtype: str, declared: str | None, aiter: bool) -> Cache:
    """The pool for this --kv-cache-dtype and what the checkpoint declares."""
    if model.family == families.DEEPSEEK_V4:
        return Cache("deepseek_v4", "the model has compressed caches of its own")
    if model.sparse:
        return _sparse(model, gpu, dtype, aiter)
    if dtype == "auto" and declared == "fp8":
        return Cache(CacheLayout.FP8, "the checkpoint declares an FP8 cache, stored unscaled")
    if dtype in _PLAIN:
        return Cache(CacheLayout.PLAIN, f"the KV cache dtype is {dtype}")
    # On ROCm, both FP8 names mean the GPU's own type.
    if dtype == "fp8_e4m3" or (dtype == "fp8_e5m2" and gpu.is_rocm):
        return Cache(CacheLayout.FP8, f"the pool holds {gpu.fp8_dtype} and applies no scale")
    return Cache(dtype, f"the KV cache dtype is {dtype}")


def _sparse(model: Model, gpu: Gpu, dtype: str, aiter: bool) -> Cache:
    if dtype not in (*_PLAIN, "fp8_e4m3"):
        raise InputError(f"--kv-cache-dtype {dtype}: sparse attention takes bfloat16 or fp8_e4m3")
    # ROCm reports gfx11 and gfx12 as capabilities 11 and 12.
    recent = (gpu.capability or 0) >= 100 or gpu.architecture in ("gfx1100", "gfx1201")
    if dtype == "auto" and (recent or (aiter and gpu.architecture == "gfx950")):
        dtype = "fp8_e4m3"
    if dtype in _PLAIN:
        return Cache(CacheLayout.PLAIN, "sparse attention keeps a bfloat16 cache here")
    own_reader = model.family == families.GLM_SPARSE and gpu.architecture in SM12X
    if gpu.is_rocm or (recent and not own_reader):
        return Cache(CacheLayout.FP8, f"sparse attention reads unscaled {gpu.fp8_dtype} rows here")
    return Cache(CacheLayout.DS_MLA, "sparse attention reads FP8 rows with their scales here")
