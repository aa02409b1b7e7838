"""The cases for a layer's MLP or MoE block, whichever the host."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from mlafuse.formats.moe import Routing, Scoring
from mlafuse.fusions import AFTER_ATTENTION, AROUND_EXPERTS
from mlafuse.fusions.moe import reference, spec
from mlafuse.model.layer import Mlp
from mlafuse.plan import Plan
from mlafuse.prove.agreement import tolerance
from mlafuse.prove.proof import Case, Results, activations, kept
from mlafuse.runtime.reference import rms_norm

# The first layer of a kind also gets a single token, and a batch that stays with the host.
_TOKENS, _LARGE_BATCH = 16, 67
_CANDIDATES = 16  # for each token of a case
_AMPLE_MARGIN = 0.02  # between scores of float32 logits
_LOUDER = 8  # Rows of the usual size hardly ever reach a SwiGLU's limit.


class Host(Protocol):
    """How one host's blocks are run."""

    def block(self, decoder: Any) -> Any:
        """A layer's MLP or MoE block."""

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
        is_first = (mlp, layer.draft) not in kinds
        sizes = (1, _TOKENS, _LARGE_BATCH) if is_first else (_TOKENS,)
        kinds.add((mlp, layer.draft))
        rows = functools.partial(activations, width=layer.hidden_size, like=like, seed=0)
        block, name = host.block(decoder), "experts" if mlp.experts else "MLP"
        label = f"the {name} of {'draft ' * layer.draft}layer {layer.index}"
        # Our kernels round no more than the host, so this goes by its inputs, not by the weights.
        allowed = tolerance(projection.quant for projection in mlp.projections)
        for tokens in dict.fromkeys(min(size, most_tokens) for size in sizes):
            run = functools.partial(_run, host, block, mlp, rows, tokens)
            yield Case(f"{label} with {tokens} tokens", fusions, allowed, run)
        # A table may name only experts whose scores underflow for such rows.
        if is_first and mlp.swiglu_limit and not mlp.by_token_id:
            tokens, loud = min(_TOKENS, most_tokens), functools.partial(_louder, rows)
            run = functools.partial(_run, host, block, mlp, loud, tokens)
            yield Case(f"{label} with {tokens} tokens that reach the limit", fusions, allowed, run)
        if mlp.routing and fusions & AROUND_EXPERTS:
            tokens = min(_LARGE_BATCH, most_tokens)
            run = functools.partial(_run_from_the_norm, host, decoder, mlp.routing, rows, tokens)
            yield Case(f"{label} with {tokens} tokens, from the norm", fusions, allowed, run)


def _louder(rows: Callable[[int], Tensor], tokens: int) -> Tensor:
    return rows(tokens) * _LOUDER


def _clearest(host: Host, block: Any, routing: Routing, candidates: Tensor) -> Tensor:
    """Where scores tie within rounding either expert is right, so a case leaves those rows out."""
    router, bias = (tensor.to(candidates.device) for tensor in host.router(block))
    margins = reference.margins(candidates, router, bias, routing)
    count = len(candidates) // _CANDIDATES
    if routing.scoring == Scoring.SIGMOID:
        return torch.topk(margins, count).indices
    # Other scores are unbounded, so the widest margins would also hide a wrong bias.
    return margins.clamp(max=_AMPLE_MARGIN).argsort(descending=True, stable=True)[:count]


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


def _run(host: Host, block: Any, mlp: Mlp, rows: Callable[[int], Tensor], tokens: int) -> Results:
    routing = mlp.routing
    if routing is None or mlp.by_token_id:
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
