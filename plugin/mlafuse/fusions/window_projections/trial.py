"""How `input_projections` and `window_query` are tried, so that every kernel behind them runs."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from mlafuse.formats import Quant, indexer
from mlafuse.formats.cache import V4_ROPE
from mlafuse.formats.projections import BLOCK
from mlafuse.fusions.linear.trial import random_projection
from mlafuse.fusions.window_projections import limits
from mlafuse.fusions.window_projections.op import (
    INPUT_OP,
    OP,
    Projection,
    input_projections,
    window_query,
)
from mlafuse.fusions.window_projections.spec import WINDOW_PROJECTIONS
from mlafuse.hardware import Gpu
from mlafuse.plan import LayerPlan, Plan
from mlafuse.runtime.readback import empty_v4_cache, read_v4_cache
from mlafuse.runtime.scratch import Scratch
from mlafuse.runtime.trial import Trial

_SIDES = ("compressor", "index_compressor", "index_weights_proj")
_POSITIONS = 64


def block_fp8(scratch: Scratch, *, rows: int, columns: int, ue8m0: bool = False) -> Projection:
    """Weights that about keep the size of their input."""
    weight, scales, quant = random_projection(
        scratch, Quant.FP8_GROUP128, rows=rows, columns=columns
    )
    assert scales is not None
    if ue8m0:
        scales = (scales.view(torch.int32) >> 23).to(torch.uint8).view(torch.float8_e8m0fnu)
    return weight, scales, quant


def input_weights(
    scratch: Scratch, *, hidden: int, rows: int, sides: tuple[int, ...], ue8m0: bool = False
) -> dict[str, Any]:
    """The weights of `input_projections`, by name."""
    weights = (scratch.random(width, hidden, spread=hidden**-0.5) for width in sides)
    first = block_fp8(scratch, rows=rows, columns=hidden, ue8m0=ue8m0)
    return {"wqa_wkv": first, **dict(zip(_SIDES, weights, strict=False))}


def query_arguments(
    scratch: Scratch,
    *,
    tokens: int,
    q_latent: int,
    heads: int,
    index_heads: int,
    block_size: int = 2,
    ue8m0: bool = False,
) -> dict[str, Any]:
    """The arguments of `window_query`, with an empty cache."""
    blocks = tokens // block_size + 2
    given = {
        "latents": scratch.random(tokens, q_latent + limits.HEAD_WIDTH, spread=3),
        "q_norm": scratch.random(q_latent),
        "kv_norm": scratch.random(limits.HEAD_WIDTH),
        "eps": 1e-6,
        "wq_b": block_fp8(scratch, rows=heads * limits.HEAD_WIDTH, columns=q_latent, ue8m0=ue8m0),
        "positions": scratch.shuffled(_POSITIONS + tokens)[:tokens],
        "cos_sin": scratch.random(_POSITIONS + tokens, V4_ROPE, dtype=torch.float32),
        "cache": empty_v4_cache(pages=blocks, page_size=block_size, device=scratch.device),
        "slots": scratch.shuffled(blocks * block_size)[:tokens],
    }
    if index_heads:
        rows = index_heads * indexer.WIDTH
        given["index_wq_b"] = block_fp8(scratch, rows=rows, columns=q_latent, ue8m0=ue8m0)
        given["index_weights"] = scratch.random(tokens, index_heads)
    return given


def _batches(scratch: Scratch) -> tuple[tuple[int, bool], ...]:
    """One tile of tokens; then two, and four. Each comes with whether its scales are UE8M0."""
    return ((13, True), (23, False)) if scratch.full else ((5, False),)


def try_input_projections(scratch: Scratch, hidden: int, sides: int) -> list[Tensor]:
    """More rows would only launch more blocks."""
    results = []
    for tokens, ue8m0 in _batches(scratch):
        widths = (64, 32, 32)[:sides]
        weights = input_weights(scratch, hidden=hidden, rows=2 * BLOCK, sides=widths, ue8m0=ue8m0)
        made = input_projections(scratch.random(tokens, hidden), **weights)
        results += [scratch.read(result) for result in made if result is not None]
    return results


def try_window_query(scratch: Scratch, q_latent: int, indexes: bool) -> list[Tensor]:
    """More heads would only launch more clusters."""
    results, shape = [], {"q_latent": q_latent, "heads": 2, "index_heads": 8 if indexes else 0}
    for tokens, ue8m0 in _batches(scratch):
        given = query_arguments(scratch, tokens=tokens, **shape, ue8m0=ue8m0)
        query, index_query, weights = window_query(**given, padded_heads=5)
        results += [scratch.read(query), *read_v4_cache(scratch.read(given["cache"]))]
        if index_query is not None and weights is not None:
            # A head on the edge between two scales may take either, so compare their product.
            results.append(scratch.read(index_query).float() * scratch.read(weights)[..., None])
    return results


def every_kernel(gpu: Gpu) -> Iterator[Trial]:
    """The trials of `mlafuse check`."""
    if gpu.architecture == limits.ARCHITECTURE:
        yield Trial(INPUT_OP, "bfloat16", try_input_projections, (7168, len(_SIDES)))
        for q_latent in limits.Q_LATENTS:
            yield Trial(OP, "bfloat16", try_window_query, (q_latent, True))


def of_layer(plan: Plan, planned: LayerPlan) -> Iterator[tuple[str, Trial]]:
    """The trials that a planned layer needs, each beside a fusion that rests on it."""
    name, layer = WINDOW_PROJECTIONS.name, planned.layer
    if (block := layer.windowed) and planned.has(name):
        inputs = layer.hidden_size, len(block.side_widths)
        yield name, Trial(INPUT_OP, "bfloat16", try_input_projections, inputs)
        query = block.shape.q_lora_rank, block.indexer is not None
        yield name, Trial(OP, "bfloat16", try_window_query, query)
