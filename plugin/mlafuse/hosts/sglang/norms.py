"""Norm + quant: the norm hands its readers the tuple that SGLang's FP8 linear layers take."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from mlafuse import ops
from mlafuse.formats import Activation


def fuse_norm(norm: Any, form: Activation, others: Sequence[Any] = ()) -> None:
    """Make `norm` emit `form`, and 16 bits for the linear layers `others`.

    A fused all-reduce does the norm by itself, so readers may still get a tensor.
    """
    if "forward" in vars(norm):
        return
    name = str(form)

    def forward(x: Tensor, residual: Tensor | None = None, addition: Tensor | None = None) -> Any:
        if residual is not None and addition is not None:
            residual = residual + addition
        values, scales, *copy = ops.norm_quant(
            x, norm.weight, norm.variance_epsilon, name, residual, keep_normed=bool(others)
        )
        normed = values, scales, x.dtype, *copy
        return normed if residual is None else (normed, residual)

    for linear in others:
        linear.register_forward_pre_hook(_take_the_copy)
    norm.forward = forward


def _take_the_copy(_: Any, arguments: tuple[Any, ...]) -> tuple[Tensor] | None:
    return (arguments[0][3],) if isinstance(arguments[0], tuple) else None
