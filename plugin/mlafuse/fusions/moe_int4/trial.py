"""How `int4_moe_block` is tried."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from mlafuse.formats.int4 import GROUP, TILE_INPUTS
from mlafuse.formats.moe import ARCHITECTURE, Routing
from mlafuse.fusions.moe.call import Mlp
from mlafuse.fusions.moe.trial import overlapping, random_router, tried_batch
from mlafuse.fusions.moe_int4.call import PlainMlp
from mlafuse.fusions.moe_int4.op import OP, int4_moe_block
from mlafuse.fusions.moe_int4.spec import INT4_MOE_BLOCK
from mlafuse.hardware import Gpu
from mlafuse.plan import LayerPlan, Plan
from mlafuse.runtime.scratch import Scratch
from mlafuse.runtime.trial import Trial

_CODE_SPREAD = 4.6  # of nibbles that are all as likely
_DRAWN_BYTES = 65521  # They repeat. As this is prime, no two tiles are alike.


def random_experts(scratch: Scratch, *, hidden: int, width: int, experts: int) -> Mlp:
    """Weights that keep the size of their input. No two experts, and no two groups, are alike."""

    def words(count: int) -> Tensor:
        draws = scratch.shuffled(_DRAWN_BYTES).to(torch.uint8)
        return draws.repeat(4 * count // _DRAWN_BYTES + 1)[: 4 * count].view(torch.int32)

    tensors = list[Tensor]()
    for outputs, inputs in (2 * width, hidden), (hidden, width):
        spread = 1 / (_CODE_SPREAD * inputs**0.5)
        scales = overlapping(scratch.random, experts, inputs // GROUP, outputs, spread=spread)
        tensors += overlapping(words, experts, inputs // TILE_INPUTS, 2 * outputs), scales
    return Mlp(*tensors)


def random_layer(scratch: Scratch, *, hidden: int, width: int, experts: int) -> dict[str, Any]:
    """The weights that `int4_moe_block` takes, by name."""
    return random_router(scratch, hidden=hidden, experts=experts) | {
        "experts": random_experts(scratch, hidden=hidden, width=width, experts=experts),
        "shared": PlainMlp(
            gate_up=scratch.random(2 * width, hidden, spread=hidden**-0.5),
            down=scratch.random(hidden, width, spread=width**-0.5),
        ),
    }


def try_int4_moe_block(
    scratch: Scratch, hidden: int, width: int, experts: int, routing: Routing
) -> list[Tensor]:
    """The batches of `moe_block`'s trial."""
    layer = random_layer(scratch, hidden=hidden, width=width, experts=experts)
    results = int4_moe_block(routing=routing, **tried_batch(scratch, layer))
    return list(map(scratch.read, results))


def _trial(hidden: int, width: int, experts: int, routing: Routing) -> Trial:
    return Trial(OP, "bfloat16", try_int4_moe_block, (hidden, width, experts, routing), heavy=True)


def every_kernel(gpu: Gpu) -> Iterator[Trial]:
    """The trial of `mlafuse check`: a rank of eight of Kimi-K2.5."""
    if gpu.architecture == ARCHITECTURE:
        yield _trial(7168, 256, 384, Routing(8, scale=2.827))


def of_layer(plan: Plan, planned: LayerPlan) -> Iterator[tuple[str, Trial]]:
    """The trials that a planned layer needs, each beside a fusion that rests on it."""
    layer, mlp = planned.layer, planned.layer.mlp
    if mlp and mlp.routing and planned.has(INT4_MOE_BLOCK.name):
        yield INT4_MOE_BLOCK.name, _trial(layer.hidden_size, mlp.width, mlp.experts, mlp.routing)
