"""One call of `norm_quant`, outputs included, and the checks that hold for every back end."""

from typing import NamedTuple

import torch
from torch import Tensor

from mlafuse.formats import Activation, Quant
from mlafuse.runtime.checks import HALVES, epsilon, expect, mismatch, scalar, writable
from mlafuse.runtime.quantiser import FP8_DTYPES, Quantiser


class NormQuant(NamedTuple):
    """`total` = `x` + `residual`; `normed` = RMSNorm of that; `quantised` and `scales` of that."""

    x: Tensor
    weight: Tensor
    eps: float
    form: Activation
    quantiser: Quantiser
    residual: Tensor | None
    total: Tensor | None
    normed: Tensor | None
    quantised: Tensor | None
    scales: Tensor | None  # an input for a static form
    global_scale: Tensor | None = None  # NVFP4's


_EMITTED = [quant for quant in Quant if quant not in (Quant.FP8_TENSOR, Quant.OTHER)]


def check_norm_quant(
    x: Tensor,
    weight: Tensor,
    eps: float,
    form: Activation,
    residual: Tensor | None,
    scale: Tensor | None,
    fp8_dtype: torch.dtype,
) -> None:
    """Vet the inputs of `norm_quant`."""
    device = x.device
    expect("x", x, ("tokens", "width"), HALVES, device)
    width, group = x.shape[1], form.quant.span or 1
    if form.quant not in _EMITTED:
        raise mismatch("format", "one of " + ", ".join(_EMITTED), form.quant)
    if width % group or not width:
        raise mismatch("x", f"a width that is a positive multiple of {group} for {form}", width)
    epsilon("eps", eps)
    if fp8_dtype not in FP8_DTYPES:
        raise mismatch("fp8_dtype", " or ".join(map(str, FP8_DTYPES)), fp8_dtype)
    expect("weight", weight, (width,), (x.dtype, torch.float32), device)
    if residual is not None:
        expect("residual", residual, x.shape, (x.dtype,), device)
        writable("residual", residual)
    wanted = scale is not None if form.quant == Quant.NVFP4 else form.quant == Quant.FP8_STATIC
    scalar("scale", scale, wanted, form.quant, device)
