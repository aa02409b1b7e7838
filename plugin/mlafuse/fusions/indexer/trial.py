"""How `indexer` is tried, so that every kernel behind it runs."""

from collections.abc import Iterator

import torch
from torch import Tensor

from mlafuse.formats.indexer import ROPE_WIDTH, TOKEN_BYTES, WIDTH
from mlafuse.fusions.indexer import spec
from mlafuse.fusions.indexer.op import OP, indexer
from mlafuse.hardware import Gpu
from mlafuse.plan import LayerPlan, Plan
from mlafuse.plan.guards import DTYPES
from mlafuse.runtime.readback import index_keys
from mlafuse.runtime.scratch import Scratch
from mlafuse.runtime.trial import Trial


def try_indexer(scratch: Scratch, heads: int) -> list[Tensor]:
    """The indexer, in each host's variant."""
    results: list[Tensor] = []
    tokens, floats = 4, torch.float32
    # The RoPE style, the transform, and the dtype of the table and of the heads' weights.
    for neox, hadamard, dtype in (False, False, None), (True, True, None), (True, False, floats):
        cache = torch.zeros(2, 4, TOKEN_BYTES, dtype=torch.uint8, device="cpu").to(scratch.device)
        selection = torch.zeros(tokens, 8, dtype=torch.int32, device="cpu").to(scratch.device)
        outputs = indexer(
            scratch.random(tokens, heads, WIDTH),
            scratch.random(tokens, WIDTH),
            scratch.random(tokens, heads, dtype=dtype),
            scratch.tensor([1 + i % 5 / 8 for i in range(WIDTH)]),
            scratch.tensor([i % 7 / 8 for i in range(WIDTH)]),
            1e-6,
            softmax_scale=WIDTH**-0.5,
            positions=scratch.tensor([5, 0, 1, 7]),
            cos_sin=scratch.random(8, ROPE_WIDTH, dtype=dtype),
            neox=neox,
            hadamard=hadamard,
            ue8m0=dtype is None,
            cache=cache,
            slots=scratch.tensor([6, -1, 0]),
            selection=selection,
            fp8_dtype=scratch.fp8,
        )
        keys, scales = index_keys(cache.cpu())
        results += [keys.view(scratch.fp8).float() * scales[:, None]]
        results += [output.cpu() for output in (*outputs, selection)]
    return results


def _trial(dtype: str, *shapes: object) -> Trial:
    return Trial(OP, dtype, try_indexer, shapes, one_pass=True)


def every_kernel(gpu: Gpu) -> Iterator[Trial]:
    """The trials of `mlafuse check`."""
    return (_trial(dtype, 64) for dtype in DTYPES)


def of_layer(plan: Plan, planned: LayerPlan) -> Iterator[tuple[str, Trial]]:
    """The trials that a planned layer needs, each beside a fusion that rests on it."""
    mla = planned.layer.mla
    if mla and mla.indexer and planned.has(spec.INDEXER.name):
        yield spec.INDEXER.name, _trial(planned.layer.dtype, mla.indexer.num_heads)
