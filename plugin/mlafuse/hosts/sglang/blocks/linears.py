"""What a built linear layer takes as input. Only this file knows SGLang's GEMM classes."""

from typing import Any

import torch
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers import linear as host_linears
from sglang.srt.runtime_context import get_platform
from sglang.srt.utils.aiter import use_aiter, use_aiter_bpreshuffle_gfx95
from torch import Tensor

from mlafuse.formats import Activation, Quant, Rule, ScaleLayout
from mlafuse.formats.activation import GROUP_QUANTS
from mlafuse.hosts.sglang import foreign
from mlafuse.hosts.sglang.rules.launch import CUTLASS, DEEP_GEMM, TORCH_GEMM
from mlafuse.model.layer import Projection
from mlafuse.prove.edits import Edits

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
# These are known to quantise for themselves.
_OTHER_BLOCK_GEMMS = (
    "aiter_mxfp8_gfx1250_block_fp8_linear",
    "cutlass_w8a8_block_fp8_linear_with_fallback",
    "flashinfer_deepgemm_w8a8_block_fp8_linear_with_fallback",
    "flashinfer_gemm_w8a8_block_fp8_linear_with_fallback",
    "torch_w8a8_block_fp8_linear",
)
# Where a method keeps its GEMM. One that has none calls these.
_GEMM_ATTRIBUTES = ("w8a8_mxfp8_linear", "w8a8_block_fp8_linear")
_UNBLOCKED_GEMMS = ("apply_fp8_linear", "apply_fp8_ptpc_linear")
_PLAIN_LINEARS = (
    host_linears.ReplicatedLinear,
    host_linears.ColumnParallelLinear,
    host_linears.MergedColumnParallelLinear,
    host_linears.RowParallelLinear,
)
# These compute the product of their input and their stored weights, and nothing else. A method
# that has schemes is followed by the one in use.
_PLAIN_PRODUCTS = {
    ("UnquantizedLinearMethod",),
    ("Fp8LinearMethod",),
    ("CompressedTensorsLinearMethod", _COMPRESSED),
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
        if _name_of(method.w8a8_block_fp8_linear) not in (*_BLOCK_GEMMS, *_OTHER_BLOCK_GEMMS):
            return Projection(name, quant, gemm, known=False)
    else:
        quant = _quant_of(linear)
        gemm, form = _unblocked(linear, method, quant)
    # Given a pair, these GEMMs write bfloat16.
    return Projection(name, quant, gemm, form if dtype == torch.bfloat16 else None)


def scopes_of(linear: Any) -> set[str]:
    """The names of the classes and functions through which the layer reaches its kernel."""
    steps = _steps_of(getattr(linear, "base_layer", linear))
    gemms = [getattr(step, name, None) for step in steps for name in _GEMM_ATTRIBUTES]
    names = {type(step).__name__ for step in steps}
    unblocked = any(
        type(step).__name__ in _TAKE_PAIRS and not getattr(step, "weight_block_size", None)
        for step in steps
    )
    return names | {_name_of(gemm) for gemm in gemms if gemm} | set(_UNBLOCKED_GEMMS * unblocked)


def wrapped(linear: Any) -> str | None:
    """Whose foreign code runs between the layer's input and its output, as a reason."""
    reasons = [foreign.watched(linear)]
    for step in _steps_of(linear):
        fed = (*_BLOCK_GEMMS, *_MXFP8_GEMMS)
        gemms = (name for name in _GEMM_ATTRIBUTES if _name_of(getattr(step, name, None)) in fed)
        reasons.append(foreign.replaced(step, "apply", "apply_weights", *gemms))
    return next(filter(None, reasons), None)


def raw_weights_refusal(name: str, linear: Any, rows: int, columns: int) -> str | None:
    """Why a kernel that multiplies by the stored `rows` x `columns` weights cannot stand in."""
    linear = getattr(linear, "base_layer", linear)  # LoRA has an obstacle of its own.
    if type(linear) not in _PLAIN_LINEARS:
        return f"mlafuse does not read the weights of {type(linear).__name__}"
    steps = tuple(type(step).__name__ for step in _steps_of(linear))
    if steps not in _PLAIN_PRODUCTS:
        return f"mlafuse does not read the weights of {' with '.join(steps)}"
    if linear.bias is not None:
        return "a projection has a bias"
    built = (
        getattr(linear, "output_size_per_partition", linear.output_size),
        getattr(linear, "input_size_per_partition", linear.input_size),
    )
    if built != (rows, columns):
        return f"{name} is built as {built[0]} x {built[1]}, not {rows} x {columns}"
    return wrapped(linear)


def _steps_of(linear: Any) -> list[Any]:
    steps = getattr(linear, "quant_method", None), getattr(linear, "scheme", None)
    return [step for step in steps if step is not None]


def invite(linear: Any, form: Activation, edits: Edits) -> None:
    """Have a linear layer that accepts `form` expect it."""
    if form.quant == Quant.NVFP4:
        edits.set(linear, _accepts_prequantized_fp4=True)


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
    other_input = any(hasattr(weight, name) for name in ("_ptpc_weight", "_mxscale_w_scale"))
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
