"""How `decode_attention` is tried, so that every kernel behind it runs."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

from torch import Tensor

from mlafuse.formats import CacheLayout
from mlafuse.fusions.attention.call import Context
from mlafuse.fusions.attention.limits import ARCHITECTURE, LATENT, MAX_HEADS, ROPE
from mlafuse.fusions.attention.op import OP, decode_attention
from mlafuse.fusions.attention.spec import DECODE_ATTENTION
from mlafuse.hardware import Gpu
from mlafuse.plan import LayerPlan, Plan
from mlafuse.runtime.scratch import Scratch, random_cache
from mlafuse.runtime.trial import Trial

_PAGE_SIZE = 16
_LONG = 9000  # rows, which give every block of an H200 more tiles than one


def paged(
    scratch: Scratch, *, lengths: Sequence[int], tokens: Sequence[int], pages: int, page_size: int
) -> Context:
    """Requests of these lengths and numbers of tokens, scattered over a cache of so many pages."""
    width = -(-max(lengths) // page_size)
    entries = len(lengths) * width
    table = scratch.shuffled(max(entries, pages))[:entries] % pages
    return Context(
        table=table.int().view(-1, width),
        lengths=scratch.tensor(lengths).int(),
        starts=scratch.tensor([0, *accumulate(tokens)]).int(),
    )


def selected(scratch: Scratch, dense: Context, *, width: int) -> Context:
    """Up to `width` positions for each token of `dense`, if its requests have one token each."""
    assert dense.lengths is not None
    lengths, places = dense.lengths[:, None], scratch.tensor(range(width))
    positions = (places * 7919 % lengths).where(places < lengths, -1)  # a prime, so all differ
    owners = scratch.tensor(range(len(lengths))).int()
    return Context(table=dense.table, selection=positions.int(), owners=owners)


def try_decode_attention(
    scratch: Scratch, heads: int, value: int, layout: CacheLayout
) -> list[Tensor]:
    """A selection; then batches with each number of tokens that can share a pass."""
    pages, results = 64, []
    cache = random_cache(scratch, layout, pages=pages, page_size=_PAGE_SIZE)
    w_uv = scratch.random(heads, LATENT, value, spread=LATENT**-0.5)
    if scratch.full:
        w_uv = w_uv.mT.contiguous().mT
    lengths = [_LONG, *range(5, 700, 40)] if scratch.full else [70, 5]

    def requests(tokens: int, count: int) -> Context:
        sizes = {"lengths": lengths[:count], "tokens": [tokens] * count}
        return paged(scratch, **sizes, pages=pages, page_size=_PAGE_SIZE)

    batches = [(len(lengths), selected(scratch, requests(1, len(lengths)), width=64))]
    spans = range(1, MAX_HEADS // heads + 1) if scratch.full else [1]
    batches += [(2 * span, requests(span, count=2)) for span in spans]
    for tokens, context in batches:
        query = scratch.random(tokens, heads, LATENT + ROPE)
        out = w_uv.new_zeros(tokens, heads, value)
        decode_attention(
            query,
            cache,
            context,
            layout=layout,
            scale=0.5,
            softmax_scale=0.1,
            w_uv=w_uv,
            out=out,
            settled=True,
        )
        results.append(scratch.read(out))
    return results


def _trial(heads: int, value: int, layout: CacheLayout) -> Trial:
    return Trial(OP, "bfloat16", try_decode_attention, (heads, value, layout))


def every_kernel(gpu: Gpu) -> Iterator[Trial]:
    """The trials of `mlafuse check`."""
    if gpu.architecture == ARCHITECTURE:
        yield from (_trial(8, 256, layout) for layout in CacheLayout)
        yield _trial(20, 128, CacheLayout.PLAIN)


def of_layer(plan: Plan, planned: LayerPlan) -> Iterator[tuple[str, Trial]]:
    """The trials that a planned layer needs, each beside a fusion that rests on it."""
    if (mla := planned.layer.mla) and planned.has(DECODE_ATTENTION.name):
        layout = CacheLayout(mla.cache.layout)
        yield DECODE_ATTENTION.name, _trial(mla.shape.num_heads, mla.shape.v_head_dim, layout)
