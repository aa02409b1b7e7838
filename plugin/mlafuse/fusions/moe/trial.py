"""How `moe_block` and `mlp` are tried, so that every kernel behind them runs."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from mlafuse.formats.moe import ARCHITECTURE, BLOCK, MAX_TOKENS, Routing
from mlafuse.fusions.moe.call import Mlp
from mlafuse.fusions.moe.op import OP, mlp, moe_block
from mlafuse.hardware import Gpu
from mlafuse.runtime.scratch import Scratch
from mlafuse.runtime.trial import Trial

_SHIFT = 48  # values between two experts, which overlap so that hundreds take little memory
_FP8_SPREAD = 64.0


def random_mlp(scratch: Scratch, *, hidden: int, width: int, experts: int | None = None) -> Mlp:
    """Weights that keep the size of their input. No two experts, and no two blocks, are alike."""

    def overlapping(values: Tensor, rows: int, columns: int) -> Tensor:
        matrices = values.as_strided((experts or 1, rows, columns), (_SHIFT, columns, 1))
        return matrices if experts else matrices[0]

    tensors, spare = [], _SHIFT * (experts or 0)
    for rows, columns in (2 * width, hidden), (hidden, width):
        weights = scratch.random(rows * columns + spare, dtype=scratch.fp8, spread=_FP8_SPREAD)
        scales = scratch.random(rows * columns // BLOCK**2 + spare, dtype=torch.float32)
        scales = (0.5 + scales.abs() / 2) / (_FP8_SPREAD * columns**0.5)
        tensors += (
            overlapping(weights, rows, columns),
            overlapping(scales, rows // BLOCK, columns // BLOCK),
        )
    return Mlp(*tensors)


def random_tokens(scratch: Scratch, tokens: int, hidden: int) -> Tensor:
    """Multiples of 1/16. The logits are then exact in any order, so no rounding moves a choice."""
    return (scratch.random(tokens, hidden) * 16).round() / 16


def random_layer(scratch: Scratch, *, hidden: int, width: int, experts: int) -> dict[str, Any]:
    """The weights that `moe_block` takes, by name."""
    return {
        "router": random_tokens(scratch, experts, hidden) / 64,
        "bias": scratch.random(experts, dtype=torch.float32) / 16,
        "experts": random_mlp(scratch, hidden=hidden, width=width, experts=experts),
        "shared": random_mlp(scratch, hidden=hidden, width=width),
    }
