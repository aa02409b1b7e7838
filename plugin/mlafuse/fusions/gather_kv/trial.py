"""How `gather_kv` is tried, so that every kernel behind it runs."""

from collections.abc import Iterator

import torch
from torch import Tensor

from mlafuse.formats import MlaShape
from mlafuse.fusions.gather_kv import spec
from mlafuse.fusions.gather_kv.op import OP, gather_kv
from mlafuse.hardware import Gpu
from mlafuse.plan import LayerPlan, Plan
from mlafuse.plan.guards import DTYPES
from mlafuse.runtime.scratch import Scratch
from mlafuse.runtime.trial import DEEPSEEK, Trial


def try_gather_kv(scratch: Scratch, shape: MlaShape) -> list[Tensor]:
    """Two requests whose pages alternate."""
    # Beyond 4,224 rows, fewer lanes share each.
    pages, page_size = (80, 64) if scratch.full else (6, 2)
    size = pages, page_size, shape.kv_lora_rank + shape.qk_rope_head_dim
    cache, half = scratch.random(*size, dtype=scratch.fp8), pages // 2 * page_size
    listed = [list(range(first, pages, 2)) for first in (1, 0)]
    table, results = torch.tensor(listed, dtype=torch.int32, device=scratch.device), []
    # With as many live tokens as slots, the table is not read.
    for starts in [0, half - 1, 2 * half - page_size - 2], [0, half, 2 * half]:
        out = scratch.random(*size)
        gather_kv(cache, table, scratch.tensor(starts), out)
        results.append(scratch.read(out))
    return results


def _trial(dtype: str, *shapes: object) -> Trial:
    return Trial(OP, dtype, try_gather_kv, shapes, tolerance=0)


def every_kernel(gpu: Gpu) -> Iterator[Trial]:
    """The trials of `mlafuse check`."""
    return (_trial(dtype, DEEPSEEK) for dtype in DTYPES)


def of_layer(plan: Plan, planned: LayerPlan) -> Iterator[tuple[str, Trial]]:
    """The trials that a planned layer needs, each beside a fusion that rests on it."""
    mla = planned.layer.mla
    if mla and planned.has(spec.GATHER_KV.name):
        yield spec.GATHER_KV.name, _trial(planned.layer.dtype, mla.shape)
