"""How `int4_moe_block` and `mxfp4_moe_block` are tried."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from mlafuse.formats import int4, mxfp4
from mlafuse.formats.moe import ARCHITECTURE, Routing, Scoring
from mlafuse.fusions.moe.call import Mlp
from mlafuse.fusions.moe.trial import overlapping, random_mlp, random_router, tried_batch
from mlafuse.fusions.moe_4bit import op
from mlafuse.fusions.moe_4bit.call import (
    AnyMxfp4Experts,
    InterleavedMxfp4Experts,
    Mxfp4Experts,
    PlainMlp,
    TiledMxfp4Experts,
    stored_as,
)
from mlafuse.fusions.moe_4bit.spec import INT4_MOE_BLOCK, MXFP4_MOE_BLOCK
from mlafuse.hardware import Gpu
from mlafuse.model import layer as layers
from mlafuse.plan import LayerPlan, Plan
from mlafuse.runtime.scratch import Scratch
from mlafuse.runtime.trial import Trial

# The spreads of codes, and of MXFP4's scales, that are all as likely.
_INT4_SPREAD, _MXFP4_SPREAD, _SCALE_SPREAD = 4.6, 2.9, 1365.0
_DRAWN_BYTES = 65521  # They repeat. As this is prime, no two tiles are alike.
_VOCABULARY = 23
_LIMIT = 1.5  # Random activations often pass this, and never the models' 10.
_KIMI = Routing(8, scale=2.827)
_V4 = Routing(6, scale=1.5, scoring=Scoring.SQRT_SOFTPLUS)


def _bytes(scratch: Scratch, count: int, *, below: int = 256) -> Tensor:
    draws = (scratch.shuffled(_DRAWN_BYTES) % below).to(torch.uint8)
    return draws.repeat(count // _DRAWN_BYTES + 1)[:count]


def _words(scratch: Scratch, experts: int, rows: int, columns: int) -> Tensor:
    def draw(count: int) -> Tensor:
        return _bytes(scratch, 4 * count).view(torch.int32)

    return overlapping(draw, experts, rows, columns)


def _exponents(scratch: Scratch, experts: int, rows: int, columns: int, *, least: int) -> Tensor:
    def draw(count: int) -> Tensor:
        return _bytes(scratch, count, below=mxfp4.MAX_EXPONENT) + least

    return overlapping(draw, experts, rows, columns)


def int4_layer(scratch: Scratch, *, hidden: int, width: int, experts: int) -> dict[str, Any]:
    """The weights that `int4_moe_block` takes, by name. They keep the size of their input."""
    tensors = list[Tensor]()
    for outputs, inputs in (2 * width, hidden), (hidden, width):
        spread = 1 / (_INT4_SPREAD * inputs**0.5)
        tensors += (
            _words(scratch, experts, inputs // int4.TILE_INPUTS, 2 * outputs),
            overlapping(scratch.random, experts, inputs // int4.GROUP, outputs, spread=spread),
        )
    return random_router(scratch, hidden=hidden, experts=experts) | {
        "experts": Mlp(*tensors),
        "shared": PlainMlp(
            gate_up=scratch.random(2 * width, hidden, spread=hidden**-0.5),
            down=scratch.random(hidden, width, spread=width**-0.5),
        ),
    }


def mxfp4_layer(
    scratch: Scratch,
    *,
    hidden: int,
    width: int,
    experts: int,
    kind: type[AnyMxfp4Experts] = Mxfp4Experts,
    by_output: bool = False,
) -> dict[str, Any]:
    """The same for `mxfp4_moe_block`. Humming's factors are by expert, or else `by_output`."""
    tensors = list[Tensor]()
    for outputs, inputs in (2 * width, hidden), (hidden, width):
        # Unscaled, a product's spread is this. Humming's factor undoes it, and others' scales do.
        spread = _MXFP4_SPREAD * _SCALE_SPREAD * inputs**0.5
        least, factors = 128 - round(math.log2(spread)), []
        if kind is Mxfp4Experts:
            draws = scratch.random(experts, *[outputs] * by_output, dtype=torch.float32)
            factor = (0.5 + draws.abs() / 2) / spread
            least, factors = 1, [factor.bfloat16() if by_output else factor]
        dtype, (rows, columns), of_scales = stored_as(kind, outputs=outputs, inputs=inputs)
        codes = _words(scratch, experts, rows, columns * dtype.itemsize // 4).view(dtype)
        tensors += codes, _exponents(scratch, experts, *of_scales, least=least), *factors
    return random_router(scratch, hidden=hidden, experts=experts) | {
        "experts": kind(*tensors),
        "shared": random_mlp(scratch, hidden=hidden, width=width),
    }


MXFP4_KINDS: dict[str, type[AnyMxfp4Experts]] = {
    mxfp4.PACKED_EXPERTS: Mxfp4Experts,
    mxfp4.TILED_EXPERTS: TiledMxfp4Experts,
    mxfp4.INTERLEAVED_EXPERTS: InterleavedMxfp4Experts,
}


def random_table(scratch: Scratch, *, tokens: int, experts: int, top_k: int) -> dict[str, Any]:
    """`tid2eid` and `input_ids`, by name. A row may name an expert twice."""
    table = scratch.shuffled(_DRAWN_BYTES)[: _VOCABULARY * top_k] % experts
    return {
        "tid2eid": table.int().view(_VOCABULARY, top_k),
        "input_ids": scratch.shuffled(_DRAWN_BYTES)[:tokens].int() % _VOCABULARY,
    }


def try_int4_moe_block(
    scratch: Scratch, hidden: int, width: int, experts: int, routing: Routing
) -> list[Tensor]:
    """The batches of `moe_block`'s trial."""
    layer = int4_layer(scratch, hidden=hidden, width=width, experts=experts)
    results = op.int4_moe_block(routing=routing, **tried_batch(scratch, layer))
    return list(map(scratch.read, results))


def try_mxfp4_moe_block(
    scratch: Scratch,
    hidden: int,
    width: int,
    experts: int,
    routing: Routing,
    by_token_id: bool,
    layout: str,
) -> list[Tensor]:
    """The same batches."""
    results, kind = list[Tensor](), MXFP4_KINDS[layout]
    # Humming's layers get both kinds of factors, as only a checkpoint settles which.
    for by_output in (False, True) if kind is Mxfp4Experts else (False,):
        layer = mxfp4_layer(
            scratch, hidden=hidden, width=width, experts=experts, kind=kind, by_output=by_output
        )
        given = tried_batch(scratch, layer)
        if by_token_id:
            tokens = len(given["x"])
            given |= random_table(scratch, tokens=tokens, experts=experts, top_k=routing.top_k)
        results += op.mxfp4_moe_block(routing=routing, swiglu_limit=_LIMIT, **given)
    return list(map(scratch.read, results))


def _int4_trial(hidden: int, block: layers.Mlp) -> Trial:
    shapes = hidden, block.width, block.experts, block.routing
    return Trial(op.INT4_OP, "bfloat16", try_int4_moe_block, shapes, heavy=True)


def _mxfp4_trial(hidden: int, block: layers.Mlp) -> Trial:
    layout = block.projections[0].gemm
    shapes = hidden, block.width, block.experts, block.routing, block.by_token_id, layout
    return Trial(op.MXFP4_OP, "bfloat16", try_mxfp4_moe_block, shapes, heavy=True)


def every_kernel(gpu: Gpu) -> Iterator[Trial]:
    """The trials of `mlafuse check`: Kimi-K2.5, V4-Flash and V4-Pro, at their hidden sizes."""
    if gpu.architecture == ARCHITECTURE:
        yield _int4_trial(7168, layers.Mlp(256, (), experts=384, routing=_KIMI))
        for layout, hidden, width, experts, by_token_id in (
            (mxfp4.PACKED_EXPERTS, 4096, 256, 256, True),
            (mxfp4.PACKED_EXPERTS, 7168, 128, 384, False),
            (mxfp4.TILED_EXPERTS, 4096, 128, 256, False),
            (mxfp4.INTERLEAVED_EXPERTS, 4096, 128, 256, False),
        ):
            routed = (layers.Projection("experts", gemm=layout),)
            block = layers.Mlp(width, routed, experts=experts, routing=_V4, by_token_id=by_token_id)
            yield _mxfp4_trial(hidden, block)


def of_layer(plan: Plan, planned: LayerPlan) -> Iterator[tuple[str, Trial]]:
    """The trials that a planned layer needs, each beside a fusion that rests on it."""
    layer = planned.layer
    for fusion, trial in (INT4_MOE_BLOCK, _int4_trial), (MXFP4_MOE_BLOCK, _mxfp4_trial):
        if layer.mlp and planned.has(fusion.name):
            yield fusion.name, trial(layer.hidden_size, layer.mlp)
