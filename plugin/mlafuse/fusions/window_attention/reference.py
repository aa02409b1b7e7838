"""`window_attention` in plain PyTorch."""

import torch
from torch import Tensor

from mlafuse.formats.cache import V4_SCALE_BYTES, V4_VALUE_BYTES
from mlafuse.fusions.attention.call import Context
from mlafuse.fusions.attention.reference import slots_of
from mlafuse.fusions.window_attention.call import CacheRows, WindowAttention
from mlafuse.runtime.readback import read_v4_cache


def _read(given: CacheRows, token: int) -> tuple[Tensor, Tensor]:
    """A float32 row for each of a token's indices, and whether it is live. The others are zeros."""
    cache, own = given.cache, slice(token, token + 1)
    pages, page_size, _ = cache.shape
    context = Context(
        table=given.table,
        lengths=None if given.lengths is None else given.lengths[own],
        selection=given.indices[own],
        owners=None if given.owners is None else given.owners[own],
    )
    [slots] = slots_of(context, tokens=1, page_size=page_size)
    live = (slots >= 0) & (slots < pages * page_size)
    if given.valid is not None:
        live &= given.valid[token]
    slots = slots.where(live, 0)
    page, row = slots // page_size, slots % page_size
    memory, edge = cache.view(torch.uint8).flatten(1), page_size * V4_VALUE_BYTES
    values = memory[:, :edge].unflatten(1, (page_size, V4_VALUE_BYTES))[page, row]
    scales = memory[:, edge:].unflatten(1, (page_size, V4_SCALE_BYTES))[page, row]
    pages_of_one_row = torch.cat([values, scales], 1)[:, None].view(cache.dtype)
    return torch.cat(read_v4_cache(pages_of_one_row), 1).where(live[:, None], 0), live


def window_attention(call: WindowAttention) -> None:
    """The query is never quantised, and the sums are in float32."""
    for token, query in enumerate(call.query):
        found = [_read(given, token) for given in (call.window, call.pooled) if given]
        rows, live = (torch.cat(parts) for parts in zip(*found, strict=True))
        scores = (query.float() @ rows.T * call.softmax_scale).where(live, -torch.inf)
        left_by_sinks = (scores.logsumexp(1) - call.sinks).sigmoid()
        weights = scores.softmax(1) * left_by_sinks[:, None]
        call.out[token] = weights.where(live, 0) @ rows
