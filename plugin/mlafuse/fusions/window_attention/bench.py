"""What `mlafuse bench` times of `window_attention`."""

from typing import NamedTuple

import torch
from torch import Tensor

from mlafuse.fusions.window_attention import limits, op
from mlafuse.fusions.window_attention.call import CacheRows
from mlafuse.fusions.window_attention.spec import WINDOW_ATTENTION
from mlafuse.fusions.window_attention.trial import chosen, listed, random_pages
from mlafuse.runtime.scratch import Scratch
from mlafuse.runtime.workload import PAGE, Contender, Inputs, Workload

SOFTMAX_SCALE = limits.WIDTH**-0.5
_CONTEXT = 4096  # tokens of each request
_POOLED_PAGE = 256  # tokens, whose pooled rows share a page


class Batch(NamedTuple):
    """One token of each request."""

    query: Tensor
    window: CacheRows
    pooled: CacheRows | None
    sinks: Tensor


def timed(work: Workload) -> list[str]:
    """The methods of Steps that this layer has a use for."""
    return ["window_attention"] if WINDOW_ATTENTION.name in work.planned else []


def batch_of(given: Inputs) -> Batch:
    """The same tensors at every call."""
    if WINDOW_ATTENTION.name not in given.made:
        given.made[WINDOW_ATTENTION.name] = _batch(given.work, given.tokens)
    batch: Batch = given.made[WINDOW_ATTENTION.name]
    return batch


def _batch(work: Workload, tokens: int) -> Batch:
    assert work.layer and work.layer.windowed
    scratch = Scratch(work.device, torch.bfloat16, work.fp8)
    shape, selected = work.layer.windowed.shape, work.layer.windowed.selected

    def cache(rows: int, page_size: int) -> Tensor:
        return random_pages(scratch, pages=tokens * -(-rows // page_size), page_size=page_size)

    size, pooled = shape.sliding_window, None
    window = listed(scratch, cache(size, PAGE), lengths=[size] * tokens, width=size)
    if shape.compress_ratio > 1:
        rows, page_size = _CONTEXT // shape.compress_ratio, _POOLED_PAGE // shape.compress_ratio
        pick, width = (chosen, selected) if selected else (listed, rows)
        pooled = pick(scratch, cache(rows, page_size), lengths=[rows] * tokens, width=width)
    query = scratch.random(tokens, shape.num_heads, shape.head_dim)
    return Batch(query, window, pooled, sinks=scratch.random(shape.num_heads, dtype=torch.float32))


class Steps(Contender):
    """A peer fills in the kernels that it has."""

    def window_attention(self, given: Inputs) -> Tensor:
        """Attention for `batch_of(given)`."""
        raise NotImplementedError


class Ours(Steps):
    """mlafuse."""

    def window_attention(self, given: Inputs) -> Tensor:
        if given.tokens > limits.MAX_TOKENS:
            raise NotImplementedError
        query, window, pooled, sinks = batch_of(given)
        out = torch.empty_like(query)
        op.window_attention(
            query, window, pooled, sinks=sinks, softmax_scale=SOFTMAX_SCALE, out=out
        )
        return out
