"""`decode_attention` in plain PyTorch."""

import torch
from torch import Tensor

from mlafuse.formats import CacheLayout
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


def attend(
    query: Tensor,
    cache: Tensor,
    slots: Tensor,
    *,
    layout: CacheLayout,
    latent: int,
    softmax_scale: float,
    scale: Tensor | None = None,
) -> Tensor:
    """The latents that `query` [tokens, heads, width] attends to in its `slots` [tokens, rows]."""
    pages, page_size, _ = cache.shape
    live = (slots >= 0) & (slots < pages * page_size)
    slots = slots.where(live, 0)
    stored = cache.view(torch.uint8)[slots // page_size, slots % page_size]  # FP8 has no indexing.
    rows = torch.cat(read_cache(stored.view(cache.dtype), layout, latent), 1)
    rows = rows.view(*slots.shape, -1).where(live[..., None], 0)
    if scale is not None:
        rows *= scale.view(1)
    scores, live = query.float() @ rows.mT * softmax_scale, live[:, None]
    weights = scores.where(live, -torch.inf).softmax(-1).where(live.any(-1, keepdim=True), 0)
    return (weights @ rows[..., :latent]).to(query.dtype)


def decode_attention(call: Attention) -> None:
    """The query is never quantised. The attended latent is rounded to 16 bits before W_UV."""
    every_token = slots_of(call.context, tokens=len(call.query), page_size=call.cache.shape[1])
    for token, slots in enumerate(every_token):
        [attended] = attend(
            call.query[token, None],
            call.cache,
            slots[None],
            layout=call.layout,
            latent=call.w_uv.shape[1],
            softmax_scale=call.softmax_scale,
            scale=call.scale,
        )
        call.out[token] = (attended[:, None].float() @ call.w_uv.float())[:, 0]
