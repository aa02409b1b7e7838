"""The cases for the hooks in decoder layers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from mlafuse.formats import CacheLayout, Quant
from mlafuse.formats.projections import MAX_TOKENS
from mlafuse.fusions import PROLOGUE, Fusion
from mlafuse.hosts.sglang import describe
from mlafuse.hosts.sglang.blocks.linears import describe_projection
from mlafuse.hosts.sglang.cases import attention, indexer, norms
from mlafuse.hosts.sglang.cases.batch import Batch, batches
from mlafuse.hosts.sglang.rules.launch import NORMS
from mlafuse.plan import LayerPlan, Plan
from mlafuse.prove.agreement import tolerance
from mlafuse.prove.proof import Case, Kinds, Results


def cases(runner: Any, decoders: Sequence[Any], plan: Plan) -> Iterator[Case]:
    """For each layer: all of its prologue if that is hooked, or else each hook by itself.

    Without `rope_store`, the host's forward pass may gather keys or write to buffers of its own.
    """
    kinds = Kinds()
    for decoder, planned in zip(decoders, plan.layers, strict=True):
        layer, on = planned.layer, frozenset(filter(planned.has, PROLOGUE))
        if layer.mla:
            kind = layer.inputs, layer.mla, layer.index == 0, on
            yield from _of_layer(decoder, planned, on, batches(kinds, kind, runner))


def _of_layer(
    decoder: Any, plan: LayerPlan, on: frozenset[str], sizes: Sequence[Batch]
) -> Iterator[Case]:
    layer, mla, dtype = decoder.self_attn, plan.layer.mla, sizes[0].runner.model_config.dtype
    assert mla
    name = f"{'draft ' * plan.layer.draft}layer {plan.layer.index}"

    def case(
        fusions: Iterable[str], allowed: float, run: Callable[[Batch], Results], batch: Batch
    ) -> Case:
        return Case(f"{name} with {batch}", frozenset(fusions), allowed, partial(run, batch))

    def quants(*linears: Any) -> list[Quant]:
        return [describe_projection("", linear, dtype).quant for linear in linears]

    readers = {fusion: quants(*describe.readers(layer, fusion).values()) for fusion in NORMS}
    # Decode batches reach every kernel, so the shortest and longest of these do for prompts.
    longer = [batch for batch in sizes if batch.tokens > MAX_TOKENS] or sizes
    prompts = [replace(batch, is_prompt=True) for batch in dict.fromkeys([longer[0], longer[-1]])]
    if Fusion.ROPE_STORE in on:
        narrowed = mla.cache.layout != CacheLayout.PLAIN or layer.w_kc.dtype != dtype
        steps = [quant for group in readers.values() for quant in group]
        # In a later layer of its kind, the prompt stands for the longer batch.
        for batch in (*(sizes if len(sizes) > 2 else sizes[:1]), *prompts):
            indexes = Fusion.INDEX_PROJECTIONS in on and batch.may_be_projected
            inputs = steps + quants(*[layer.kv_b_proj] * batch.is_prompt)
            allowed = tolerance(inputs, fp8_cache=narrowed or indexes)
            run = partial(attention.prologue, decoder, plan)
            yield case(on - {Fusion.INDEXER, Fusion.GATHER_KV}, allowed, run, batch)
    else:
        for fusion in sorted(NORMS & on):
            run = partial(norms.alone, decoder, plan, fusion)
            yield from (case([fusion], tolerance(readers[fusion]), run, batch) for batch in sizes)
        if Fusion.CONCAT_K in on:
            run = partial(attention.joined_keys, layer)
            yield from (case([Fusion.CONCAT_K], 0.0, run, batch) for batch in prompts)
    if Fusion.INDEXER in on:
        run, allowed = partial(indexer.scored, layer), tolerance([], fp8_cache=True)
        yield from (case([Fusion.INDEXER], allowed, run, batch) for batch in sizes)
