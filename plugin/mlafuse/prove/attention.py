"""The cases for attention and for o_proj, whichever the host.

Attention is given a made-up query. A real one would differ between the two sides by the prologue's
rounding, which the softmax then magnifies by as much as the weights happen to allow.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from mlafuse.formats import CacheLayout
from mlafuse.fusions import Fusion
from mlafuse.fusions.attention import limits, trial
from mlafuse.fusions.attention.call import Context
from mlafuse.fusions.attention.limits import LATENT, ROPE
from mlafuse.plan import Plan
from mlafuse.prove.agreement import tolerance
from mlafuse.prove.proof import Case, Results, activations
from mlafuse.runtime.scratch import Scratch, random_cache

_LENGTHS = (65, 300, 4, 63, 64, 130, 200, 31, 97)  # enough requests for a gain to show
_SLOTS = 1024
_SPECULATED = 4  # tokens a request, which the first layer of a kind also gets
_TOKENS, _OTHER_BATCHES = 13, (1, 23, 67)  # for o_proj. The last stays with the host.


class Requests(NamedTuple):
    """A decode batch over a scratch cache. FP8 holds the query exactly."""

    query: Tensor
    cache: Tensor
    context: Context
    tokens_each: int
    longest: int

    def selected(self, width: int) -> Context:
        """The same as a selection of positions."""
        scratch = Scratch(self.query.device, self.query.dtype, torch.float8_e4m3fn)
        return trial.selected(scratch, self.context, width=width)


class Host(Protocol):
    """How one host's layers are run."""

    @property
    def page_size(self) -> int:
        """Of the table that its attention kernel reads."""

    def speculates(self, decoder: Any) -> bool:
        """Whether `attend` takes several tokens a request."""

    def attend(self, decoder: Any, requests: Requests) -> Tensor:
        """The input of o_proj."""

    def project(self, decoder: Any, x: Tensor) -> Tensor:
        """The unreduced output of o_proj."""


def cases(host: Host, decoders: Sequence[Any], plan: Plan, *, like: Tensor) -> Iterator[Case]:
    """Each hooked layer, on rows of `like`'s dtype and device."""
    kinds, requests = set(), functools.cache(functools.partial(_requests, host, like))
    for decoder, planned in zip(decoders, plan.layers, strict=True):
        if not (mla := planned.layer.mla):
            continue
        name = f"{'draft ' * planned.layer.draft}layer {planned.layer.index}"
        is_first, heads = mla not in kinds, mla.shape.num_heads
        kinds.add(mla)
        if planned.has(Fusion.DECODE_ATTENTION):
            layout = CacheLayout(mla.cache.layout)
            allowed = tolerance([], fp8_cache=layout == CacheLayout.FP8)  # A host may use FP8 MMAs.
            for each in (1, _SPECULATED) if is_first and host.speculates(decoder) else (1,):
                count = _most_requests(heads, each)
                run = functools.partial(
                    _attend, host, decoder, requests(heads, layout, each, count)
                )
                label = f"the attention of {name} with {each} tokens a request"
                yield Case(label, frozenset({Fusion.DECODE_ATTENTION}), allowed, run)
        if mla.o_proj and planned.has(Fusion.O_PROJ):
            allowed, width = tolerance([mla.o_proj.quant]), heads * mla.shape.v_head_dim
            for tokens in (_TOKENS, *_OTHER_BATCHES) if is_first else (_TOKENS,):
                run = functools.partial(_project, host, decoder, tokens, width, like)
                label = f"the o_proj of {name} with {tokens} tokens"
                yield Case(label, frozenset({Fusion.O_PROJ}), allowed, run)


def _most_requests(heads: int, each: int) -> int:
    """Of `_LENGTHS`, in a batch that the hooks take. The rule for dense attention is stricter."""
    return max(
        count
        for count in range(1, len(_LENGTHS) + 1)
        if limits.takes(tokens=count * each, requests=count, heads=heads, sparse=False)
    )


def _requests(
    host: Host, like: Tensor, heads: int, layout: CacheLayout, each: int, count: int
) -> Requests:
    scratch, page_size = Scratch(like.device, like.dtype, torch.float8_e4m3fn), host.page_size
    size = {"pages": math.lcm(_SLOTS, page_size) // page_size, "page_size": page_size}
    query = scratch.random(each * count, heads, LATENT + ROPE, dtype=scratch.fp8)
    return Requests(
        query=query.to(like.dtype),
        cache=random_cache(scratch, layout, **size),
        context=trial.paged(scratch, lengths=_LENGTHS[:count], tokens=[each] * count, **size),
        tokens_each=each,
        longest=max(_LENGTHS[:count]),
    )


def _attend(host: Host, decoder: Any, requests: Requests) -> Results:
    return {"values": host.attend(decoder, requests).view(*requests.query.shape[:2], -1)}


def _project(host: Host, decoder: Any, tokens: int, width: int, like: Tensor) -> Results:
    return {"output": host.project(decoder, activations(tokens, width, like, seed=0))}
