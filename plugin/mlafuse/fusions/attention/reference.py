"""`decode_attention` in plain PyTorch."""

import torch
from torch import Tensor

from mlafuse.fusions.attention.call import Attention, Context
from mlafuse.runtime.readback import read_cache


def _dense(context: Context, *, tokens: int, page_size: int) -> tuple[Tensor, Tensor]:
    """Each token's request, and its positions there, which are -1 past its own."""
    table, lengths, starts = context.table, context.lengths, context.starts
    assert table is not None and lengths is not None
    (requests, pages), device = table.shape, table.device
    if starts is None:
        starts = torch.arange(requests + 1, device=device) * (tokens // requests)
    token = torch.arange(tokens, device=device)
    owners = (starts <= token[:, None]).sum(1) - 1
    owner = owners.clamp(0, requests - 1)
    visible = lengths[owner].clamp(max=pages * page_size) - (starts[owner + 1] - 1 - token)
    positions = torch.arange(pages * page_size, device=device)
    return owners, positions.where(positions < visible[:, None], -1)


def slots_of(context: Context, *, tokens: int, page_size: int) -> Tensor:
    """Each token's slots, among which a negative one stands for none."""
    table, owners, indices = context.table, context.owners, context.selection
    if indices is None:
        owners, indices = _dense(context, tokens=tokens, page_size=page_size)
    elif context.lengths is not None:
        places = torch.arange(indices.shape[1], device=indices.device)
        indices = indices.where(places < context.lengths[:, None], -1)
    if table is None or owners is None:
        return indices.long()
    (requests, width), owners, places = table.shape, owners[:, None], indices // page_size
    known = (owners >= 0) & (owners < requests) & (places >= 0) & (places < width)
    pages = table[owners.where(known, 0), places.where(known, 0)].long()
    return (pages * page_size + indices % page_size).where(known, -1)


def decode_attention(call: Attention) -> None:
    """The query is never quantised. The attended latent is rounded to 16 bits before W_UV."""
    (pages, page_size, _), latent = call.cache.shape, call.w_uv.shape[1]
    cache = call.cache.view(torch.uint8)  # FP8 cannot be indexed.
    every_token = slots_of(call.context, tokens=len(call.query), page_size=page_size)
    for token, slots in enumerate(every_token):
        live = (slots >= 0) & (slots < pages * page_size)
        slots = slots.where(live, 0)
        stored = cache[slots // page_size, slots % page_size].view(call.cache.dtype)
        rows = torch.cat(read_cache(stored[None], call.layout, latent), 1).where(live[:, None], 0)
        if call.scale is not None:
            rows *= call.scale.view(1)
        scores = call.query[token].float() @ rows.T * call.softmax_scale
        weights = scores.where(live, -torch.inf).softmax(-1).where(live.any(), 0)
        attended = (weights @ rows[:, :latent]).to(call.query.dtype)
        call.out[token] = (attended[:, None].float() @ call.w_uv.float())[:, 0]
