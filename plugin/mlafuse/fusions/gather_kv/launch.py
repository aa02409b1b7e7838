"""`gather_kv` on the native kernels and on Triton's, which take the same parameters."""

from typing import NamedTuple

import torch

from mlafuse.formats import shape
from mlafuse.fusions.gather_kv.call import Gather
from mlafuse.runtime.checks import mismatch
from mlafuse.runtime.op import Launch, Target
from mlafuse.runtime.structs import MAX_COUNT, Indices, View, indices, require, view


class Params(NamedTuple):
    """csrc's GatherKv."""

    cache: View
    out: View
    table: View
    starts: Indices
    table_width: int
    pages: int
    page_size: int
    width: int
    fnuz: bool
    fp16: bool


def gather_kv(call: Gather, target: Target) -> Launch:
    """Vet what only kernels care about, and fill their parameters."""
    cache, table, starts, out = call
    pages, page_size, width = cache.shape
    require(shape.width_refusal("cache", width, shape.VECTOR, shape.MAX_NORM_WIDTH))
    if pages * page_size > MAX_COUNT:
        raise mismatch("cache", f"at most {MAX_COUNT} slots", pages * page_size)
    params = Params(
        cache=view("cache", cache, alignment=8),
        out=view("out", out),
        table=View(table, outer=table.stride(0), inner=table.stride(1)),
        starts=indices(starts),
        table_width=table.shape[1],
        pages=pages,
        page_size=page_size,
        width=width,
        fnuz=cache.dtype == torch.float8_e4m3fnuz,
        fp16=out.dtype == torch.float16,
    )
    return Launch(params)
