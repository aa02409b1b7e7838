"""`grouped_output` on the native back end."""

from typing import NamedTuple

import torch

from mlafuse.fusions.grouped_output import limits
from mlafuse.fusions.grouped_output.call import GroupedOutput
from mlafuse.fusions.linear.launch import Matrix
from mlafuse.runtime import library
from mlafuse.runtime.checks import mismatch, name_of
from mlafuse.runtime.layout import Int64
from mlafuse.runtime.op import Launch, Target
from mlafuse.runtime.structs import RotaryParams, View, aligned, require, rotary, view


class Params(NamedTuple):
    """csrc's GroupedOutput."""

    x: View
    out: View
    matrix: Matrix
    weights_stride: Int64
    scales_stride: Int64
    rotary: RotaryParams
    tokens: int
    groups: int
    settled: bool
    overlap_next: bool


def grouped_output(call: GroupedOutput, target: Target) -> Launch:
    """Vet what only kernels care about, and fill their parameters."""
    x, weight, scale = call.x, call.weight, call.scale
    (tokens, heads, width), (groups, rank, inputs) = x.shape, weight.shape
    rope = call.rotary.table.shape[1]
    architecture = library.architecture_of(x.device, emulated=limits.ARCHITECTURE)
    widths = {"group_heads": heads // groups, "width": width, "rope": rope, "rank": rank}
    require(limits.refusal(architecture=architecture, dtype=name_of(x.dtype), **widths))
    if tokens > limits.MAX_TOKENS:
        raise mismatch("x", f"at most {limits.MAX_TOKENS} tokens", tokens)
    if weight.dtype != torch.float8_e4m3fn:
        raise mismatch("weight", f"dtype {torch.float8_e4m3fn}", weight.dtype)
    first_group = Matrix(
        weights=View(aligned("weight", weight), outer=weight.stride(1)),
        scales=View(scale, outer=scale.stride(1), inner=scale.stride(2)),
        rows=rank,
        row_bytes=inputs,
    )
    params = Params(
        x=view("x", x),
        out=view("out", call.out),
        matrix=first_group,
        weights_stride=weight.stride(0),
        scales_stride=scale.stride(0),
        rotary=rotary(call.rotary, rope),
        tokens=tokens,
        groups=groups,
        settled=call.settled,
        overlap_next=call.overlap_next,
    )
    return Launch(params)
