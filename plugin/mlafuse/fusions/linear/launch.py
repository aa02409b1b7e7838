"""`linear` on the native back end."""

from typing import NamedTuple

import torch

from mlafuse.formats import Quant
from mlafuse.formats.projections import BLOCK
from mlafuse.fusions.linear import limits
from mlafuse.fusions.linear.call import Linear
from mlafuse.runtime import library
from mlafuse.runtime.checks import mismatch, name_of
from mlafuse.runtime.op import Launch, Target
from mlafuse.runtime.structs import View, aligned, require, view


class Params(NamedTuple):
    """csrc's Linear."""

    x: View
    out: View
    weights: View
    scales: View
    tokens: int
    rows: int
    row_bytes: int
    scale_rows: int


def linear(call: Linear, target: Target) -> Launch:
    """Vet what only kernels care about, and fill their parameters."""
    x, weight, scale, (rows, columns) = call.x, call.weight, call.scale, call.weight.shape
    # Only a build for the CPU is given other tensors.
    architecture = library.gpu_of(x.device).architecture if x.is_cuda else limits.ARCHITECTURE
    facts = {"architecture": architecture, "dtype": name_of(x.dtype)}
    require(limits.refusal(**facts, quant=call.quant, rows=rows, columns=columns))
    if len(x) > limits.MAX_TOKENS:
        raise mismatch("x", f"at most {limits.MAX_TOKENS} tokens", len(x))
    if weight.dtype == torch.float8_e4m3fnuz:
        raise mismatch("projection", f"dtype {torch.float8_e4m3fn}", weight.dtype)
    scales, in_blocks = View(), call.quant == Quant.FP8_GROUP128
    if scale is not None:
        scales = View(scale, outer=scale.stride(0), inner=scale.stride(1) if in_blocks else 0)
    params = Params(
        x=view("x", x),
        out=view("out", call.out),
        weights=View(aligned("projection", weight), outer=weight.stride(0) * weight.itemsize),
        scales=scales,
        tokens=len(x),
        rows=rows,
        row_bytes=columns * weight.itemsize,
        scale_rows=BLOCK if in_blocks else 1,
    )
    return Launch(params)
