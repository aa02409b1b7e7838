"""`norm_quant` on the native kernels and on Triton's, which take the same parameters."""

import struct

import torch

from mlafuse.formats import Quant, ScaleLayout, shape
from mlafuse.fusions.norm_quant.call import NormQuant
from mlafuse.runtime import pack
from mlafuse.runtime.op import Target

_NORM_QUANT = struct.Struct("144sPP24sf6i0P")
SCALINGS = (
    *(Quant.NONE, Quant.FP8_STATIC, Quant.FP8_TOKEN, Quant.FP8_GROUP64, Quant.FP8_GROUP128),
    *(Quant.MXFP8, Quant.MXFP4, Quant.NVFP4),
)
SCALE_LAYOUTS = {ScaleLayout.PACKED: 1, ScaleLayout.SWIZZLED: 2}  # the others go by their strides


def norm_quant(call: NormQuant, target: Target) -> None:
    """Vet what only kernels care about, pack their parameters, and launch."""
    x, form, scales = call.x, call.form, call.scales
    pack.require(shape.norm_refusal("x", x.shape[1], form.quant.span))
    views = (
        pack.view("x", x)
        + pack.view("residual", call.residual)
        + pack.view("residual", call.total)
        + pack.view("normed", call.normed)
        + pack.view("quantised", call.quantised, 8)
        + pack.VIEW.pack(
            pack.scalar(scales),
            *(scales.stride() if scales is not None and scales.dim() == 2 else (0, 0)),
        )
    )
    params = _NORM_QUANT.pack(
        views,
        pack.aligned_address("weight", call.weight),
        pack.scalar(call.global_scale),
        pack.quantiser(call.quantiser),
        call.eps,
        *x.shape,
        SCALINGS.index(form.quant),
        SCALE_LAYOUTS.get(form.layout, 0),
        call.weight.dtype == torch.float32,
        x.dtype == torch.float16,
    )
    target.launch(params)
