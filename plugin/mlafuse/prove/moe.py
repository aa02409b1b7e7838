"""The cases for a layer's MLP or MoE block, whichever the host."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from mlafuse.formats.moe import Routing
from mlafuse.fusions import AFTER_ATTENTION
from mlafuse.fusions.moe import reference, spec
from mlafuse.plan import Plan
from mlafuse.prove.agreement import tolerance
from mlafuse.prove.proof import Case, Results, activations

# The first layer of a kind also gets a single token, and a batch that stays with the host.
_TOKENS, _LARGE_BATCH = 16, 67
_CANDIDATES = 16  # for each token of a case


class Host(Protocol):
    """How one host's blocks are run."""

    def router(self, block: Any) -> tuple[Tensor, Tensor]:
        """The weight and the bias."""

    def run(self, block: Any, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """The unreduced output, and the experts that a capture is given. It may overwrite `x`."""


def cases(
    host: Host, decoders: Sequence[Any], plan: Plan, *, like: Tensor, most_tokens: int
) -> Iterator[Case]:
    """Each hooked block, on rows of `like`'s dtype and device."""
    kinds = set()
    for decoder, planned in zip(decoders, plan.layers, strict=True):
        layer, mlp = planned.layer, planned.layer.mlp
        fusions = frozenset(filter(planned.has, AFTER_ATTENTION))
        if not (mlp and fusions):
            continue
        sizes = (_TOKENS,) if (mlp, layer.draft) in kinds else (1, _TOKENS, _LARGE_BATCH)
        kinds.add((mlp, layer.draft))
        for tokens in dict.fromkeys(min(size, most_tokens) for size in sizes):
            rows = functools.partial(activations, width=layer.hidden_size, like=like, seed=0)
            run = functools.partial(_run, host, decoder.mlp, mlp.routing, rows, tokens)
            block = "experts" if mlp.experts else "MLP"
            label = f"the {block} of {'draft ' * layer.draft}layer {layer.index}"
            allowed = tolerance(projection.quant for projection in mlp.projections)
            yield Case(f"{label} with {tokens} tokens", fusions, allowed, run)


def _run(
    host: Host, block: Any, routing: Routing | None, rows: Callable[[int], Tensor], tokens: int
) -> Results:
    if routing is None:
        x = rows(tokens)
    else:
        # Where scores tie within rounding either expert is right, so the clearest are taken.
        candidates = rows(_CANDIDATES * tokens)
        margins = reference.margins(candidates, *host.router(block), routing)
        x = candidates[torch.topk(margins, tokens).indices]
    # A gain shows only over many tokens, which may take several fused batches.
    fused = spec.MOE_TOKENS if routing else spec.DENSE_TOKENS
    most = fused if tokens <= _TOKENS else tokens
    outputs, chosen = zip(*(host.run(block, batch) for batch in x.split(most)), strict=True)
    results = {"output": torch.cat(outputs)}
    if routing and chosen[0] is not None:
        ids = torch.cat(chosen)[:, : routing.top_k]
        results = {"choice of experts": ids.long().sort().values} | results
    return results
