"""One call of `int4_moe_block`, and the checks that hold for every back end."""

from typing import NamedTuple

import torch
from torch import Tensor

from mlafuse.formats.int4 import GROUP, TILE_INPUTS, TILE_OUTPUTS
from mlafuse.fusions.moe.call import Mlp, Router
from mlafuse.runtime.checks import expect, mismatch


class PlainMlp(NamedTuple):
    """16-bit weights: [2 x width, hidden] with the gate's rows first, and [hidden, width]."""

    gate_up: Tensor
    down: Tensor


class Block(NamedTuple):
    """`x` through the shared expert and the routed ones, into `out`."""

    x: Tensor
    router: Router
    routed: Mlp
    shared: PlainMlp | None
    width: int
    out: Tensor


def check_weights(
    routed: Mlp, shared: PlainMlp | None, *, x: Tensor, width: int, experts: int
) -> None:
    """Vet the experts' weights."""
    hidden, device = x.shape[1], x.device
    if hidden % TILE_OUTPUTS or width % TILE_OUTPUTS or not width:
        wanted = f"a hidden size and a width that are multiples of {TILE_OUTPUTS}"
        raise mismatch("experts", wanted, f"{hidden} and {width}")
    for part, (outputs, inputs) in ("gate_up", (2 * width, hidden)), ("down", (hidden, width)):
        tiles, scales = getattr(routed, part), getattr(routed, f"{part}_scale")
        size = experts, inputs // TILE_INPUTS, 2 * outputs
        expect(f"experts.{part}", tiles, size, (torch.int32,), device)
        size = experts, inputs // GROUP, outputs
        expect(f"experts.{part}_scale", scales, size, (x.dtype,), device)
        if shared:
            expect(f"shared.{part}", getattr(shared, part), (outputs, inputs), (x.dtype,), device)
