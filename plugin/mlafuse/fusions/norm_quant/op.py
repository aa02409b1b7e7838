"""The `norm_quant` op."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from mlafuse.formats import Activation, Quant
from mlafuse.fusions.norm_quant import launch, reference
from mlafuse.fusions.norm_quant.call import NormQuant, check_norm_quant
from mlafuse.runtime import arguments, quantiser
from mlafuse.runtime.arguments import fp8_dtype_of
from mlafuse.runtime.op import Op
from mlafuse.runtime.registry import Built, TorchOp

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
    arguments.tensor("x", x)
    name, scale = str(format), arguments.scale("scale", scale, x.device)
    plain = name == "none" or name.startswith("none:")
    op = _NORM_QUANT if residual is None else _ADD_NORM_QUANT
    values, scales, normed, *_ = op(
        x=x,
        weight=weight,
        eps=eps,
        form=name,
        residual=residual,
        scale=scale,
        keep_normed=plain or keep_normed,
        fp8_dtype=fp8_dtype_of(fp8_dtype, x.device),
    )
    result = (
        (normed, None) if plain else (values, scale if name.startswith("fp8-static") else scales)
    )
    return (*result, normed) if keep_normed else result


def _build(
    in_place: bool,
    x: Tensor,
    weight: Tensor,
    eps: float,
    form: str,
    residual: Tensor | None,
    scale: Tensor | None,
    keep_normed: bool,
    fp8_dtype: torch.dtype,
) -> Built:
    activation = Activation.parse(form)
    check_norm_quant(x, weight, eps, activation, residual, scale, fp8_dtype)
    (tokens, width), quantised, scales = x.shape, None, None
    if activation.quant != Quant.NONE:
        quantised = quantiser.empty_values(activation, x, fp8_dtype)
        if activation.quant != Quant.FP8_STATIC:
            scales = quantiser.empty_scales(activation, tokens, width, x.device)
    normed = x.new_empty(x.shape) if keep_normed else None
    total = residual if in_place or residual is None else x.new_empty(x.shape)
    if isinstance(tokens, int):  # A traced graph serves every batch, and launches nothing.
        activation = activation.for_tokens(tokens)
    call = NormQuant(
        x=x,
        weight=weight,
        eps=eps,
        form=activation,
        quantiser=quantiser.for_activation(activation, fp8_dtype),
        residual=residual,
        total=total,
        normed=normed,
        quantised=quantised,
        scales=scale if scales is None else scales,
        global_scale=None if scales is None else scale,
    )
    outputs = (quantised, scales, normed) if in_place else (quantised, scales, normed, total)
    result = tuple(x.new_empty(0) if output is None else output for output in outputs)
    return Built(call, size=tokens, result=result)


# Both return the quantised values, their dynamic scales and the 16-bit norm. The first also
# returns x + residual; the second leaves that in `residual`.
_NORM_QUANT = TorchOp(
    "norm_quant", op=OP, build=partial(_build, False), returns=tuple[Tensor, Tensor, Tensor, Tensor]
)
_ADD_NORM_QUANT = TorchOp(
    "add_norm_quant",
    op=OP,
    build=partial(_build, True),
    mutates=["residual"],
    returns=tuple[Tensor, Tensor, Tensor],
)
