"""How `sparse_attention` is tried, so that every kernel behind it runs."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from mlafuse.formats import CacheLayout
from mlafuse.fusions.attention.limits import ARCHITECTURE, LATENT, ROPE
from mlafuse.fusions.attention.trial import paged
from mlafuse.fusions.prefill.limits import LAYOUTS, largest_band
from mlafuse.fusions.prefill.op import OP, sparse_attention
from mlafuse.fusions.prefill.spec import SPARSE_ATTENTION
from mlafuse.hardware import Gpu
from mlafuse.plan import LayerPlan, Plan
from mlafuse.runtime import library
from mlafuse.runtime.scratch import Scratch, random_cache
from mlafuse.runtime.trial import Trial

_PAGE_SIZE = 16


def selections(lengths: Sequence[int], tokens: Sequence[int], *, width: int) -> Tensor:
    """Up to `width` positions for each of a request's last tokens, with none after its own."""
    ends = [
        end
        for length, count in zip(lengths, tokens, strict=True)
        for end in range(length - count + 1, length + 1)
    ]
    visible = torch.tensor(ends, device="cpu")[:, None]
    places = torch.arange(width, device="cpu")
    # A prime, so that a token's positions all differ, and its neighbour's differ from them.
    return (places * 104729 % visible).where(places < visible, -1).int()


def prefill(
    scratch: Scratch,
    *,
    lengths: Sequence[int],
    tokens: Sequence[int],
    heads: int,
    width: int,
    layout: CacheLayout,
    page_size: int = _PAGE_SIZE,
) -> dict[str, Any]:
    """The op's arguments for requests that share no page."""
    pages = len(lengths) * -(-max(lengths) // page_size)
    context = paged(scratch, lengths=lengths, tokens=tokens, pages=pages, page_size=page_size)
    absorbed, rotated = scratch.random(sum(tokens), heads, LATENT + ROPE).split((LATENT, ROPE), 2)
    return {
        "absorbed": absorbed,
        "rotated": rotated,
        "cache": random_cache(scratch, layout, pages=pages, page_size=page_size),
        "selection": selections(lengths, tokens, width=width).to(scratch.device),
        "starts": context.starts,
        "table": context.table,
        "layout": layout,
        "softmax_scale": 0.1,
    }


def try_sparse_attention(scratch: Scratch, heads: int, layout: CacheLayout) -> list[Tensor]:
    """A prompt beside a decode. In full, it is one wave of the largest bands."""
    lengths, tokens, width = [90, 2], [1, 2], 70
    if scratch.full:
        prompt = (library.multiprocessors(scratch.device) - 2) * largest_band(heads)
        lengths, tokens, width = [1200, prompt], [1, prompt], 192
    given = prefill(
        scratch, lengths=lengths, tokens=tokens, heads=heads, width=width, layout=layout
    )
    return [scratch.read(sparse_attention(**given))]


def _trial(heads: int, layout: CacheLayout) -> Trial:
    return Trial(OP, "bfloat16", try_sparse_attention, (heads, layout))


def every_kernel(gpu: Gpu) -> Iterator[Trial]:
    """The trials of `mlafuse check`."""
    if gpu.architecture == ARCHITECTURE:
        yield from (_trial(8, layout) for layout in LAYOUTS)


def of_layer(plan: Plan, planned: LayerPlan) -> Iterator[tuple[str, Trial]]:
    """The trials that a planned layer needs, each beside a fusion that rests on it."""
    if (mla := planned.layer.mla) and planned.has(SPARSE_ATTENTION.name):
        yield SPARSE_ATTENTION.name, _trial(mla.shape.num_heads, CacheLayout(mla.cache.layout))
