"""Describe SGLang's FP8 experts, from a built layer or, earlier, from the model's config."""

from typing import Any

from sglang.srt.layers.quantization.compressed_tensors.schemes import CompressedTensorsW8A8Fp8MoE
from sglang.srt.layers.quantization.fp8 import Fp8MoEMethod
from sglang.srt.layers.quantization.modelopt_quant import ModelOptFp8MoEMethod
from sglang.srt.layers.quantization.quark.schemes import QuarkW8A8FP8MoE
from sglang.srt.layers.quantization.w8a8_fp8 import W8A8FP8MoEMethod

from mlafuse.formats import Quant
from mlafuse.plan.moe import Experts


def of_layer(layer: Any) -> Experts | None:
    """The experts of a FusedMoE, or None when they are not FP8."""
    method = layer.scheme or layer.quant_method
    if isinstance(method, Fp8MoEMethod):
        return of_fp8_config(method.quant_config)
    if isinstance(method, CompressedTensorsW8A8Fp8MoE):
        channel = method.weight_quant.strategy == "channel"
        static = method.static_input_scales
        return _experts("compressed-tensors", method.block_quant, channel, static)
    if isinstance(method, QuarkW8A8FP8MoE):
        return _experts("quark", False, method.is_weight_per_channel, method.is_static_input_scheme)
    if isinstance(method, ModelOptFp8MoEMethod):
        return _experts("modelopt", static=True)
    if isinstance(method, W8A8FP8MoEMethod):
        return _experts("w8a8_fp8", channel=True)
    return None


def of_fp8_config(config: Any) -> Experts | None:
    """The experts that Fp8MoEMethod makes of a config. It also loads FP4 and MXFP8 ones."""
    if getattr(config, "use_mxfp8", False) or config.is_fp4_experts:
        return None
    static = config.activation_scheme == "static"
    return _experts("fp8", block=config.weight_block_size is not None, static=static)


def of_model_config(config: Any) -> Experts | None:
    """The experts of a model in a format that is FP8 by its name; others need a built layer."""
    if config.quantization == "modelopt_fp8":
        return _experts("modelopt", static=True)
    if config.quantization != "fp8" or config.is_fp4_experts:
        return None
    holders = (config.hf_config, config.hf_text_config)
    declared: dict[str, Any] = next(
        filter(None, (getattr(holder, "quantization_config", None) for holder in holders)), {}
    )
    static = declared.get("activation_scheme") == "static"
    return _experts("fp8", block=bool(declared.get("weight_block_size")), static=static)


def _experts(
    method: str, block: bool = False, channel: bool = False, static: bool = False
) -> Experts:
    if block:
        return Experts("block", Quant.FP8_GROUP128, method)
    if channel:
        return Experts("channel", Quant.FP8_TOKEN, method)
    return Experts("tensor", Quant.FP8_STATIC if static else Quant.FP8_TENSOR, method)
