"""The cases for sparse attention in prefill, whichever the host. The query is made up."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from mlafuse.formats import CacheLayout
from mlafuse.fusions import Fusion
from mlafuse.fusions.attention.call import Context
from mlafuse.fusions.attention.limits import LATENT, ROPE
from mlafuse.fusions.attention.trial import paged
from mlafuse.fusions.prefill.limits import HOOK_TOKENS
from mlafuse.fusions.prefill.trial import selections
from mlafuse.plan import Plan
from mlafuse.prove.agreement import tolerance
from mlafuse.prove.proof import Case, Results
from mlafuse.runtime.scratch import Scratch, random_cache

# A decode, a whole prompt, and a chunk after a prefix. No engine with smaller batches needs them.
_LENGTHS, _TOKENS = (300, 30, 700), (1, 30, HOOK_TOKENS - 31)
_SLOTS, _SELECTED = 2048, 150


class Prompts(NamedTuple):
    """A mixed batch over a scratch cache."""

    query: Tensor
    cache: Tensor
    context: Context  # with a table, starts, owners and a selection of positions

    @property
    def longest(self) -> int:
        """The most tokens that a request has in the batch."""
        return max(_TOKENS)

    def selected(self, width: int) -> Context:
        """The context, with a selection cut or padded to this width."""
        selection = self.context.selection
        assert selection is not None
        return self.context._replace(selection=pad(selection, (0, width - _SELECTED), value=-1))


class Host(Protocol):
    """How one host's layers are run."""

    @property
    def page_size(self) -> int:
        """Of the table that its attention kernel reads."""

    def prefill(self, decoder: Any, prompts: Prompts) -> Tensor:
        """The attended latents."""


def cases(
    host: Host, decoders: Sequence[Any], plan: Plan, *, like: Tensor, most_tokens: int
) -> Iterator[Case]:
    """Each hooked layer, on rows of `like`'s dtype and device."""
    prompts = functools.cache(functools.partial(_prompts, host, like))
    for decoder, planned in zip(decoders, plan.layers, strict=True):
        mla = planned.layer.mla
        if mla and planned.has(Fusion.SPARSE_ATTENTION) and most_tokens >= HOOK_TOKENS:
            given = prompts(mla.shape.num_heads, CacheLayout(mla.cache.layout))
            label = f"the prefill of {'draft ' * planned.layer.draft}layer {planned.layer.index}"
            run = functools.partial(_prefill, host, decoder, given)
            yield Case(label, frozenset({Fusion.SPARSE_ATTENTION}), tolerance([]), run)


def _prompts(host: Host, like: Tensor, heads: int, layout: CacheLayout) -> Prompts:
    scratch, page_size = Scratch(like.device, like.dtype, torch.float8_e4m3fn), host.page_size
    size = {"pages": math.lcm(_SLOTS, page_size) // page_size, "page_size": page_size}
    dense = paged(scratch, lengths=_LENGTHS, tokens=_TOKENS, **size)
    owners = [request for request, count in enumerate(_TOKENS) for _ in range(count)]
    return Prompts(
        query=scratch.random(HOOK_TOKENS, heads, LATENT + ROPE),
        cache=random_cache(scratch, layout, **size),
        context=dense._replace(
            lengths=None,
            selection=selections(_LENGTHS, _TOKENS, width=_SELECTED).to(like.device),
            owners=scratch.tensor(owners).int(),
        ),
    )


def _prefill(host: Host, decoder: Any, prompts: Prompts) -> Results:
    return {"latents": host.prefill(decoder, prompts).reshape(HOOK_TOKENS, -1, LATENT)}
