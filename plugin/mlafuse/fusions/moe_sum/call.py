"""One call of `moe_sum`, outputs included, and the checks that hold for every back end."""

from typing import NamedTuple

from torch import Tensor

from mlafuse.runtime.checks import FLOAT32, HALVES, expect, mismatch


class MoeSum(NamedTuple):
    """`out` is `scale` times the sum of `routed` [tokens, top_k, width], plus `shared`."""

    routed: Tensor
    shared: Tensor | None
    scale: float
    out: Tensor


def check_moe_sum(routed: Tensor, shared: Tensor | None, scale: float) -> None:
    """Vet the inputs of `moe_sum`."""
    expect("routed", routed, ("tokens", "top_k", "width"), HALVES, routed.device)
    tokens, top_k, width = routed.shape
    if not (top_k and width):
        raise mismatch("routed", "at least one expert and one value", list(routed.shape))
    if shared is not None:
        expect("shared", shared, (tokens, width), (routed.dtype,), routed.device)
    if not FLOAT32.tiny <= scale <= FLOAT32.max:
        raise mismatch("routed_scale", "a positive number in float32's normal range", scale)
