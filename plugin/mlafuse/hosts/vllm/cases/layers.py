"""The cases for the hooks in decoder layers."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mlafuse.formats import CacheLayout
from mlafuse.formats.batches import SMALL_MIXED_BATCH
from mlafuse.fusions import PROLOGUE, Fusion
from mlafuse.hosts.vllm import describe
from mlafuse.hosts.vllm.blocks import describe_sparse
from mlafuse.hosts.vllm.cases import attention
from mlafuse.hosts.vllm.cases.batch import Batch, batches
from mlafuse.model.layer import Projection
from mlafuse.plan import LayerPlan, Plan
from mlafuse.plan.patterns import needs_hook
from mlafuse.prove.agreement import tolerance
from mlafuse.prove.proof import Case, Kinds, Results, activations, kept

_NORMS = (Fusion.INPUT_NORM_QUANT, Fusion.Q_NORM_QUANT)


def cases(decoders: Sequence[Any], plan: Plan, config: Any, device: torch.device) -> Iterator[Case]:
    """For each layer: all of its prologue if that is hooked, or else each hooked norm by itself.

    Without `rope_store`, the host's forward pass may gather keys or write to buffers of its own.
    """
    kinds, joiners = Kinds(), set()
    for decoder, planned in zip(decoders, plan.layers, strict=True):
        layer, on = planned.layer, frozenset(filter(planned.has, PROLOGUE))
        if not layer.mla:
            continue
        name = f"{'draft ' * layer.draft}layer {layer.index}"
        kind = layer.inputs, layer.mla, layer.draft, on
        sizes = batches(kinds, kind, config, device)
        if Fusion.ROPE_STORE in on:
            yield from _prologue(name, decoder, planned, on - {Fusion.CONCAT_K}, sizes)
        else:
            for fusion in _NORMS:
                if (form := planned.fusions[fusion].emits) and needs_hook(form, plan.launch):
                    yield from _norm(name, decoder, planned, fusion, sizes)
        if Fusion.CONCAT_K in on:
            # Joining keys reads no weights, so one batch does for a kind's later layers.
            for batch in sizes[-1:] if kind in joiners else sizes:
                run = partial(_join_keys, decoder, batch)
                yield Case(_label(name, batch), frozenset({Fusion.CONCAT_K}), 0.0, run)
            joiners.add(kind)


def _label(name: str, batch: Batch, step: str = "") -> str:
    return f"{name} with {batch.tokens} tokens{step and f' ({step})'}"


def _readers(plan: LayerPlan, fusion: Fusion) -> list[Projection]:
    layer = plan.layer
    return list(layer.inputs if fusion == Fusion.INPUT_NORM_QUANT else layer.query_readers)


def _prologue(
    name: str, decoder: Any, plan: LayerPlan, fusions: frozenset[str], sizes: Sequence[Batch]
) -> Iterator[Case]:
    mla = plan.layer.mla
    assert mla
    quants = [reader.quant for fusion in _NORMS for reader in _readers(plan, fusion)]
    allowed = tolerance(quants, mla.cache.layout != CacheLayout.PLAIN or mla.indexer is not None)
    is_first = len(sizes) > 2  # of its kind
    mixed = sizes[-1].cut(SMALL_MIXED_BATCH)
    if is_first and mixed not in sizes:
        sizes = [*sizes, mixed]
    if not describe_sparse.attention_of(decoder):
        for batch in sizes:
            run = partial(attention.dense, decoder, plan, batch)
            yield Case(_label(name, batch), fusions, allowed, run)
        return
    steps = [(batch, attention.Step.SELECTED) for batch in sizes]
    if is_first:
        steps += [(mixed, step) for step in attention.Step if step != attention.Step.SELECTED]
    for batch, step in steps:
        run = partial(attention.sparse, decoder, plan, batch, step)
        yield Case(_label(name, batch, step), fusions, allowed, run)


def _norm(
    name: str, decoder: Any, plan: LayerPlan, fusion: Fusion, sizes: Sequence[Batch]
) -> Iterator[Case]:
    readers, is_input = _readers(plan, fusion), fusion == Fusion.INPUT_NORM_QUANT
    norm = decoder.input_layernorm if is_input else describe.owner_of(decoder).q_a_layernorm
    linears = {reader.name: describe.norm_readers(decoder)[reader.name] for reader in readers}

    def run(batch: Batch) -> Results:
        width, results = len(norm.weight), {}
        x = activations(batch.tokens, width, batch.like(), seed=0)
        with batch.running([norm, *linears.values()]):
            if is_input:
                x, results["residual"] = norm(x, activations(batch.tokens, width, x, seed=1))
            else:
                x = norm(x)
            return kept(
                results | {f"{linear}'s output": linears[linear](x)[0] for linear in linears}
            )

    allowed = tolerance(reader.quant for reader in readers)
    for batch in sizes:
        yield Case(_label(name, batch), frozenset({fusion}), allowed, partial(run, batch))


def _join_keys(decoder: Any, batch: Batch) -> Results:
    layer = describe.attention_of(decoder)
    nope, heads = layer.qk_nope_head_dim, layer.num_heads
    expanded = activations(batch.tokens, heads * (nope + layer.v_head_dim), batch.like(), seed=0)
    rope: Tensor = activations(batch.tokens, layer.qk_rope_head_dim, expanded, seed=1)
    keys = layer.impl._concat_k_nope_k_pe(
        expanded.unflatten(1, (heads, -1))[..., :nope], rope[:, None]
    )
    return kept({"prefill key": keys})
