"""`sparse_attention` on the native back end."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from mlafuse.formats import CacheLayout
from mlafuse.fusions.attention.launch import Cache, Context, cache_of, context_of
from mlafuse.fusions.attention.limits import ARCHITECTURE, LATENT, ROPE
from mlafuse.fusions.prefill import limits
from mlafuse.fusions.prefill.call import SparseAttention
from mlafuse.runtime import library
from mlafuse.runtime.checks import mismatch, name_of
from mlafuse.runtime.layout import Pointer
from mlafuse.runtime.op import Launch, Target
from mlafuse.runtime.structs import View, require, view


class Copy(NamedTuple):
    """csrc's prefill::Copy."""

    rows: Pointer = None
    directory: Pointer = None
    capacity: int = 0


class Params(NamedTuple):
    """csrc's Prefill."""

    absorbed: View
    rotated: View
    out: View
    cache: Cache
    context: Context
    copy: Copy
    bands: Pointer
    entries: Pointer
    tokens: int
    heads: int
    band_tokens: int
    chunk_tokens: int
    chunk_start: int
    softmax_scale: float


def new_scratch(
    *, tokens: int, width: int, layout: CacheLayout, device: torch.device
) -> tuple[Tensor, Tensor | None]:
    """All that grows with a batch: the merged selections, and an FP8 cache's rows in 16 bits."""
    room = -(-width // limits.STEP_ROWS) * limits.STEP_ROWS
    entries = torch.empty(limits.chunk_tokens(tokens), room, dtype=torch.int32, device=device)
    if layout == CacheLayout.PLAIN:
        return entries, None
    size = limits.copied_runs(tokens), limits.RUN_ROWS, LATENT + ROPE
    return entries, entries.new_empty(size, dtype=torch.bfloat16)


def _clear(directory: Tensor) -> None:
    directory.zero_()


def sparse_attention(call: SparseAttention, target: Target) -> Launch:
    """Vet what only kernels care about, and fill their parameters."""
    absorbed, starts, device = call.absorbed, call.context.starts, call.absorbed.device
    assert starts is not None
    (tokens, heads, latent), requests = absorbed.shape, len(starts) - 1
    architecture = library.architecture_of(device, emulated=ARCHITECTURE)
    widths = {"heads": heads, "latent": latent, "rope": call.rotated.shape[2]}
    dtype, layout = name_of(absorbed.dtype), call.layout
    require(limits.refusal(architecture=architecture, dtype=dtype, layout=layout, **widths))
    cache = cache_of(call.cache, layout, scale=None)
    context = context_of(call.context, page_size=cache.page_size)._replace(requests=requests)
    if (slots := cache.pages * cache.page_size) > limits.MAX_SLOTS:
        raise mismatch("cache", "at most 2^24 slots", slots)
    if (width := context.selection_width) > limits.MAX_SELECTION:
        raise mismatch("selection", f"at most {limits.MAX_SELECTION} entries a token", width)
    entries, wide = new_scratch(tokens=tokens, width=width, layout=layout, device=device)
    chunk, sms = len(entries), library.multiprocessors(device)
    band_tokens = limits.band_tokens(tokens=chunk, requests=requests, heads=heads, sms=sms)
    bands = entries.new_empty(chunk // band_tokens + requests + 1, 4)
    params = Params(
        absorbed=view("absorbed", absorbed),
        rotated=view("rotated", call.rotated),
        out=view("out", call.out),
        cache=cache,
        context=context,
        copy=Copy(),
        bands=bands,
        entries=entries,
        tokens=tokens,
        heads=heads,
        band_tokens=band_tokens,
        chunk_tokens=chunk,
        chunk_start=0,
        softmax_scale=call.softmax_scale,
    )
    if wide is None:
        return Launch(params, scratch=(bands, entries))
    directory = entries.new_empty(1 + len(wide) + -(-slots // limits.RUN_ROWS))
    return Launch(
        params._replace(copy=Copy(wide, directory, capacity=len(wide))),
        scratch=(bands, entries, wide, directory),
        before=partial(_clear, directory=directory),
    )
