"""One call of `grouped_output`, and the checks that hold for every back end."""

from typing import NamedTuple

import torch
from torch import Tensor

from mlafuse.formats.projections import BLOCK
from mlafuse.runtime.checks import HALVES, INDEX_DTYPES, expect, mismatch
from mlafuse.runtime.quantiser import FP8_DTYPES
from mlafuse.runtime.rotary import Rotary


class GroupedOutput(NamedTuple):
    """Each group of `x`'s heads, with `rotary` undone, times that group's `weight`, into `out`."""

    x: Tensor
    rotary: Rotary
    weight: Tensor
    scale: Tensor
    out: Tensor
    settled: bool
    overlap_next: bool


def check(x: Tensor, rotary: Rotary, *, weight: Tensor, scale: Tensor) -> None:
    """Vet a call's inputs."""
    device = x.device
    expect("x", x, ("tokens", "heads", "width"), HALVES, device)
    tokens, heads, width = x.shape
    expect("positions", rotary.positions, (tokens,), INDEX_DTYPES, device, dense=False)
    expect("cos_sin", rotary.table, ("positions", "rope"), (torch.float32,), device)
    rows, rope = rotary.table.shape
    if not rows or rope % 2 or not 0 < rope <= width:
        wanted = f"one row or more, of an even width from 2 to {width}"
        raise mismatch("cos_sin", wanted, list(rotary.table.shape))
    expect("weight", weight, ("groups", "rank", "inputs"), FP8_DTYPES, device)
    groups, rank, inputs = weight.shape
    if not groups or heads % groups or inputs != heads // groups * width:
        raise mismatch("weight", f"groups that share {heads} heads of {width}", list(weight.shape))
    if inputs % BLOCK:
        raise mismatch("weight", f"a multiple of {BLOCK} inputs a group", inputs)
    blocks = groups, -(-rank // BLOCK), inputs // BLOCK
    expect("weight_scale", scale, blocks, (torch.float32,), device, dense=False)
