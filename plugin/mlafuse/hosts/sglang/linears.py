"""What a built linear layer takes as input. Only this file knows SGLang's GEMM classes."""

from typing import Any

import torch
from sglang.srt.layers import deep_gemm_wrapper

from mlafuse.formats import Activation, Quant, Rule, ScaleLayout
from mlafuse.formats.activation import GROUP_QUANTS
from mlafuse.plan import Projection
from mlafuse.plan.sglang import CUTLASS, DEEP_GEMM, TORCH_GEMM

# These take a (values, scales, dtype) tuple in place of a tensor.
_TAKE_TUPLES = ("Fp8LinearMethod", "CompressedTensorsW8A8Fp8")
_DEEP_GEMM_FUNCTION = "deepgemm_w8a8_block_fp8_linear_with_fallback"


def describe_projection(name: str, linear: Any, dtype: torch.dtype) -> Projection:
    """A linear layer as the guards see it."""
    method: Any = getattr(linear, "scheme", None) or getattr(linear, "quant_method", None)
    kind = type(method).__name__
    if kind == "UnquantizedLinearMethod":
        return Projection(name)
    if kind not in _TAKE_TUPLES or getattr(method, "use_mxfp8", False):
        return Projection(name, _quant_of(linear), kind)
    if getattr(method, "use_marlin", False):
        return Projection(name, _quant_of(linear), "Marlin")
    if method.weight_block_size:
        return _block(name, linear, method, dtype)
    quant = _quant_of(linear)
    # With one scale for all weights, the GEMM is torch's and the activation's scale may be too.
    if linear.weight_scale.numel() != linear.weight.shape[1]:
        return Projection(name, quant, TORCH_GEMM)
    rule = Rule.FAST_TOKEN if quant == Quant.FP8_TOKEN else None
    return Projection(name, quant, CUTLASS, Activation(quant, rule=rule))


def _quant_of(linear: Any) -> Quant:
    weight = getattr(linear, "weight", None)
    if weight is None or not weight.dtype.is_floating_point or weight.element_size() > 1:
        return Quant.OTHER
    return Quant.FP8_TOKEN if getattr(linear, "input_scale", None) is None else Quant.FP8_STATIC


def _block(name: str, linear: Any, method: Any, dtype: torch.dtype) -> Projection:
    gemm, size = method.w8a8_block_fp8_linear, list(method.weight_block_size)
    function = getattr(gemm, "func", gemm).__name__
    quant = GROUP_QUANTS.get(size[1], Quant.OTHER)
    rows, columns = linear.weight.shape
    if function != _DEEP_GEMM_FUNCTION:
        return Projection(name, quant, function)
    if size != [128, 128] or rows % 64 or columns % 128:
        return Projection(name, quant, "DeepGEMM's Triton fallback")
    packed = deep_gemm_wrapper.DEEPGEMM_SCALE_UE8M0
    ue8m0 = packed or getattr(gemm, "keywords", {}).get("act_scale_ue8m0", False)
    layout = ScaleLayout.PACKED if packed else ScaleLayout.TMA
    # Given a quantised input, it always writes bfloat16.
    form = Activation(quant, layout, ue8m0, Rule.FAST_GROUP) if dtype == torch.bfloat16 else None
    return Projection(name, quant, DEEP_GEMM, form)
