"""How `decode_prologue` is tried, so that every kernel behind it runs."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from mlafuse.formats import Activation, CacheLayout, MlaShape, Quant
from mlafuse.formats.batches import BATCHES
from mlafuse.formats.projections import ARCHITECTURE, BLOCK, MAX_TOKENS, QUANTS
from mlafuse.fusions.norm_quant.trial import of_hooked_q_norm
from mlafuse.fusions.projections import spec
from mlafuse.fusions.projections.op import OP, decode_prologue
from mlafuse.fusions.rope_store.trial import random_w_uk
from mlafuse.hardware import Gpu
from mlafuse.plan import LayerPlan, Plan
from mlafuse.runtime.readback import empty_cache, read_cache
from mlafuse.runtime.scratch import Scratch
from mlafuse.runtime.trial import DEEPSEEK, GLM_5, Trial

_TOLERANCE = 0.04  # A value that a GEMM's rounding moves is quantised again, twice over.
# The hidden size and shape of each model that has kernels.
_MODELS = ((7168, DEEPSEEK), (6144, GLM_5), (2048, MlaShape(5, 768, 512, 192, 64, 256)))
_MANY_HEADS = 20  # With so many, a cluster of the q projection takes several in turn.


_FUSED_BATCHES = tuple(size for size in BATCHES if size <= MAX_TOKENS)


def try_decode_prologue(
    scratch: Scratch, hidden: int, shape: MlaShape, layout: CacheLayout, *forms: Activation
) -> list[Tensor]:
    """The fused projections. `forms` are the inputs of the A and of the q projection."""
    heads, nope, width = shape.num_heads, shape.qk_nope_head_dim, shape.kv_lora_rank
    rank, rope = shape.q_lora_rank or 0, shape.qk_rope_head_dim

    def projection(rows: int, columns: int, form: Activation) -> tuple[Tensor, Any, Activation]:
        if form.quant == Quant.NONE:
            return scratch.random(rows, columns), None, form
        size = (-(-rows // BLOCK), columns // BLOCK) if form.quant.group_size else (rows,)
        scales = scratch.tensor([0.5 + i % 7 / 8 for i in range(math.prod(size))]).view(size)
        return scratch.random(rows, columns, dtype=scratch.fp8), scales, form

    a_proj = projection(rank + width + rope, hidden, forms[0])
    q_b_proj = projection(heads * (nope + rope), rank, forms[1])
    norms = [(scratch.random(columns), 1e-6) for columns in (hidden, rank, width)]
    results = []
    # The kernels differ with the number of tokens, and with who has the input norm. Over the two
    # passes, each batch meets both entries, both layouts of W_UK and both dtypes of the table.
    for index, tokens in enumerate(_FUSED_BATCHES):
        has_norm = (index < 2) != scratch.full
        by_column = (index == 1) != scratch.full
        fp8_query = scratch.full and tokens == _FUSED_BATCHES[-1]
        x, residual = scratch.random(tokens, hidden), scratch.random(tokens, hidden)
        cache = empty_cache(layout, 4, 4, width, rope, scratch.dtype, scratch.fp8).to(
            scratch.device
        )
        query = x.new_empty(tokens, heads, width + rope, dtype=scratch.fp8 if fp8_query else None)
        places = scratch.tensor(range(tokens))
        decode_prologue(
            x,
            a_proj=a_proj,
            q_norm=norms[1],
            q_b_proj=q_b_proj,
            kv_norm=norms[2],
            input_norm=norms[0] if has_norm else None,
            residual=residual if has_norm else None,
            positions=places,
            cos_sin=scratch.random(MAX_TOKENS, rope, dtype=torch.float32 if by_column else None),
            neox=by_column,
            cache=cache,
            slots=places,
            layout=layout,
            w_uk=random_w_uk(scratch, shape, by_column),
            decode_query=query,
            query_scale=scratch.tensor([8.0]) if fp8_query else None,
        )
        results += [scratch.read(residual), *read_cache(scratch.read(cache), layout, width)]
        results += scratch.read(query).split([width, rope], -1)
    return results


def _trial(hidden: int, shape: MlaShape, layout: str, a: Activation, q_b: Activation) -> Trial:
    shapes = hidden, shape, layout, a, q_b
    return Trial(OP, "bfloat16", try_decode_prologue, shapes, tolerance=_TOLERANCE, heavy=True)


def every_kernel(gpu: Gpu) -> Iterator[Trial]:
    """The trials of `mlafuse check`."""
    for hidden, few in _MODELS if gpu.architecture == ARCHITECTURE else ():
        many = dataclasses.replace(few, num_heads=_MANY_HEADS)
        for shape, form in itertools.product((few, many), map(Activation, QUANTS)):
            yield _trial(hidden, shape, CacheLayout.FP8, a=form, q_b=form)


def of_layer(plan: Plan, planned: LayerPlan) -> Iterator[tuple[str, Trial]]:
    """The trials that a planned layer needs, each beside a fusion that rests on it."""
    layer, mla, name = planned.layer, planned.layer.mla, spec.PROJECTIONS.name
    if mla and mla.q_b_proj and planned.has(name):
        a, q_b = layer.inputs[0].form, mla.q_b_proj.form
        yield name, _trial(layer.hidden_size, mla.shape, mla.cache.layout, a=a, q_b=q_b)
        yield name, of_hooked_q_norm(planned)  # which its hook runs for larger batches
