"""How `linear` is tried, so that every kernel behind it runs."""

from collections.abc import Iterator

import torch
from torch import Tensor

from mlafuse.formats import Quant
from mlafuse.formats.projections import BLOCK, QUANTS
from mlafuse.fusions.linear.limits import ARCHITECTURE
from mlafuse.fusions.linear.op import OP, linear
from mlafuse.fusions.linear.spec import O_PROJ
from mlafuse.hardware import Gpu
from mlafuse.plan import LayerPlan, Plan
from mlafuse.runtime.scratch import Scratch
from mlafuse.runtime.trial import Trial

_ROWS = 2 * BLOCK  # More rows only launch more blocks.


def random_projection(
    scratch: Scratch, quant: Quant, *, rows: int, columns: int
) -> tuple[Tensor, Tensor | None, Quant]:
    """Weights that keep the size of their input. No two scales are alike."""
    if quant == Quant.NONE:
        return scratch.random(rows, columns, spread=columns**-0.5), None, quant
    size = (-(-rows // BLOCK), columns // BLOCK) if quant == Quant.FP8_GROUP128 else (rows,)
    scales = (0.5 + scratch.random(*size, dtype=torch.float32).abs()) * columns**-0.5
    return scratch.random(rows, columns, dtype=scratch.fp8), scales, quant


def try_linear(scratch: Scratch, columns: int, quant: Quant) -> list[Tensor]:
    """One tile of tokens; then two, and four."""
    projection = random_projection(scratch, quant, rows=_ROWS, columns=columns)
    sizes = (13, 23) if scratch.full else (5,)
    return [scratch.read(linear(scratch.random(size, columns), projection)) for size in sizes]


def every_kernel(gpu: Gpu) -> Iterator[Trial]:
    """The trials of `mlafuse check`."""
    if gpu.architecture == ARCHITECTURE:
        yield from (Trial(OP, "bfloat16", try_linear, (2560, quant)) for quant in QUANTS)


def of_layer(plan: Plan, planned: LayerPlan) -> Iterator[tuple[str, Trial]]:
    """The trials that a planned layer needs, each beside a fusion that rests on it."""
    if (mla := planned.layer.mla) and mla.o_proj and planned.has(O_PROJ.name):
        shapes = mla.shape.num_heads * mla.shape.v_head_dim, mla.o_proj.quant
        yield O_PROJ.name, Trial(OP, "bfloat16", try_linear, shapes)
