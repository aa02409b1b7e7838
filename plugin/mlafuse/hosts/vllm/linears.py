"""What a built linear layer takes as input. Only this file knows vLLM's GEMM classes."""

from typing import Any

import torch
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.platforms import current_platform
from vllm.utils.deep_gemm import DeepGemmQuantScaleFMT

from mlafuse.formats import Activation, Quant, Rule, ScaleLayout
from mlafuse.plan import Projection

SWAP_AB_KERNEL = "FlashInferFp8DeepGEMMDynamicBlockScaledKernel"
# These multiply exactly what their `quant_fp8` makes, and take it ready made.
_OPEN_KERNELS = {
    "CutlassFP8ScaledMMLinearKernel",
    "CutlassFp8BlockScaledMMKernel",
    "DeepGemmFp8BlockScaledMMKernel",
    "FlashInferFP8ScaledMMLinearKernel",
    "TritonFP8ScaledMMLinearKernel",
    "TritonFp8BlockScaledMMKernel",
    "ROCmFP8ScaledMMLinearKernel",
    "PerTensorTorchFP8ScaledMMLinearKernel",
    "RowWiseTorchFP8ScaledMMLinearKernel",
    "ChannelWiseTorchFP8ScaledMMLinearKernel",
    "BlockWiseTorchFP8ScaledMMLinearKernel",
}
AITER_FP4_KERNEL = "AiterMxfp4LinearKernel"
# These take their microscaling format ready made, with swizzled scales.
_SWIZZLED_KERNELS = {
    "CutlassNvFp4LinearKernel",
    "FlashInferB12xNvFp4LinearKernel",
    "FlashInferCudnnNvFp4LinearKernel",
    "FlashInferCuteDslNvFp4LinearKernel",
    "FlashInferCutlassNvFp4LinearKernel",
    "TorchNvFp4LinearKernel",
    "FlashInferCutedslMxfp8LinearKernel",
    "FlashInferCutlassMxfp8LinearKernel",
    "TorchMxFp8LinearKernel",
}
# The attributes in which quantisation methods and schemes keep their kernel.
_KERNEL_ATTRIBUTES = ("fp8_linear", "kernel", "ocp_mx_linear", "linear_kernel")
_MICROSCALING = {"nvfp4": Quant.NVFP4, "mxfp4": Quant.MXFP4, "mxfp8": Quant.MXFP8}


def swap_ab_form(ue8m0: bool) -> Activation:
    """What Hopper's default block GEMM makes of its input."""
    return Activation(Quant.FP8_GROUP128, ScaleLayout.TMA, ue8m0, swap_ab=True)


def _method_of(linear: Any) -> Any:
    return getattr(linear, "scheme", None) or getattr(linear, "quant_method", None)


def kernel_of(linear: Any) -> Any:
    """The GEMM that the host chose, if the layer's method keeps one."""
    method = _method_of(linear)
    return next(filter(None, (getattr(method, name, None) for name in _KERNEL_ATTRIBUTES)), None)


def describe_projection(name: str, linear: Any) -> Projection:
    """A linear layer as the guards see it."""
    method, kernel = _method_of(linear), kernel_of(linear)
    if isinstance(method, UnquantizedLinearMethod):
        return Projection(name)
    gemm = type(kernel or method).__name__
    quant = _quant_of(method, kernel)
    rotated = hasattr(linear, "input_hadamard_fused")
    wrapped = rotated or getattr(linear, "requires_unquantized_input", False)
    return Projection(name, quant, gemm, None if wrapped else _form_of(quant, kernel, linear))


def _quant_of(method: Any, kernel: Any) -> Quant:
    if type(method).__name__ == "CompressedTensorsW8A16Fp8":  # it carries a key that it never uses
        return Quant.NONE
    config: Any = getattr(kernel, "config", None)
    holders = (
        (config, "activation_quant_key"),
        (method, "activation_quant_key"),
        (getattr(method, "spec", None), "activation"),
    )
    for holder, attribute in holders:
        if hasattr(holder, attribute):
            return _quant_of_key(getattr(holder, attribute))
    # Kernels without a key: their package says what they multiply.
    package = type(kernel).__module__.split(".")[-2:][0]
    if package == "mixed_precision":
        return Quant.NONE if config.act_type.itemsize > 1 else Quant.OTHER
    return (
        Quant.NONE if getattr(method, "use_a16", False) else _MICROSCALING.get(package, Quant.OTHER)
    )


def _quant_of_key(key: Any) -> Quant:
    if key is None:
        return Quant.NONE
    shape, is_fp8 = key.scale.group_shape, key.dtype == current_platform.fp8_dtype()
    if shape.is_per_group() and shape.col <= 32:
        if key.scale2 is not None:
            return Quant.NVFP4
        is_fp4 = key.dtype == torch.uint8
        return Quant.MXFP4 if is_fp4 else Quant.MXFP8 if is_fp8 else Quant.OTHER
    if not is_fp8:
        return Quant.OTHER
    if shape.is_per_tensor():
        return Quant.FP8_STATIC if key.scale.static else Quant.FP8_TENSOR
    if key.scale.static:
        return Quant.OTHER
    if shape.is_per_token():
        return Quant.FP8_TOKEN
    return {(1, 128): Quant.FP8_GROUP128, (1, 64): Quant.FP8_GROUP64}.get(tuple(shape), Quant.OTHER)


def _form_of(quant: Quant, kernel: Any, linear: Any) -> Activation | None:
    """The bytes that the kernel's own quantiser would make, where we can stand in for it."""
    name = type(kernel).__name__
    if name == SWAP_AB_KERNEL:
        return swap_ab_form(kernel.fallback.use_deep_gemm_e8m0)
    if name in _SWIZZLED_KERNELS and quant.block_size:
        return Activation(quant, ScaleLayout.SWIZZLED)
    if name == AITER_FP4_KERNEL:
        return None if kernel.use_asm_gemm else Activation(Quant.MXFP4)
    if name not in _OPEN_KERNELS or getattr(linear, "input_scale_ub", None) is not None:
        return None
    quantiser = kernel.quant_fp8
    if quantiser.num_token_padding is not None or quantiser.use_aiter:
        return None
    # With its custom op off, vLLM quantises in plain PyTorch, by slightly different arithmetic.
    inline = not quantiser.enabled()
    if quant in (Quant.FP8_STATIC, Quant.FP8_TOKEN):
        return Activation(quant, rule=Rule.RECIPROCAL if inline else None)
    if not quant.group_size:
        return None
    layout = ScaleLayout.COLUMN if quantiser.column_major_scales else ScaleLayout.ROW
    if inline:
        return Activation(quant, layout, quantiser.use_ue8m0, Rule.FLOORED)
    if quantiser.use_ue8m0 and DeepGemmQuantScaleFMT.from_oracle() == DeepGemmQuantScaleFMT.UE8M0:
        layout = ScaleLayout.PACKED
    elif quantiser.column_major_scales and quantiser.tma_aligned_scales:
        layout = ScaleLayout.TMA
    return Activation(quant, layout, quantiser.use_ue8m0)
