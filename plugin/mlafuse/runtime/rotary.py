"""RoPE, as the ops take it and as their references apply it."""

from typing import NamedTuple

import torch
from torch import Tensor


class Rotary(NamedTuple):
    """RoPE. A row of `table` holds a position's cosines, then its sines."""

    positions: Tensor
    table: Tensor
    neox: bool


def rotate(x: Tensor, rotary: Rotary | None) -> Tensor:
    """RoPE on [tokens, heads, width]. A position outside the table takes its nearest row."""
    if rotary is None or not x.shape[-1]:
        return x
    positions, table, neox = rotary
    cos, sin = table[positions.clamp(0, len(table) - 1), None].float().chunk(2, -1)
    a, b = x.float().chunk(2, -1) if neox else (x[..., 0::2].float(), x[..., 1::2].float())
    pairs = a * cos - b * sin, b * cos + a * sin
    return torch.stack(pairs, -2 if neox else -1).flatten(-2).to(x.dtype)
