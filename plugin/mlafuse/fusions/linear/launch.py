"""`linear` on the native back end."""

from typing import NamedTuple

import torch

from mlafuse.formats import Quant
from mlafuse.fusions.linear import limits
from mlafuse.fusions.linear.call import Linear
from mlafuse.runtime import library
from mlafuse.runtime.checks import mismatch, name_of
from mlafuse.runtime.op import Launch, Target
from mlafuse.runtime.structs import View, aligned, require, view


class Matrix(NamedTuple):
    """csrc's Matrix."""

    weights: View = View()
    scales: View = View()
    rows: int = 0
    row_bytes: int = 0
    by_row: bool = False


class Params(NamedTuple):
    """csrc's Linear."""

    x: View
    out: View
    matrix: Matrix
    tokens: int
    settled: bool


def matrix_of(call: Linear, name: str) -> Matrix:
    """The weights of a call, as the kernels take them."""
    weight, scale, (rows, columns) = call.weight, call.scale, call.weight.shape
    if weight.dtype == torch.float8_e4m3fnuz:
        raise mismatch(name, f"dtype {torch.float8_e4m3fn}", weight.dtype)
    scales, in_blocks = View(), call.quant == Quant.FP8_GROUP128
    if scale is not None:
        scales = View(scale, outer=scale.stride(0), inner=scale.stride(1) if in_blocks else 0)
    return Matrix(
        weights=View(aligned(name, weight), outer=weight.stride(0) * weight.itemsize),
        scales=scales,
        rows=rows,
        row_bytes=columns * weight.itemsize,
        by_row=not in_blocks,
    )


def linear(call: Linear, target: Target) -> Launch:
    """Vet what only kernels care about, and fill their parameters."""
    x, (rows, columns) = call.x, call.weight.shape
    architecture = library.architecture_of(x.device, emulated=limits.ARCHITECTURE)
    facts = {"architecture": architecture, "dtype": name_of(x.dtype)}
    require(limits.refusal(**facts, quant=call.quant, rows=rows, columns=columns))
    if len(x) > limits.MAX_TOKENS:
        raise mismatch("x", f"at most {limits.MAX_TOKENS} tokens", len(x))
    params = Params(
        x=view("x", x),
        out=view("out", call.out),
        matrix=matrix_of(call, "projection"),
        tokens=len(x),
        settled=call.settled,
    )
    return Launch(params)
