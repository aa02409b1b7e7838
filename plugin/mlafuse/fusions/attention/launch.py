"""`decode_attention` on the native back end."""

from typing import NamedTuple

import torch
from torch import Tensor

from mlafuse.formats import CacheLayout
from mlafuse.fusions.attention import limits, tuning
from mlafuse.fusions.attention.call import Attention
from mlafuse.fusions.attention.call import Context as GivenContext
from mlafuse.fusions.rope_store.launch import LAYOUTS
from mlafuse.runtime import library
from mlafuse.runtime.checks import mismatch, name_of
from mlafuse.runtime.layout import Pointer
from mlafuse.runtime.op import Launch, Target
from mlafuse.runtime.structs import MAX_COUNT, View, aligned, is_aligned, require, view


class Cache(NamedTuple):
    """csrc's attention::Cache."""

    rows: View
    scale: Pointer
    pages: int
    page_size: int
    layout: int


class Context(NamedTuple):
    """csrc's Context."""

    table: View
    selection: View
    lengths: Pointer
    starts: Pointer
    owners: Pointer
    requests: int
    table_width: int
    selection_width: int


class Params(NamedTuple):
    """csrc's Attention."""

    query: View
    w_uv: View
    out: View
    cache: Cache
    context: Context
    split: tuning.Split
    partials: Pointer
    softmaxes: Pointer
    tokens: int
    heads: int
    value_width: int
    by_value: bool
    settled: bool
    overlap_next: bool
    softmax_scale: float


def cache_of(cache: Tensor, layout: CacheLayout, *, scale: Tensor | None) -> Cache:
    """A cache as the kernels take it."""
    pages, page_size, _ = cache.shape
    if cache.dtype == torch.float8_e4m3fnuz:
        raise mismatch("cache", f"FP8 as {torch.float8_e4m3fn}", cache.dtype)
    if pages * page_size > MAX_COUNT:
        raise mismatch("cache", "fewer than 2^31 slots", pages * page_size)
    outer, inner, _ = (stride * cache.itemsize for stride in cache.stride())
    return Cache(
        rows=View(aligned("cache", cache), outer=outer, inner=inner),
        scale=scale,
        pages=pages,
        page_size=page_size,
        layout=LAYOUTS.index(layout),
    )


def context_of(context: GivenContext, *, page_size: int) -> Context:
    """A context as the kernels take it."""
    table, selection = context.table, context.selection
    requests, table_width = (0, 0) if table is None else table.shape
    selection_width = 0 if selection is None else selection.shape[1]
    if (longest := max(table_width * page_size, selection_width)) > limits.MAX_CONTEXT:
        raise mismatch("context", "room for at most 2^28 rows a token", longest)
    return Context(
        table=view("table", table, alignment=4),
        selection=view("selection", selection, alignment=4),
        lengths=context.lengths,
        starts=context.starts,
        owners=context.owners,
        requests=requests,
        table_width=table_width,
        selection_width=selection_width,
    )


def decode_attention(call: Attention, target: Target) -> Launch:
    """Vet what only kernels care about, and fill their parameters."""
    query, w_uv, device = call.query, call.w_uv, call.query.device
    (tokens, heads, width), (_, latent, value) = query.shape, w_uv.shape
    architecture = library.architecture_of(device, emulated=limits.ARCHITECTURE)
    widths = {"heads": heads, "latent": latent, "rope": width - latent, "value": value}
    require(limits.refusal(architecture=architecture, dtype=name_of(query.dtype), **widths))
    if tokens > limits.MAX_TOKENS:
        raise mismatch("query", f"at most {limits.MAX_TOKENS} tokens", tokens)
    by_value = w_uv.stride(1) == 1
    if not is_aligned(w_uv.mT if by_value else w_uv):
        raise mismatch("w_uv", "rows or columns that are dense and aligned", w_uv.stride())
    context = context_of(call.context, page_size=call.cache.shape[1])
    split = tuning.split(
        tokens=tokens,
        requests=tokens if context.selection_width else context.requests,
        heads=heads,
        layout=call.layout,
        sms=library.multiprocessors(device),
    )
    results = (split.blocks + tokens) * split.span * heads
    partials, softmaxes = (query.new_empty(results, n, dtype=torch.float32) for n in (latent, 2))
    params = Params(
        query=view("query", query),
        w_uv=View(w_uv, outer=w_uv.stride(0), inner=w_uv.stride(2 if by_value else 1)),
        out=view("out", call.out, alignment=2),
        cache=cache_of(call.cache, call.layout, scale=call.scale),
        context=context,
        split=split,
        partials=partials,
        softmaxes=softmaxes,
        tokens=tokens,
        heads=heads,
        value_width=value,
        by_value=by_value,
        settled=call.settled,
        overlap_next=call.overlap_next,
        softmax_scale=call.softmax_scale,
    )
    return Launch(params, scratch=(partials, softmaxes))
