"""Random INT4 and MXFP4 experts, for layers that share them while their back end repacks them."""

from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from whole_step import fills

GROUP = 32  # inputs that share a scale
WEIGHTS = ("w13_weight", "w2_weight", "w13_weight_packed", "w2_weight_packed")
SCALES = ("w13_weight_scale", "w2_weight_scale")
# SGLang's MXFP4 experts have the names that the scales of FP8 experts have.
SCALES_AS_IN_FP8 = ("w13_weight_scale_inv", "w2_weight_scale_inv")
# The root mean square of the values that `fill` draws.
_INT4_SPREAD, _FP4_SPREAD = 4.32, 2.93


def fill(weight: Tensor, scale: Tensor, generator: torch.Generator, *, spread: float) -> None:
    """Give a checkpoint's weights this standard deviation. With one-byte scales they are MXFP4."""
    is_fp4 = scale.element_size() == 1
    # A symmetric quantiser gives -7 to 7, and Humming has other kernels for a matrix without a -8.
    least_code = 0 if is_fp4 else 1
    pairs = weight.view(torch.uint8).random_(least_code, 16, generator=generator)
    pairs.add_(torch.empty_like(pairs).random_(least_code, 16, generator=generator), alpha=16)
    fills.scales(scale, generator, mean=spread / (_FP4_SPREAD if is_fp4 else _INT4_SPREAD))


def are_in(module: nn.Module) -> bool:
    """Whether this module is a host's layer of 4-bit experts."""
    weights = (getattr(module, name, None) for name in WEIGHTS)
    return any(weight is not None and not weight.is_floating_point() for weight in weights)


def scales_of(layer: nn.Module) -> list[nn.Parameter]:
    """The scales of such a layer's gate and up projections, and those of its down projections."""
    names = SCALES if hasattr(layer, SCALES[0]) else SCALES_AS_IN_FP8
    return [layer.get_parameter(name) for name in names]


def fill_before_repacking(layer: Any, *, down_gain: float) -> None:
    """Fill a host's layer of experts just before its back end repacks it.

    Marlin and Humming do that where the weights lie, so a layer that shares them would find them
    repacked already. Every layer draws the same values, and so leaves them right for the others.
    """

    def fill_and_repack(_: Any) -> None:
        hook.stop()
        up, down = scales_of(layer)
        generator = torch.Generator(down.device).manual_seed(0)
        for matrix, scale, gain in ("w13", up, 1.0), ("w2", down, down_gain):
            suffix = "weight" if scale.element_size() == 1 else "weight_packed"
            inputs = GROUP * scale.shape[1 if getattr(scale, "is_transposed", False) else 2]
            weight = getattr(layer, f"{matrix}_{suffix}")
            fill(weight.data, scale.data, generator, spread=gain * inputs**-0.5)
        layer.quant_method.process_weights_after_loading(layer)

    hook = patch.object(layer.quant_method, "process_weights_after_loading", fill_and_repack)
    hook.start()
