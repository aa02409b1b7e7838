"""How `moe_block` and `mlp` are tried, so that every kernel behind them runs."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from mlafuse.formats.moe import ARCHITECTURE, BLOCK, Routing
from mlafuse.fusions.moe import spec
from mlafuse.fusions.moe.call import Mlp
from mlafuse.fusions.moe.op import OP, mlp, moe_block
from mlafuse.hardware import Gpu
from mlafuse.model import layer as layers
from mlafuse.plan import LayerPlan, Plan
from mlafuse.runtime.scratch import Scratch
from mlafuse.runtime.trial import Trial

_SHIFT = 48  # values between two experts, which overlap so that hundreds take little memory
_FP8_SPREAD = 64.0
_CROWD, _FAVOURITES = 27, 2  # so many tokens, which all choose so many experts
_DENSE_BATCH = 13
# Every hidden size, every width of the down kernel's steps, and both sizes of top-k.
_MODELS = (
    (7168, layers.Mlp(256, (), experts=256, routing=Routing(8, groups=8, top_groups=4, scale=2.5))),
    (7168, layers.Mlp(128, (), experts=384, routing=Routing(8, round_logits=True))),
    (6144, layers.Mlp(512, (), experts=256, routing=Routing(8, scale=2.5))),
    (2048, layers.Mlp(1152, ())),
)


def overlapping(
    draw: Callable[..., Tensor], experts: int | None, rows: int, columns: int, **options: Any
) -> Tensor:
    """A matrix for each expert, or without experts just one, from `draw(count, **options)`."""
    values = draw(rows * columns + _SHIFT * (experts or 0), **options)
    matrices = values.as_strided((experts or 1, rows, columns), (_SHIFT, columns, 1))
    return matrices if experts else matrices[0]


def random_mlp(scratch: Scratch, *, hidden: int, width: int, experts: int | None = None) -> Mlp:
    """Weights that keep the size of their input. No two experts, and no two blocks, are alike."""

    def scales(count: int, inputs: int) -> Tensor:
        draws = scratch.random(count, dtype=torch.float32)
        return (0.5 + draws.abs() / 2) / (_FP8_SPREAD * inputs**0.5)

    tensors, fp8 = list[Tensor](), {"dtype": scratch.fp8, "spread": _FP8_SPREAD}
    for rows, columns in (2 * width, hidden), (hidden, width):
        tensors += (
            overlapping(scratch.random, experts, rows, columns, **fp8),
            overlapping(scales, experts, rows // BLOCK, columns // BLOCK, inputs=columns),
        )
    return Mlp(*tensors)


def random_tokens(scratch: Scratch, tokens: int, hidden: int) -> Tensor:
    """Multiples of 1/16. The logits are then exact in any order, so no rounding moves a choice."""
    return (scratch.random(tokens, hidden) * 16).round() / 16


def random_router(scratch: Scratch, *, hidden: int, experts: int) -> dict[str, Any]:
    """Its weight and its bias, by name."""
    return {
        "router": random_tokens(scratch, experts, hidden) / 64,
        "bias": scratch.random(experts, dtype=torch.float32) / 16,
    }


def tried_batch(scratch: Scratch, layer: dict[str, Any]) -> dict[str, Any]:
    """`layer` with one token; then with enough for rounds of top-k, and experts visited twice."""
    tokens = _CROWD if scratch.full else 1
    if scratch.full:
        layer["bias"][:_FAVOURITES] += 1
    return layer | {
        "is_padding": scratch.tensor(range(tokens)) % 7 == 3,
        "x": random_tokens(scratch, tokens, layer["router"].shape[1]),
    }


def random_layer(scratch: Scratch, *, hidden: int, width: int, experts: int) -> dict[str, Any]:
    """The weights that `moe_block` takes, by name."""
    return random_router(scratch, hidden=hidden, experts=experts) | {
        "experts": random_mlp(scratch, hidden=hidden, width=width, experts=experts),
        "shared": random_mlp(scratch, hidden=hidden, width=width),
    }


def try_moe_block(
    scratch: Scratch, hidden: int, width: int, experts: int, routing: Routing
) -> list[Tensor]:
    """The output and the chosen experts."""
    layer = random_layer(scratch, hidden=hidden, width=width, experts=experts)
    return list(map(scratch.read, moe_block(routing=routing, **tried_batch(scratch, layer))))


def try_mlp(scratch: Scratch, hidden: int, width: int) -> list[Tensor]:
    """One visit, and then two."""
    x = random_tokens(scratch, _DENSE_BATCH if scratch.full else 1, hidden)
    return [scratch.read(mlp(x, random_mlp(scratch, hidden=hidden, width=width)))]


def _trial(hidden: int, block: layers.Mlp) -> Trial:
    if block.experts:
        shapes = hidden, block.width, block.experts, block.routing
        return Trial(OP, "bfloat16", try_moe_block, shapes, heavy=True)
    return Trial(OP, "bfloat16", try_mlp, (hidden, block.width), heavy=True)


def every_kernel(gpu: Gpu) -> Iterator[Trial]:
    """The trials of `mlafuse check`."""
    if gpu.architecture == ARCHITECTURE:
        yield from (_trial(hidden, block) for hidden, block in _MODELS)


def of_layer(plan: Plan, planned: LayerPlan) -> Iterator[tuple[str, Trial]]:
    """The trials that a planned layer needs, each beside a fusion that rests on it."""
    layer = planned.layer
    for fusion in spec.MOE_BLOCK, spec.DENSE_MLP:
        if layer.mlp and planned.has(fusion.name):
            yield fusion.name, _trial(layer.hidden_size, layer.mlp)
