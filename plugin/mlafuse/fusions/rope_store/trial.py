"""How `rope_store` is tried, so that every kernel behind it runs."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from mlafuse.formats import CacheLayout, MlaShape
from mlafuse.formats.batches import BATCHES
from mlafuse.fusions.norm_quant.trial import of_hooked_q_norm
from mlafuse.fusions.rope_store import spec
from mlafuse.fusions.rope_store.op import OP, rope_store
from mlafuse.hardware import Gpu
from mlafuse.plan import LayerPlan, Plan
from mlafuse.plan.guards import DTYPES
from mlafuse.runtime.readback import empty_cache, read_cache
from mlafuse.runtime.scratch import Scratch
from mlafuse.runtime.trial import DEEPSEEK, GLM_5, Trial

# With the largest batch, past `rope_store`'s last switch at 2^17 heads over all tokens. An odd
# number leaves a thread that takes two heads with one.
_MANY_HEADS = 65
_ABSORBED_VALUES = 1 << 21  # of 16-bit queries, beyond which a GEMM multiplies by W_UK


def random_w_uk(scratch: Scratch, shape: MlaShape, by_column: bool) -> Tensor:
    """Row by row as vLLM keeps it, or column by column as SGLang does."""
    heads, nope, width = shape.num_heads, shape.qk_nope_head_dim, shape.kv_lora_rank
    return (
        scratch.random(heads, width, nope).mT if by_column else scratch.random(heads, nope, width)
    )


class _RopeCase(NamedTuple):
    tokens: int
    decodes: int
    fp8_query: bool = False
    by_column: bool = False
    float_table: bool = False
    neox: bool = False


def try_rope_store(scratch: Scratch, shape: MlaShape, layout: CacheLayout) -> list[Tensor]:
    """Prefill and decode, with each layout of W_UK, dtype of the table and style of RoPE."""
    if scratch.full:
        shape = dataclasses.replace(shape, num_heads=_MANY_HEADS)
        middle, large = BATCHES[-2:]
        beyond = min(_ABSORBED_VALUES // (_MANY_HEADS * shape.qk_nope_head_dim) + 1, large)
        cases = [
            # Too many decodes for Triton's product, and for the native one's first kernel.
            _RopeCase(tokens=middle, decodes=middle, fp8_query=True, float_table=True),
            _RopeCase(tokens=middle, decodes=middle, fp8_query=True, by_column=True),
            _RopeCase(tokens=large, decodes=beyond, float_table=True),
        ]
    else:
        cases = [
            _RopeCase(tokens=7, decodes=3, fp8_query=True),
            _RopeCase(tokens=7, decodes=3, by_column=True, float_table=True, neox=True),
            _RopeCase(tokens=7, decodes=0, neox=True),
        ]
    return [tensor for case in cases for tensor in _rope_store_case(scratch, shape, layout, case)]


def _rope_store_case(
    scratch: Scratch, shape: MlaShape, layout: CacheLayout, case: _RopeCase
) -> list[Tensor]:
    heads, width, rope = shape.num_heads, shape.kv_lora_rank, shape.qk_rope_head_dim
    tokens, nope, blocks = case.tokens, shape.qk_nope_head_dim, case.tokens // 4 + 1
    w_uk = random_w_uk(scratch, shape, case.by_column) if case.decodes else None
    query, keys = scratch.random(tokens, heads, nope + rope), scratch.random(tokens, width + rope)
    cache = empty_cache(layout, blocks, 4, width, rope, scratch.dtype, scratch.fp8).to(
        scratch.device
    )
    outputs = scratch.random(tokens, width), scratch.random(tokens, rope)
    query_dtype = scratch.fp8 if case.fp8_query else scratch.dtype
    decode_query = query.new_empty(case.decodes, heads, width + rope, dtype=query_dtype)
    table = scratch.random(tokens, rope, dtype=torch.float32 if case.float_table else None)
    rope_store(
        query,
        keys[:, :width],
        keys[:, width:],
        weight=scratch.random(width),
        eps=1e-6,
        positions=scratch.shuffled(tokens),
        cos_sin=table if rope else None,
        neox=case.neox,
        cache=cache,
        # One token has a slot of -1, and the last has none.
        slots=scratch.tensor(range(tokens - 3, -2, -1)),
        layout=layout,
        scale=scratch.tensor([0.3]),
        ue8m0=case.decodes > 0,
        latent_out=outputs[0],
        rope_out=outputs[1],
        w_uk=w_uk,
        decode_query=decode_query if case.decodes else None,
        query_scale=scratch.tensor([0.3]) if case.fp8_query else None,
        round_latent=case.decodes > 0,
    )
    return [
        *read_cache(scratch.read(cache), layout, width),
        *map(scratch.read, outputs),
        *scratch.read(query).split([nope, rope], -1),
        *(scratch.read(decode_query).split([width, rope], -1) if case.decodes else ()),
    ]


def _trial(dtype: str, *shapes: object) -> Trial:
    return Trial(OP, dtype, try_rope_store, shapes)


def every_kernel(gpu: Gpu) -> Iterator[Trial]:
    """The trials of `mlafuse check`."""
    for dtype in DTYPES:
        yield from (_trial(dtype, DEEPSEEK, layout) for layout in CacheLayout)
        yield _trial(dtype, GLM_5, CacheLayout.FP8)
    # These heads fit no tile, so a GEMM makes the absorbed query.
    yield _trial("float16", MlaShape(5, 768, 256, 72, 32, 64), CacheLayout.FP8)


def of_layer(plan: Plan, planned: LayerPlan) -> Iterator[tuple[str, Trial]]:
    """The trials that a planned layer needs, each beside a fusion that rests on it."""
    mla = planned.layer.mla
    if mla and planned.has(spec.ROPE_STORE.name):
        yield spec.ROPE_STORE.name, _trial(planned.layer.dtype, mla.shape, mla.cache.layout)
        if planned.layer.needs:  # Such a layer's hook does the q norm too.
            yield spec.ROPE_STORE.name, of_hooked_q_norm(planned)
