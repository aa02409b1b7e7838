"""The `norm_quant` op."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from mlafuse.formats import Activation, Quant
from mlafuse.fusions.norm_quant import launch, reference
from mlafuse.fusions.norm_quant.call import NormQuant, check_norm_quant
from mlafuse.runtime import arguments, backends, quantiser, registry
from mlafuse.runtime.arguments import fp8_dtype_of
from mlafuse.runtime.op import Op

OP = Op(
    name="norm_quant",
    entry="norm_quant",
    reference=reference.norm_quant,
    launch=launch.norm_quant,
    triton="mlafuse.fusions.norm_quant.triton",
)


def norm_quant(
    x: Tensor,
    weight: Tensor,
    eps: float,
    format: Activation | Quant | str,
    residual: Tensor | None = None,
    *,
    scale: Tensor | float | None = None,
    keep_normed: bool = False,
    fp8_dtype: torch.dtype | None = None,
) -> tuple[Any, ...]:
    """RMSNorm of `x` [tokens, width], quantised: returns the values and their scales.

    A `residual` is added first, and receives the sum. `scale` is for, and is returned by,
    fp8-static. For nvfp4 it is the global scale, which multiplies the blocks' scales; the default
    is 1. `keep_normed` appends the 16-bit norm. The format none returns that norm and None.
    `fp8_dtype` defaults to the GPU's own; the microscaling formats disregard it.
    """
    arguments.tensors(x=x, weight=weight)
    arguments.optional_tensors(residual=residual)
    arguments.number("eps", eps)
    arguments.flags(keep_normed=keep_normed)
    name, scale = str(format), arguments.scale("scale", scale, x.device)
    plain = name == "none" or name.startswith("none:")
    op = torch.ops.mlafuse.norm_quant if residual is None else torch.ops.mlafuse.add_norm_quant
    fp8_dtype = fp8_dtype_of(fp8_dtype, x.device)
    values, scales, normed, *_ = op.default(
        x, weight, eps, name, residual, scale, keep_normed or plain, fp8_dtype
    )
    result = (
        (normed, None) if plain else (values, scale if name.startswith("fp8-static") else scales)
    )
    return (*result, normed) if keep_normed else result


def _norm_quant(
    real: bool,
    x: Tensor,
    weight: Tensor,
    eps: float,
    form_name: str,
    residual: Tensor | None,
    scale: Tensor | None,
    keep_normed: bool,
    fp8_dtype: torch.dtype,
    in_place: bool = False,
) -> tuple[Tensor, ...]:
    form = Activation.parse(form_name)
    check_norm_quant(x, weight, eps, form, residual, scale, fp8_dtype)
    size, quantised, scales = x.shape, None, None
    if form.quant != Quant.NONE:
        quantised = quantiser.empty_values(form, x, fp8_dtype)
        if form.quant != Quant.FP8_STATIC:
            scales = quantiser.empty_scales(form, size[0], size[1], x.device)
    normed = x.new_empty(size) if keep_normed else None
    total = residual if in_place or residual is None else x.new_empty(size)
    if real and size[0]:
        form = form.for_tokens(size[0])
        rule = quantiser.for_activation(form, fp8_dtype)
        call = NormQuant(
            x=x,
            weight=weight,
            eps=eps,
            form=form,
            quantiser=rule,
            residual=residual,
            total=total,
            normed=normed,
            quantised=quantised,
            scales=scale if scales is None else scales,
            global_scale=None if scales is None else scale,
        )
        backends.run(OP, call, x.device)
    outputs = (quantised, scales, normed) if in_place else (quantised, scales, normed, total)
    return tuple([x.new_empty(0) if each is None else each for each in outputs])


_NORM = (
    "(Tensor x, Tensor weight, float eps, str form, {} residual, Tensor? scale, bool keep_normed,"
    " ScalarType fp8_dtype)"
)
# Both return the quantised values, their dynamic scales and the 16-bit norm. The first also
# returns x + residual; the second leaves that in `residual`.
registry.define(
    f"norm_quant{_NORM.format('Tensor?')} -> (Tensor, Tensor, Tensor, Tensor)", _norm_quant, OP
)
registry.define(
    f"add_norm_quant{_NORM.format('Tensor(a!)')} -> (Tensor, Tensor, Tensor)",
    partial(_norm_quant, in_place=True),
    OP,
)
