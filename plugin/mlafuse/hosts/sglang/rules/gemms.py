"""The FP8 GEMM that SGLang picks for a linear layer, and the scales that it takes."""

from mlafuse.errors import InputError
from mlafuse.formats import Activation, Quant, Rule, ScaleLayout
from mlafuse.hardware import GPUS, Gpu
from mlafuse.hardware.gpus import SM12X
from mlafuse.model.checkpoint import Scheme

_SM10X = ("sm100", "sm103")
_BLACKWELL = (*_SM10X, "sm110", *SM12X)
# --fp8-gemm-backend: the architectures that have it.
BLOCK_BACKENDS = {
    "deep_gemm": ("sm90", *_BLACKWELL),
    "flashinfer_deepgemm": ("sm90",),
    "flashinfer_trtllm": _SM10X,
    "flashinfer_cutlass": _BLACKWELL,
    "flashinfer_cutedsl": _BLACKWELL,
    "cutlass": SM12X,
    "aiter": ("gfx942", "gfx950"),
    "triton": tuple(GPUS),
}
_AUTOMATIC = dict.fromkeys(("sm90", *_SM10X), "deep_gemm") | dict.fromkeys(SM12X, "cutlass")


def block(
    gpu: Gpu, scheme: Scheme, shape: tuple[int, int], dtype: str, backend: str, aiter: bool
) -> tuple[str, Activation | None]:
    """The GEMM for block weights, and the form that it accepts."""
    where = gpu.architecture
    if backend == "auto":
        automatic_aiter = aiter and where in BLOCK_BACKENDS["aiter"]
        backend = "aiter" if automatic_aiter else _AUTOMATIC.get(where, "triton")
    elif where not in BLOCK_BACKENDS[backend] or (backend == "aiter" and not aiter):
        needs = ", ".join(BLOCK_BACKENDS[backend]) + (" with --aiter" * (backend == "aiter"))
        raise InputError(f"--linear-backend {backend}: it needs {needs}, and this is {where}")
    aligned = shape[0] % 64 == 0 and shape[1] % 128 == 0
    deep = backend in ("deep_gemm", "flashinfer_deepgemm")
    if scheme.inputs != Quant.FP8_GROUP128 or (deep and not aligned):
        grouped = scheme.inputs == Quant.FP8_GROUP128
        return "DeepGEMM's Triton fallback" if grouped else "the triton block GEMM", None
    layout, ue8m0 = ScaleLayout.ROW, False
    if deep:
        packed = where in (*_SM10X, *SM12X)
        layout, ue8m0 = ScaleLayout.PACKED if packed else ScaleLayout.TMA, packed or scheme.ue8m0
    elif backend == "aiter" and where == "gfx950":
        layout = ScaleLayout.COLUMN
    # Given a quantised input, these GEMMs always write bfloat16. The others pad or shuffle it.
    takes = backend in ("deep_gemm", "triton", "aiter") and scheme.block == (128, 128)
    rule = None if gpu.is_rocm else Rule.FAST_GROUP
    form = Activation(scheme.inputs, layout, ue8m0, rule) if takes and dtype == "bfloat16" else None
    return f"the {backend} block GEMM", form


def unblocked(gpu: Gpu, quant: Quant, method: str, aiter: bool) -> tuple[str, Activation | None]:
    """The GEMM for per-tensor or per-channel weights, and the form that it accepts."""
    by_token = quant == Quant.FP8_TOKEN
    name = "CUTLASS" if not gpu.is_rocm else "AITER" if aiter and by_token else "torch"
    takes_tuples = {
        "fp8": True,
        "compressed-tensors": name != "AITER",
        "quark": name == "AITER" and gpu.architecture == "gfx950",
    }.get(method)
    rule = Rule.FAST_TOKEN if by_token and not gpu.is_rocm else None
    form = Activation(quant, rule=rule) if takes_tuples and quant != Quant.FP8_TENSOR else None
    return f"the {name} FP8 GEMM", form


def microscaled(gpu: Gpu, scheme: Scheme, backend: str) -> Activation | None:
    """The form that the GEMM for FP4 or MXFP8 weights accepts."""
    quant = scheme.inputs
    if not (quant.block_size and gpu.multiplies(quant)):
        return None
    if gpu.is_rocm:
        return Activation(quant)
    if quant == Quant.MXFP4 or (quant == Quant.MXFP8 and backend == "deep_gemm"):
        return None
    return Activation(quant, ScaleLayout.SWIZZLED)
