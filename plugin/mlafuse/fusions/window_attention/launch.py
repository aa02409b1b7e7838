"""`window_attention` on the native back end."""

from typing import NamedTuple

import torch

from mlafuse.formats.cache import V4_ROPE, V4_VALUE_BYTES
from mlafuse.fusions.window_attention import limits, tuning
from mlafuse.fusions.window_attention.call import CacheRows, WindowAttention
from mlafuse.runtime import library
from mlafuse.runtime.checks import mismatch, name_of
from mlafuse.runtime.layout import Pointer
from mlafuse.runtime.op import Launch, Target
from mlafuse.runtime.structs import MAX_COUNT, View, is_aligned, require, view


class Source(NamedTuple):
    """csrc's Source. The default is an absent one."""

    values: View = View()
    indices: View = View()
    table: View = View()
    lengths: Pointer = None
    owners: Pointer = None
    valid: Pointer = None
    pages: int = 0
    page_size: int = 0
    width: int = 0
    requests: int = 0
    table_width: int = 0


class Params(NamedTuple):
    """csrc's window::Attention."""

    query: View
    out: View
    window: Source
    pooled: Source
    sinks: Pointer
    split: tuning.Split
    tokens: int
    heads: int
    settled: bool
    overlap_next: bool
    softmax_scale: float


def _source(name: str, rows: CacheRows | None) -> Source:
    if rows is None:
        return Source()
    cache, width = rows.cache, rows.indices.shape[1]
    pages, page_size, _ = cache.shape
    if cache.dtype == torch.float8_e4m3fnuz:
        raise mismatch(f"{name}'s cache", f"FP8 as {torch.float8_e4m3fn}", cache.dtype)
    if pages * page_size > MAX_COUNT:
        raise mismatch(f"{name}'s cache", "fewer than 2^31 slots", pages * page_size)
    if not is_aligned(cache[:, 0]):
        got = f"strides {cache.stride()} at storage offset {cache.storage_offset()}"
        raise mismatch(f"{name}'s cache", "pages aligned to 16 bytes", got)
    if width > limits.MAX_INDICES:
        raise mismatch(f"{name}'s indices", "at most 2^28 a token", width)
    requests, table_width = (0, 0) if rows.table is None else rows.table.shape
    return Source(
        values=View(cache, outer=cache.stride(0), inner=V4_VALUE_BYTES),
        indices=view(f"{name}'s indices", rows.indices, alignment=4),
        table=view(f"{name}'s table", rows.table, alignment=4),
        lengths=rows.lengths,
        owners=rows.owners,
        valid=rows.valid,
        pages=pages,
        page_size=page_size,
        width=width,
        requests=requests,
        table_width=table_width,
    )


def window_attention(call: WindowAttention, target: Target) -> Launch:
    """Vet what only kernels care about, and fill their parameters."""
    query, device = call.query, call.query.device
    tokens, heads, width = query.shape
    architecture = library.architecture_of(device, emulated=limits.ARCHITECTURE)
    facts = {"architecture": architecture, "dtype": name_of(query.dtype)}
    require(limits.refusal(**facts, heads=heads, width=width, rope=V4_ROPE))
    if tokens > limits.MAX_TOKENS:
        raise mismatch("query", f"at most {limits.MAX_TOKENS} tokens", tokens)
    params = Params(
        query=view("query", query, alignment=4),
        out=view("out", call.out, alignment=2),
        window=_source("window", call.window),
        pooled=_source("pooled", call.pooled),
        sinks=call.sinks,
        split=tuning.split(tokens=tokens, heads=heads, sms=library.multiprocessors(device)),
        tokens=tokens,
        heads=heads,
        settled=call.settled,
        overlap_next=call.overlap_next,
        softmax_scale=call.softmax_scale,
    )
    return Launch(params)
