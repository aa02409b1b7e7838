"""What a built linear layer takes as input. Only this file knows SGLang's GEMM classes."""

from typing import Any

import torch
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.runtime_context import get_platform
from sglang.srt.utils.aiter import use_aiter, use_aiter_bpreshuffle_gfx95
from torch import Tensor

from mlafuse.formats import Activation, Quant, Rule, ScaleLayout
from mlafuse.formats.activation import GROUP_QUANTS
from mlafuse.plan import Projection
from mlafuse.plan.sglang import CUTLASS, DEEP_GEMM, TORCH_GEMM

Pair = tuple[Tensor, Tensor]  # values and scales

_NVFP4 = ("ModelOptFp4LinearMethod", "CompressedTensorsW4A4Fp4")
_COMPRESSED, _QUARK = "CompressedTensorsW8A8Fp8", "QuarkW8A8Fp8"
# These take a pair of values and scales in place of a tensor.
_TAKE_PAIRS = ("Fp8LinearMethod", _COMPRESSED, _QUARK)
_BLOCK_GEMMS = {
    "deepgemm_w8a8_block_fp8_linear_with_fallback": "deep_gemm",
    "triton_w8a8_block_fp8_linear": "triton",
    "aiter_w8a8_block_fp8_linear": "aiter",
}
_MXFP8_GEMMS = {
    "flashinfer_mxfp8_blockscaled_linear": ScaleLayout.SWIZZLED,
    "dot_scaled_mxfp8_blockscaled_linear": ScaleLayout.ROW,
}


def describe_projection(name: str, linear: Any, dtype: torch.dtype) -> Projection:
    """A linear layer as the guards see it."""
    linear = getattr(linear, "base_layer", linear)  # under LoRA
    method: Any = getattr(linear, "scheme", None) or getattr(linear, "quant_method", None)
    kind = type(method).__name__
    if kind == "UnquantizedLinearMethod":
        return Projection(name)
    if kind == "QuarkW4A4MXFP4" and getattr(linear, "dequantized_bf16", False):
        return Projection(name)
    if microscaled := _microscaled(method):
        quant, form = microscaled
        return Projection(name, quant, f"SGLang's {quant} GEMM", form)
    if kind not in _TAKE_PAIRS or getattr(method, "block_fp8_as_mxfp8", False):
        return Projection(name, _quant_of(linear), kind)
    if getattr(method, "use_marlin", False):
        return Projection(name, _quant_of(linear), "Marlin")
    if size := getattr(method, "weight_block_size", None):
        quant = GROUP_QUANTS.get(size[1], Quant.OTHER)
        gemm, form = _block(linear, method)
    else:
        quant = _quant_of(linear)
        gemm, form = _unblocked(linear, method, quant)
    # Given a pair, these GEMMs write bfloat16.
    return Projection(name, quant, gemm, form if dtype == torch.bfloat16 else None)


def invite(linear: Any, form: Activation) -> None:
    """Have a linear layer that accepts `form` expect it."""
    if form.quant == Quant.NVFP4:
        linear._accepts_prequantized_fp4 = True


def given_scale(linear: Any, form: Activation) -> Tensor | None:
    """The layer's own part of the scale, as it is now."""
    if form.quant != Quant.NVFP4:
        return None
    scale = getattr(linear, "input_scale_inv", None)
    return linear.input_global_scale if scale is None else scale


def weights_of(linear: Any, form: Activation) -> tuple[Tensor, Tensor | None, str]:
    """A linear layer as `decode_prologue` takes it."""
    if form.quant == Quant.NONE:
        return linear.weight, None, str(form)
    if form.quant == Quant.FP8_TOKEN:
        return linear.weight.T, linear.weight_scale.view(-1), str(form)
    scales = getattr(linear, "weight_scale_inv", None)
    return linear.weight, linear.weight_scale if scales is None else scales, str(form)


def as_pair(form: Activation, values: Tensor, scales: Tensor) -> Pair:
    """The results of `norm_quant`, viewed as the GEMM expects them."""
    if form.quant == Quant.NVFP4:
        return values, scales.view(torch.uint8)
    # FlashInfer takes two-dimensional MXFP8 scales for row-major ones.
    return values, scales.flatten() if form.layout == ScaleLayout.SWIZZLED else scales


def _microscaled(method: Any) -> tuple[Quant, Activation | None] | None:
    kind, layout = type(method).__name__, None
    if kind == "QuarkW4A4MXFP4":
        quant, layout = Quant.MXFP4, ScaleLayout.ROW
    elif kind in _NVFP4:
        from sglang.srt.layers.quantization.fp4_utils import get_fp4_gemm_runner_backend

        if (
            get_fp4_gemm_runner_backend().is_marlin()
            or getattr(method, "quant_mode", "") == "w4a16"
        ):
            return None
        scales_first = getattr(getattr(method, "quant_config", None), "is_awq", False)
        quant, layout = Quant.NVFP4, None if scales_first else ScaleLayout.SWIZZLED
    elif getattr(method, "use_mxfp8", False):
        gemm, quant = method.w8a8_mxfp8_linear, Quant.MXFP8
        layout = _MXFP8_GEMMS.get(_name_of(gemm))
    else:
        return None
    return quant, Activation(quant, layout) if layout else None


def _name_of(gemm: Any) -> str:
    return getattr(getattr(gemm, "func", gemm), "__name__", "")


def _quant_of(linear: Any) -> Quant:
    weight = getattr(linear, "weight", None)
    if weight is None or not weight.dtype.is_floating_point or weight.element_size() > 1:
        return Quant.OTHER
    return Quant.FP8_TOKEN if getattr(linear, "input_scale", None) is None else Quant.FP8_STATIC


def _unblocked(linear: Any, method: Any, quant: Quant) -> tuple[str, Activation | None]:
    kind, by_token = type(method).__name__, quant == Quant.FP8_TOKEN
    # With one scale for all weights, the GEMM is torch's and the activation's scale may be too.
    if linear.weight_scale is None or linear.weight_scale.numel() == 1:
        return TORCH_GEMM, None
    if not get_platform().is_hip:
        form = Activation(quant, rule=Rule.FAST_TOKEN if by_token else None)
        return CUTLASS, None if kind == _QUARK else form
    if not (use_aiter() and by_token):
        return TORCH_GEMM, None if kind == _QUARK else Activation(quant)
    # Given a pair, compressed-tensors would pass weights shuffled for AITER to another GEMM.
    takes = _quark_takes_pairs(method) if kind == _QUARK else kind != _COMPRESSED
    return "the AITER FP8 GEMM", Activation(quant) if takes else None


def _quark_takes_pairs(scheme: Any) -> bool:
    from sglang.kernels.ops.gemm.smallm_fp8_gfx950 import smallm_fp8_gemm_enabled

    return scheme.per_token and smallm_fp8_gemm_enabled()


def _block(linear: Any, method: Any) -> tuple[str, Activation | None]:
    gemm, weight = method.w8a8_block_fp8_linear, linear.weight
    function = _name_of(gemm)
    if function not in _BLOCK_GEMMS:
        return function, None
    backend, rule = _BLOCK_GEMMS[function], None if get_platform().is_hip else Rule.FAST_GROUP
    name, layout = f"the {backend} block GEMM", ScaleLayout.ROW
    ue8m0 = getattr(gemm, "keywords", {}).get("act_scale_ue8m0", False)
    # AITER may keep a second copy of the weights, for input that it quantises in another way.
    other_input = any(hasattr(weight, each) for each in ("_ptpc_weight", "_mxscale_w_scale"))
    if list(method.weight_block_size) != [128, 128] or other_input:
        return name, None
    if name == DEEP_GEMM:
        if weight.shape[0] % 64 or weight.shape[1] % 128:
            return "DeepGEMM's Triton fallback", None
        packed = deep_gemm_wrapper.DEEPGEMM_SCALE_UE8M0
        layout, ue8m0 = ScaleLayout.PACKED if packed else ScaleLayout.TMA, ue8m0 or packed
    elif backend == "aiter" and use_aiter_bpreshuffle_gfx95():
        layout = ScaleLayout.COLUMN
    return name, Activation(Quant.FP8_GROUP128, layout, ue8m0, rule)
