"""The cases for a layer's MLP or MoE block, whichever the host."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from mlafuse.formats.moe import Routing
from mlafuse.fusions import AFTER_ATTENTION, AROUND_EXPERTS
from mlafuse.fusions.moe import reference, spec
from mlafuse.plan import Plan
from mlafuse.prove.agreement import tolerance
from mlafuse.prove.proof import Case, Results, activations, kept
from mlafuse.runtime.reference import rms_norm

# The first layer of a kind also gets a single token, and a batch that stays with the host.
_TOKENS, _LARGE_BATCH = 16, 67
_CANDIDATES = 16  # for each token of a case


class Host(Protocol):
    """How one host's blocks are run."""

    def router(self, block: Any) -> tuple[Tensor, Tensor]:
        """The weight and the bias."""

    def norm(self, norm: Any, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """The post-attention norm's output, and the new residual. It may overwrite its inputs."""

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
        rows = functools.partial(activations, width=layer.hidden_size, like=like, seed=0)
        block = "experts" if mlp.experts else "MLP"
        label = f"the {block} of {'draft ' * layer.draft}layer {layer.index}"
        allowed = tolerance(projection.quant for projection in mlp.projections)
        for tokens in dict.fromkeys(min(size, most_tokens) for size in sizes):
            run = functools.partial(_run, host, decoder.mlp, mlp.routing, rows, tokens)
            yield Case(f"{label} with {tokens} tokens", fusions, allowed, run)
        if mlp.routing and fusions & AROUND_EXPERTS:
            tokens = min(_LARGE_BATCH, most_tokens)
            run = functools.partial(_run_from_the_norm, host, decoder, mlp.routing, rows, tokens)
            yield Case(f"{label} with {tokens} tokens, from the norm", fusions, allowed, run)


def _clearest(host: Host, block: Any, routing: Routing, candidates: Tensor) -> Tensor:
    """Where scores tie within rounding either expert is right, so a case leaves those rows out."""
    router, bias = (tensor.to(candidates.device) for tensor in host.router(block))
    margins = reference.margins(candidates, router, bias, routing)
    return torch.topk(margins, len(candidates) // _CANDIDATES).indices


def _choice(ids: Tensor, routing: Routing) -> Results:
    return {"choice of experts": ids[:, : routing.top_k].long().sort().values}


def _run_from_the_norm(
    host: Host, decoder: Any, routing: Routing, rows: Callable[[int], Tensor], tokens: int
) -> Results:
    norm, (x, residual) = decoder.post_attention_layernorm, rows(2 * _CANDIDATES * tokens).chunk(2)
    candidates = rms_norm(x + residual, norm.weight.to(x.device), norm.variance_epsilon, x.dtype)
    taken = _clearest(host, decoder.mlp, routing, candidates)
    normed, residual = host.norm(norm, x[taken], residual[taken])
    results = kept({"norm": normed, "residual": residual})
    output, ids = host.run(decoder.mlp, normed)
    return {**results, **({} if ids is None else _choice(ids, routing)), "output": output}


def _run(
    host: Host, block: Any, routing: Routing | None, rows: Callable[[int], Tensor], tokens: int
) -> Results:
    if routing is None:
        x = rows(tokens)
    else:
        candidates = rows(_CANDIDATES * tokens)
        x = candidates[_clearest(host, block, routing, candidates)]
    # A gain shows only over many tokens, which may take several fused batches.
    fused = spec.MOE_TOKENS if routing else spec.DENSE_TOKENS
    most = fused if tokens <= _TOKENS else tokens
    outputs, chosen = zip(*(host.run(block, batch) for batch in x.split(most)), strict=True)
    results = {"output": torch.cat(outputs)}
    if routing and chosen[0] is not None:
        results = {**_choice(torch.cat(chosen), routing), **results}
    return results
