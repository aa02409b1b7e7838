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
from mlafuse.formats.indexer import ROPE_WIDTH, TOKEN_BYTES, WIDTH
from mlafuse.formats.projections import ARCHITECTURE, BLOCK, MAX_TOKENS, QUANTS
from mlafuse.fusions.linear.trial import random_projection
from mlafuse.fusions.norm_quant.trial import of_hooked_q_norm
from mlafuse.fusions.projections import spec
from mlafuse.fusions.projections.call import Index
from mlafuse.fusions.projections.op import OP, decode_prologue
from mlafuse.fusions.rope_store.trial import random_w_uk
from mlafuse.hardware import Gpu
from mlafuse.plan import LayerPlan, Plan
from mlafuse.runtime.readback import empty_cache, index_keys, read_cache
from mlafuse.runtime.scratch import Scratch
from mlafuse.runtime.trial import DEEPSEEK, GLM_5, Trial

_TOLERANCE = 0.04  # A value that a GEMM's rounding moves is quantised again, twice over.
# The hidden size and shape of each model that has kernels.
_MODELS = ((7168, DEEPSEEK), (6144, GLM_5), (2048, MlaShape(5, 768, 512, 192, 64, 256)))
_MANY_HEADS = 20  # With so many, a cluster of the q projection takes several in turn.


_FUSED_BATCHES = tuple(size for size in BATCHES if size <= MAX_TOKENS)


def random_index(
    scratch: Scratch,
    widths: tuple[int, int],
    *,
    heads: int,
    quants: tuple[Quant, Quant],
    tokens: int,
) -> Index:
    """An indexer that reads a hidden state and a q latent of these widths, by these `quants`."""
    (hidden, rank), (key_quant, quant), like = widths, quants, scratch.tensor([0.0])
    return Index(
        key_proj=random_projection(scratch, key_quant, rows=WIDTH, columns=hidden),
        weights_proj=scratch.random(heads, hidden, spread=hidden**-0.5),
        query_proj=random_projection(scratch, quant, rows=heads * WIDTH, columns=rank),
        norm_weight=scratch.tensor([1 + i % 5 / 8 for i in range(WIDTH)]),
        norm_bias=scratch.tensor([i % 7 / 8 for i in range(WIDTH)]),
        eps=1e-6,
        softmax_scale=WIDTH**-0.5,
        cos_sin=scratch.random(MAX_TOKENS, ROPE_WIDTH),
        query_out=like.new_empty(tokens, heads, WIDTH, dtype=scratch.fp8),
        weights_out=like.new_empty(tokens, heads),
        cache=torch.zeros(tokens, 4, TOKEN_BYTES, dtype=torch.uint8, device="cpu").to(like.device),
        slots=scratch.tensor(range(1, 3 * tokens, 3)),
        selection=like.new_empty(tokens, 8, dtype=torch.int32),
    )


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
        fp8_query = scratch.full and tokens > 8
        x, residual = scratch.random(tokens, hidden), scratch.random(tokens, hidden)
        cache = empty_cache(layout, 8, 4, width, rope, scratch.dtype, scratch.fp8).to(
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


def try_index(
    scratch: Scratch, hidden: int, shape: MlaShape, heads: int, quant: Quant
) -> list[Tensor]:
    """The indexer's part. `quant` is that of its key's projection and of its query's."""
    shape, rank = dataclasses.replace(shape, num_heads=1), shape.q_lora_rank or 0
    width, rope = shape.kv_lora_rank, shape.qk_rope_head_dim
    a_proj = random_projection(scratch, Quant.NONE, rows=rank + width + rope, columns=hidden)
    q_rows = shape.qk_nope_head_dim + rope
    q_b_proj = random_projection(scratch, Quant.NONE, rows=q_rows, columns=rank)
    index = random_index(
        scratch, (hidden, rank), heads=heads, quants=(quant, quant), tokens=MAX_TOKENS
    )
    results = []
    for tokens in (13, 23) if scratch.full else (3,):
        assert index.cache is not None and index.slots is not None and index.selection is not None
        query, weights = index.query_out[:tokens], index.weights_out[:tokens]
        selection = index.selection[:tokens]
        x = scratch.random(tokens, hidden)
        decode_prologue(
            x,
            a_proj=a_proj,
            q_norm=(scratch.random(rank), 1e-6),
            q_b_proj=q_b_proj,
            kv_norm=(scratch.random(width), 1e-6),
            positions=scratch.tensor(range(tokens)),
            cos_sin=None,
            w_uk=random_w_uk(scratch, shape, False),
            decode_query=x.new_empty(tokens, 1, width + rope),
            index=index._replace(
                query_out=query,
                weights_out=weights,
                slots=index.slots[:tokens],
                selection=selection,
                neox=tokens == 13,
                hadamard=tokens == 13,
            ),
        )
        keys, scales = index_keys(index.cache.cpu())
        results += [keys.view(scratch.fp8).float() * scales[:, None], selection.cpu()]
        results += [query.cpu().float() * weights.cpu()[..., None]]
    return results


def _index_trial(hidden: int, shape: MlaShape, heads: int, quant: Quant) -> Trial:
    shapes = hidden, shape, heads, quant
    return Trial(OP, "bfloat16", try_index, shapes, tolerance=_TOLERANCE, heavy=True)


def _trial(hidden: int, shape: MlaShape, layout: str, a: Activation, q_b: Activation) -> Trial:
    shapes = hidden, shape, layout, a, q_b
    return Trial(OP, "bfloat16", try_decode_prologue, shapes, tolerance=_TOLERANCE, heavy=True)


def every_kernel(gpu: Gpu) -> Iterator[Trial]:
    """The trials of `mlafuse check`."""
    for hidden, few in _MODELS if gpu.architecture == ARCHITECTURE else ():
        many = dataclasses.replace(few, num_heads=_MANY_HEADS)
        for shape, form in itertools.product((few, many), map(Activation, QUANTS)):
            yield _trial(hidden, shape, CacheLayout.FP8, a=form, q_b=form)
        yield from (_index_trial(hidden, few, 8, quant) for quant in QUANTS)


def of_layer(plan: Plan, planned: LayerPlan) -> Iterator[tuple[str, Trial]]:
    """The trials that a planned layer needs, each beside a fusion that rests on it."""
    layer, mla, name = planned.layer, planned.layer.mla, spec.PROJECTIONS.name
    if mla and mla.q_b_proj and planned.has(name):
        a, q_b = layer.inputs[0].form, mla.q_b_proj.form
        yield name, _trial(layer.hidden_size, mla.shape, mla.cache.layout, a=a, q_b=q_b)
        yield name, of_hooked_q_norm(planned)  # which its hook runs for larger batches
    if mla and mla.indexer and planned.has(name := spec.INDEX_PROJECTIONS.name):
        heads, quant = mla.indexer.num_heads, mla.indexer.wq_b.quant
        yield name, _index_trial(layer.hidden_size, mla.shape, heads, quant)
