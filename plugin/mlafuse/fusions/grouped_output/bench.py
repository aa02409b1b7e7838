"""What `mlafuse bench` times of `grouped_output`."""

from typing import NamedTuple

import torch
from torch import Tensor

from mlafuse.formats import Quant
from mlafuse.fusions.grouped_output import limits, op
from mlafuse.fusions.grouped_output.spec import GROUPED_OUTPUT
from mlafuse.fusions.grouped_output.trial import random_groups
from mlafuse.fusions.linear.op import linear
from mlafuse.fusions.linear.trial import random_projection
from mlafuse.runtime.scratch import Scratch
from mlafuse.runtime.workload import Contender, Inputs, Workload

_POSITIONS = 4096


class Batch(NamedTuple):
    """Attention's output, and all that takes it to the layer's width."""

    x: Tensor
    positions: Tensor
    cos_sin: Tensor
    wo_a: tuple[Tensor, Tensor]
    wo_b: tuple[Tensor, Tensor | None, Quant]


def timed(work: Workload) -> list[str]:
    """The methods of Steps that this layer has a use for."""
    return ["grouped_output"] if GROUPED_OUTPUT.name in work.planned else []


def batch_of(given: Inputs) -> Batch:
    """The same tensors at every call."""
    if GROUPED_OUTPUT.name not in given.made:
        given.made[GROUPED_OUTPUT.name] = _batch(given.work, given.tokens)
    batch: Batch = given.made[GROUPED_OUTPUT.name]
    return batch


def _batch(work: Workload, tokens: int) -> Batch:
    assert work.layer and work.layer.windowed
    scratch = Scratch(work.device, torch.bfloat16, work.fp8)
    shape, quant = work.layer.windowed.shape, work.layer.windowed.wo_b.quant
    groups, rank = shape.o_groups, shape.o_lora_rank
    inputs = shape.num_heads // groups * shape.head_dim
    return Batch(
        x=scratch.random(tokens, shape.num_heads, shape.head_dim),
        positions=scratch.shuffled(_POSITIONS)[:tokens],
        cos_sin=scratch.random(_POSITIONS, shape.qk_rope_head_dim, dtype=torch.float32),
        wo_a=random_groups(scratch, groups=groups, rank=rank, inputs=inputs),
        wo_b=random_projection(scratch, quant, rows=work.layer.hidden_size, columns=groups * rank),
    )


class Steps(Contender):
    """A peer fills in the kernels that it has."""

    def grouped_output(self, given: Inputs) -> Tensor:
        """The inverse RoPE, `wo_a` and `wo_b`, for `batch_of(given)`."""
        raise NotImplementedError


class Ours(Steps):
    """mlafuse."""

    def grouped_output(self, given: Inputs) -> Tensor:
        if given.tokens > limits.MAX_TOKENS:
            raise NotImplementedError
        x, positions, cos_sin, wo_a, wo_b = batch_of(given)
        latent = op.grouped_output(
            x, *wo_a, positions=positions, cos_sin=cos_sin, overlap_next=True
        )
        return linear(latent, wo_b)
