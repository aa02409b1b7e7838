"""One call of `concat_k`, outputs included, and the checks that hold for every back end."""

from typing import NamedTuple

from torch import Tensor

from mlafuse.runtime.checks import HALVES, expect


class ConcatK(NamedTuple):
    """`out` is `nope` [tokens, heads, width], with `rope` [tokens, rope] after each head."""

    nope: Tensor
    rope: Tensor
    out: Tensor


def check_concat_k(nope: Tensor, rope: Tensor) -> None:
    """Vet the inputs of `concat_k`."""
    expect("nope", nope, ("tokens", "heads", "width"), HALVES, nope.device)
    expect("rope", rope, (nope.shape[0], "rope_width"), (nope.dtype,), nope.device)
