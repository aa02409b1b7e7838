"""The GEMM that vLLM picks for a linear layer, in a default installation."""

from dataclasses import dataclass

from mlafuse.formats import Activation, Quant, Rule, ScaleLayout
from mlafuse.hardware import Gpu
from mlafuse.hardware.gpus import AITER_GPUS, SM12X
from mlafuse.model.checkpoint import Scheme, Weights

LINEAR_BACKENDS = (
    *("auto", "aiter", "b12x", "conch", "cutlass", "deep_gemm", "emulation", "fbgemm"),
    *("flashinfer_b12x", "flashinfer_cudnn", "flashinfer_cutedsl", "flashinfer_cutlass"),
    *("flashinfer_trtllm", "humming", "machete", "marlin", "torch", "triton"),
)
DEEP_GEMM = ("sm90", "sm100", "sm103", "sm120", "sm121")
_CUTLASS_BLOCK = (*DEEP_GEMM, "sm110")
# The back ends whose GEMM for a format wants 16-bit input, or scales in a layout of its own.
_OWN_WAY = ("b12x", "emulation", "flashinfer_trtllm", "humming", "marlin")
_QUANTISE_INSIDE = {
    Quant.MXFP8: _OWN_WAY,
    Quant.NVFP4: (*_OWN_WAY, "fbgemm"),
    Quant.MXFP4: ("emulation",),
}


@dataclass(frozen=True)
class Gemm:
    """A kernel class, its --linear-backend, and whether it can serve the layer."""

    name: str
    backend: str
    fits: bool
    accepts: Activation | None = None


_MARLIN = Gemm("MarlinFp8LinearKernel", "marlin", True)
_HUMMING = Gemm("HummingFp8LinearKernel", "humming", True)


@dataclass(frozen=True)
class Site:
    """What the choice depends on besides the layer."""

    gpu: Gpu
    dtype: str
    aiter: bool
    compiled: bool
    swaps_scheme: bool  # the method becomes weight-only where the GPU has no FP8
    custom_quantiser: bool  # the quant_fp8 op runs its kernel, not its PyTorch form


def choose(site: Site, scheme: Scheme, shape: tuple[int, int], backend: str) -> Gemm | None:
    """The first kernel that fits. A back end with no kernel of this kind is disregarded."""
    kernels = _block(site, scheme, shape) if scheme.block else _unblocked(site, scheme)
    if site.swaps_scheme and not site.gpu.fp8_gemm and not site.gpu.is_rocm:
        kernels = [_HUMMING, _MARLIN]
    kernels = [gemm for gemm in kernels if gemm.backend == backend] or kernels
    return next((gemm for gemm in kernels if gemm.fits), None)


def microscaled_form(
    gpu: Gpu, quant: Quant, shape: tuple[int, int], backend: str
) -> Activation | None:
    """What the GEMM for a microscaling format takes ready made. On ROCm, AITER is installed."""
    if not gpu.multiplies(quant) or backend in _QUANTISE_INSIDE.get(quant, ()):
        return None
    if gpu.is_rocm or quant == Quant.MXFP4:
        return Activation(quant) if gpu.is_rocm and quant == Quant.MXFP4 else None
    odd_rows = gpu.architecture in SM12X and shape[0] % 32
    if quant == Quant.MXFP8 and backend != "torch" and (min(shape) < 128 or odd_rows):
        return None  # FlashInfer declines, which leaves a weight-only GEMM
    return Activation(quant, ScaleLayout.SWIZZLED)


def _weight_only(gpu: Gpu) -> list[Gemm]:
    return [_HUMMING, _MARLIN] if gpu.architecture == "sm90" else [_MARLIN, _HUMMING]


def _block(site: Site, scheme: Scheme, shape: tuple[int, int]) -> list[Gemm]:
    architecture, (outputs, inputs) = site.gpu.architecture, shape
    square = scheme.block in ((128, 128), (64, 64))
    wide, hopper = scheme.block == (128, 128), architecture == "sm90"

    def form(layout: ScaleLayout, ue8m0: bool = False, swap_ab: bool = False) -> Activation | None:
        if not square or site.aiter:
            return None
        if site.custom_quantiser or swap_ab:
            return Activation(scheme.inputs, layout, ue8m0, swap_ab=swap_ab)
        # The PyTorch form neither aligns nor packs its scales.
        layout = ScaleLayout.ROW if layout == ScaleLayout.ROW else ScaleLayout.COLUMN
        return Activation(scheme.inputs, layout, ue8m0, Rule.FLOORED)

    triton = Gemm("TritonFp8BlockLinearKernel", "triton", True, form(ScaleLayout.ROW))
    if site.gpu.is_rocm:
        aiter = site.aiter and wide and architecture in AITER_GPUS
        return [Gemm("AiterFp8BlockLinearKernel", "aiter", aiter), triton]
    aligned = outputs % 64 == 0 and inputs % 128 == 0
    deep = wide and aligned and architecture in DEEP_GEMM and site.dtype == "bfloat16"
    column = form(ScaleLayout.COLUMN)
    whole_blocks = outputs % 128 == 0 and inputs % 128 == 0
    cutlass = (
        wide and architecture in _CUTLASS_BLOCK and (whole_blocks or architecture not in SM12X)
    )
    trtllm = wide and architecture in ("sm100", "sm103") and site.dtype == "bfloat16"
    b12x = wide and whole_blocks and architecture in SM12X
    return [
        Gemm(
            "FlashInferFp8DeepGemmDynamicBlockLinearKernel",
            "flashinfer_cutlass",
            deep and hopper,
            form(ScaleLayout.TMA, ue8m0=True, swap_ab=True),
        ),
        Gemm(
            "DeepGemmFp8BlockLinearKernel",
            "deep_gemm",
            deep,
            form(ScaleLayout.TMA if hopper else ScaleLayout.PACKED, ue8m0=True),
        ),
        Gemm("FlashInferTrtllmFp8BlockLinearKernel", "flashinfer_trtllm", trtllm, column),
        Gemm("CutlassFp8BlockLinearKernel", "cutlass", cutlass, column),
        Gemm("B12xFp8BlockLinearKernel", "b12x", b12x),
        *_weight_only(site.gpu),
        triton,
        Gemm("BlockWiseTorchFp8LinearKernel", "torch", wide and hopper, column),
    ]


def _unblocked(site: Site, scheme: Scheme) -> list[Gemm]:
    gpu, quant = site.gpu, scheme.inputs
    form = None
    # A scale for the whole batch cannot come from a row's norm, and AITER quantises for itself.
    if quant != Quant.FP8_TENSOR and not site.aiter:
        form = Activation(quant, rule=None if site.custom_quantiser else Rule.RECIPROCAL)
    scalar = scheme.weights == Weights.TENSOR and quant != Quant.FP8_TOKEN
    vectors = scheme.weights == Weights.CHANNEL and quant == Quant.FP8_TOKEN
    fp8 = gpu.fp8_gemm
    # Outside a compiled model, torch's GEMMs want their input padded with more rows.
    unpadded = form if site.compiled else None
    torch = [
        Gemm("PerTensorTorchFp8LinearKernel", "torch", fp8 and scalar, unpadded),
        Gemm("ChannelWiseTorchFp8LinearKernel", "torch", fp8 and not scalar, unpadded),
    ]
    if gpu.is_rocm:
        aiter = site.aiter and vectors and gpu.architecture in AITER_GPUS
        row_wise = fp8 and vectors and site.dtype != "float16"
        return [
            # For widths that AITER has not been tuned for, vLLM moves on to the next.
            Gemm("AiterPerTokenFp8LinearKernel", "aiter", aiter),
            Gemm("ROCmFp8LinearKernel", "", fp8 and scalar, form),
            Gemm("RowWiseTorchFp8LinearKernel", "torch", row_wise, unpadded),
            *torch,
        ]
    blackwell = (gpu.capability or 0) >= 100
    b12x = scalar and quant == Quant.FP8_STATIC and gpu.architecture in SM12X
    return [
        Gemm("FlashInferFp8LinearKernel", "flashinfer_cutlass", blackwell and scalar, form),
        Gemm("CutlassFp8LinearKernel", "cutlass", fp8, form),
        Gemm("B12xTensorFp8LinearKernel", "b12x", b12x),
        *torch,
        *_weight_only(gpu),
    ]
