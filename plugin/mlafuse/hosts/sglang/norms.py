"""Norm + quant. SGLang's FP8 linear layers take a tuple of values, scales and output dtype."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from mlafuse import ops
from mlafuse.formats import Activation


def fuse_norm(norm: Any, form: Activation, takers: Sequence[Any], shared: bool) -> None:
    """Make `norm` emit `form` for the linear layers `takers`.

    If it is `shared` with other readers, it returns its 16-bit output with the tuple attached.
    A fused all-reduce does the norm by itself, so takers may still get a bare tensor.
    """
    if "forward" in vars(norm):
        return
    name = str(form)

    def forward(x: Tensor, residual: Tensor | None = None, addition: Tensor | None = None) -> Any:
        if residual is not None and addition is not None:
            residual = residual + addition
        values, scales, *copy = ops.norm_quant(
            x, norm.weight, norm.variance_epsilon, name, residual, keep_normed=shared
        )
        normed: Any = values, scales, x.dtype
        if shared:
            copy[0].mlafuse_quantised, normed = normed, copy[0]
        return normed if residual is None else (normed, residual)

    for linear in takers if shared else ():
        linear.register_forward_pre_hook(_take_the_tuple)
    norm.forward = forward


def _take_the_tuple(_: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return getattr(arguments[0], "mlafuse_quantised", arguments[0]), *arguments[1:]
