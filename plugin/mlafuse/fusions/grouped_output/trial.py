"""How `grouped_output` is tried, so that every kernel behind it runs."""

from collections.abc import Iterator

import torch
from torch import Tensor

from mlafuse.formats.cache import V4_LATENT, V4_ROPE
from mlafuse.formats.projections import BLOCK
from mlafuse.fusions.grouped_output.limits import ARCHITECTURE, QUANT
from mlafuse.fusions.grouped_output.op import OP, grouped_output
from mlafuse.fusions.grouped_output.spec import GROUPED_OUTPUT
from mlafuse.fusions.linear import op as linear_op
from mlafuse.fusions.linear.trial import random_projection, try_linear
from mlafuse.hardware import Gpu
from mlafuse.plan import LayerPlan, Plan
from mlafuse.runtime.scratch import Scratch
from mlafuse.runtime.trial import Trial

_WIDTH, _POSITIONS = V4_LATENT + V4_ROPE, 64
_GROUPS = 2  # More groups, or more outputs a group, only launch more blocks.


def random_groups(
    scratch: Scratch, *, groups: int, rank: int, inputs: int
) -> tuple[Tensor, Tensor]:
    """Weights that keep the size of their input, and their scales."""
    weight, scale, _ = random_projection(scratch, QUANT, rows=groups * rank, columns=inputs)
    assert scale is not None
    return weight.view(groups, rank, inputs), scale.view(groups, -1, inputs // BLOCK)


def try_grouped_output(scratch: Scratch, group_heads: int) -> list[Tensor]:
    """One tile of tokens; then two, and four."""
    rank, results = 2 * BLOCK if scratch.full else BLOCK, []
    weights = random_groups(scratch, groups=_GROUPS, rank=rank, inputs=group_heads * _WIDTH)
    cos_sin = scratch.random(_POSITIONS, V4_ROPE, dtype=torch.float32)
    for tokens in (13, 23) if scratch.full else (5,):
        x = scratch.random(tokens, _GROUPS * group_heads, _WIDTH)
        positions = scratch.shuffled(_POSITIONS)[:tokens]
        out = grouped_output(x, *weights, positions=positions, cos_sin=cos_sin)
        results.append(scratch.read(out))
    return results


def every_kernel(gpu: Gpu) -> Iterator[Trial]:
    """The trials of `mlafuse check`."""
    if gpu.architecture == ARCHITECTURE:
        yield Trial(OP, "bfloat16", try_grouped_output, (8,))


def of_layer(plan: Plan, planned: LayerPlan) -> Iterator[tuple[str, Trial]]:
    """The trials that a planned layer needs, each beside a fusion that rests on it."""
    if (windowed := planned.layer.windowed) and planned.has(GROUPED_OUTPUT.name):
        shape = windowed.shape
        wo_a = (shape.num_heads // shape.o_groups,)
        wo_b = shape.o_groups * shape.o_lora_rank, windowed.wo_b.quant
        yield GROUPED_OUTPUT.name, Trial(OP, "bfloat16", try_grouped_output, wo_a)
        yield GROUPED_OUTPUT.name, Trial(linear_op.OP, "bfloat16", try_linear, wo_b)
