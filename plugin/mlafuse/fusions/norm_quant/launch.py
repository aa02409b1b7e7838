"""`norm_quant` on the native kernels and on Triton's, which take the same parameters."""

from typing import NamedTuple

import torch

from mlafuse.formats import Quant, ScaleLayout, shape
from mlafuse.fusions.norm_quant.call import NormQuant
from mlafuse.runtime.layout import Pointer
from mlafuse.runtime.op import Launch, Target
from mlafuse.runtime.structs import QuantiserParams, View, aligned, quantiser, require, view

SCALINGS = (
    *(Quant.NONE, Quant.FP8_STATIC, Quant.FP8_TOKEN, Quant.FP8_GROUP64, Quant.FP8_GROUP128),
    *(Quant.MXFP8, Quant.MXFP4, Quant.NVFP4),
)
SCALE_LAYOUTS = {ScaleLayout.PACKED: 1, ScaleLayout.SWIZZLED: 2}  # the others go by their strides


class Params(NamedTuple):
    """csrc's NormQuant."""

    x: View
    residual: View
    sum: View
    normed: View
    quantised: View
    scales: View
    weight: Pointer
    global_scale: Pointer
    quantiser: QuantiserParams
    epsilon: float
    tokens: int
    width: int
    scaling: int
    layout: int
    float_weight: bool
    fp16: bool


def norm_quant(call: NormQuant, target: Target) -> Launch:
    """Vet what only kernels care about, and fill their parameters."""
    x, form, scales = call.x, call.form, call.scales
    require(shape.norm_refusal("x", x.shape[1], form.quant.span))
    outer, inner = scales.stride() if scales is not None and scales.dim() == 2 else (0, 0)
    params = Params(
        x=view("x", x),
        residual=view("residual", call.residual),
        sum=view("residual", call.total),
        normed=view("normed", call.normed),
        quantised=view("quantised", call.quantised, alignment=8),
        scales=View(scales, outer, inner),
        weight=aligned("weight", call.weight),
        global_scale=call.global_scale,
        quantiser=quantiser(call.quantiser),
        epsilon=call.eps,
        tokens=x.shape[0],
        width=x.shape[1],
        scaling=SCALINGS.index(form.quant),
        layout=SCALE_LAYOUTS.get(form.layout, 0),
        float_weight=call.weight.dtype == torch.float32,
        fp16=x.dtype == torch.float16,
    )
    return Launch(params)
