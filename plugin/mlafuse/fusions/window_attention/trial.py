"""How `window_attention` is tried, so that every kernel behind it runs."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from mlafuse.formats import PageLayout
from mlafuse.formats.cache import V4_LATENT, V4_ROPE, V4_SCALE_BYTES, V4_VALUE_BYTES
from mlafuse.fusions.attention.trial import paged, selected
from mlafuse.fusions.window_attention import tuning
from mlafuse.fusions.window_attention.call import CacheRows
from mlafuse.fusions.window_attention.limits import ARCHITECTURE, MAX_TOKENS, WIDTH
from mlafuse.fusions.window_attention.op import OP, window_attention
from mlafuse.fusions.window_attention.spec import WINDOW_ATTENTION
from mlafuse.hardware import Gpu
from mlafuse.plan import LayerPlan, Plan
from mlafuse.runtime import library
from mlafuse.runtime.readback import v4_cache_in
from mlafuse.runtime.scratch import Scratch
from mlafuse.runtime.trial import Trial

_LONG = 2300  # pooled rows, which take the loader of every block past its first round


def random_pages(scratch: Scratch, *, pages: int, page_size: int) -> Tensor:
    """A cache with the hosts' padding between its pages. Its scales are from 1/4 to 4."""
    size, row_bytes = (pages, page_size), V4_VALUE_BYTES + V4_SCALE_BYTES
    latents = scratch.random(*size, V4_LATENT, dtype=torch.float8_e4m3fn)
    ropes = scratch.random(*size, V4_ROPE, dtype=torch.bfloat16)
    values = torch.cat([latents.view(torch.uint8), ropes.view(torch.uint8)], 2)
    exponents = scratch.random(*size, V4_SCALE_BYTES, dtype=torch.float32).round().clamp(-2, 2)
    spare = PageLayout.DS_V4.page_stride_bytes(page_size) - page_size * row_bytes
    parts = values, (exponents + 127).to(torch.uint8), values.new_zeros(pages, spare)
    return v4_cache_in(torch.cat([part.flatten(1) for part in parts], 1), page_size)


def listed(scratch: Scratch, cache: Tensor, *, lengths: Sequence[int], width: int) -> CacheRows:
    """So many scattered slots for each token. Tokens share some only where the cache is small."""
    slots, entries = cache.shape[0] * cache.shape[1], len(lengths) * width
    indices = scratch.shuffled(max(entries, slots))[:entries] % slots
    return CacheRows(cache, indices.int().view(-1, width), lengths=scratch.tensor(lengths).int())


def chosen(scratch: Scratch, cache: Tensor, *, lengths: Sequence[int], width: int) -> CacheRows:
    """An indexer's selection for each token, which has a request with so many rows to itself."""
    pages, page_size, _ = cache.shape
    dense = paged(
        scratch, lengths=lengths, tokens=[1] * len(lengths), pages=pages, page_size=page_size
    )
    context = selected(scratch, dense, width=width)
    assert context.selection is not None
    return CacheRows(cache, context.selection, table=context.table, owners=context.owners)


def _batches(scratch: Scratch, heads: int) -> list[int]:
    """The smallest that gets each split."""
    sms, sizes = library.multiprocessors(scratch.device), range(MAX_TOKENS, 0, -1)
    return list({tuning.split(tokens=size, heads=heads, sms=sms): size for size in sizes}.values())


def try_window_attention(scratch: Scratch, heads: int) -> list[Tensor]:
    """Each batch with the window alone, with a list of pooled rows, and with a selection."""
    large, small = (random_pages(scratch, pages=512 // size, page_size=size) for size in (64, 2))
    sinks, results = scratch.random(heads, dtype=torch.float32), []
    for tokens in _batches(scratch, heads) if scratch.full else (1,):
        lengths = [_LONG if scratch.full else 70, *range(5, 11 * (tokens - 1), 11)]
        window = listed(scratch, large, lengths=[min(size, 128) for size in lengths], width=128)
        as_slots = listed(scratch, small, lengths=lengths, width=max(lengths))
        selection = chosen(scratch, large, lengths=lengths, width=512 if scratch.full else 64)
        query = scratch.random(tokens, heads, WIDTH)
        for pooled in None, as_slots, selection:
            out = torch.zeros_like(query)
            window_attention(
                query, window, pooled, sinks=sinks, softmax_scale=WIDTH**-0.5, out=out, settled=True
            )
            results.append(scratch.read(out))
    return results


def every_kernel(gpu: Gpu) -> Iterator[Trial]:
    """The trials of `mlafuse check`."""
    if gpu.architecture == ARCHITECTURE:
        yield from (Trial(OP, "bfloat16", try_window_attention, (heads,)) for heads in (8, 32))


def of_layer(plan: Plan, planned: LayerPlan) -> Iterator[tuple[str, Trial]]:
    """The trials that a planned layer needs, each beside a fusion that rests on it."""
    if (windowed := planned.layer.windowed) and planned.has(WINDOW_ATTENTION.name):
        heads = windowed.shape.num_heads
        yield WINDOW_ATTENTION.name, Trial(OP, "bfloat16", try_window_attention, (heads,))
