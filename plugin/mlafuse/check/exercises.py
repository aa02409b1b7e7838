"""How a trial calls each op, so that every kernel behind it runs.

An op picks among its kernels by batch, dtype and layout. Each public function here takes both sides
of every such switch over a trial's two passes, and returns the results in a form that compares.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlafuse import ops
from mlafuse.check.formats import dequantise, empty_cache, index_keys, read_cache
from mlafuse.check.scratch import Bench
from mlafuse.formats import Activation, CacheLayout, MlaShape, Ownership, Quant
from mlafuse.formats.batches import BATCHES
from mlafuse.formats.indexer import ROPE_WIDTH, TOKEN_BYTES, WIDTH
from mlafuse.formats.projections import BLOCK, MAX_TOKENS

_SEPARATE_BATCHES = tuple(each for each in BATCHES if each > MAX_TOKENS)
_FUSED_BATCHES = tuple(each for each in BATCHES if each <= MAX_TOKENS)
# A norm wider than this has its last switch at 384 tokens, so a smaller batch saves memory.
_NARROW, _WIDE_TOKENS = 2048, 389
# With the largest batch, past `rope_store`'s last switch at 2^17 heads over all tokens. An odd
# number leaves a thread that takes two heads with one.
_MANY_HEADS = 65
_ABSORBED_VALUES = 1 << 21  # of 16-bit queries, beyond which a GEMM multiplies by W_UK
_CONCAT_VALUES = 1 << 21  # from which a thread of `concat_k` moves several vectors
_SCALES = {Quant.FP8_STATIC: 0.03, Quant.NVFP4: 17.33}


def _norm_cases(bench: Bench, width: int) -> list[tuple[int, torch.dtype]]:
    """Batches, each with the dtype of the norm's weight."""
    if not bench.full:
        return [(tokens, bench.dtype) for tokens in bench.batches]
    batches = [each if width <= _NARROW else min(each, _WIDE_TOKENS) for each in _SEPARATE_BATCHES]
    return [(batches[-1], bench.dtype), *((tokens, torch.float32) for tokens in batches)]


def norm_quant(bench: Bench, width: int, form: Activation) -> list[Tensor]:
    """A norm with a residual, quantised to `form`."""
    results = []
    scale = bench.tensor([_SCALES[form.quant]]) if form.quant in _SCALES else None
    for tokens, weight_dtype in _norm_cases(bench, width):
        x, residual = bench.random(tokens, width), bench.random(tokens, width)
        weight = bench.random(width, dtype=weight_dtype)
        values, scales = ops.norm_quant(
            x, weight, 1e-6, form, residual, scale=scale, fp8_dtype=bench.fp8
        )
        values = bench.read(values)
        results += [values if scales is None else dequantise(values, bench.read(scales), form)]
        results += [bench.read(residual)]
    if bench.full:  # as a q norm runs: with no residual, and a 16-bit copy
        x, weight = bench.random(_SEPARATE_BATCHES[0], width), bench.random(width)
        values, scales, normed = ops.norm_quant(
            x, weight, 1e-6, form, scale=scale, keep_normed=True, fp8_dtype=bench.fp8
        )
        results += [values if scales is None else dequantise(values, scales, form), normed]
    return results


def norm(bench: Bench, width: int) -> list[Tensor]:
    """A norm with neither a residual nor quantisation."""
    results = []
    for tokens, weight_dtype in _norm_cases(bench, width):
        x, weight = bench.random(tokens, width), bench.random(width, dtype=weight_dtype)
        results.append(bench.read(ops.norm_quant(x, weight, 1e-6, "none")[0]))
    return results


def _w_uk(bench: Bench, shape: MlaShape, by_column: bool) -> Tensor:
    """Row by row as vLLM keeps it, or column by column as SGLang does."""
    heads, nope, width = shape.num_heads, shape.qk_nope_head_dim, shape.kv_lora_rank
    return bench.random(heads, width, nope).mT if by_column else bench.random(heads, nope, width)


class _RopeCase(NamedTuple):
    tokens: int
    decodes: int
    fp8_query: bool = False
    by_column: bool = False
    float_table: bool = False
    neox: bool = False


def rope_store(bench: Bench, shape: MlaShape, layout: CacheLayout) -> list[Tensor]:
    """Prefill and decode, with each layout of W_UK, dtype of the table and style of RoPE."""
    if bench.full:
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
    return [each for case in cases for each in _rope_store_case(bench, shape, layout, case)]


def _rope_store_case(
    bench: Bench, shape: MlaShape, layout: CacheLayout, case: _RopeCase
) -> list[Tensor]:
    heads, width, rope = shape.num_heads, shape.kv_lora_rank, shape.qk_rope_head_dim
    tokens, nope, blocks = case.tokens, shape.qk_nope_head_dim, case.tokens // 4 + 1
    w_uk = _w_uk(bench, shape, case.by_column) if case.decodes else None
    query, keys = bench.random(tokens, heads, nope + rope), bench.random(tokens, width + rope)
    cache = empty_cache(layout, blocks, 4, width, rope, bench.dtype, bench.fp8).to(bench.device)
    outputs = bench.random(tokens, width), bench.random(tokens, rope)
    query_dtype = bench.fp8 if case.fp8_query else bench.dtype
    decode_query = query.new_empty(case.decodes, heads, width + rope, dtype=query_dtype)
    table = bench.random(tokens, rope, dtype=torch.float32 if case.float_table else None)
    ops.rope_store(
        *(query, keys[:, :width], keys[:, width:], bench.random(width), 1e-6),
        positions=bench.shuffled(tokens),
        cos_sin=table if rope else None,
        neox=case.neox,
        cache=cache,
        # One token has a slot of -1, and the last has none.
        slots=bench.tensor(range(tokens - 3, -2, -1)),
        layout=layout,
        scale=bench.tensor([0.3]),
        ue8m0=case.decodes > 0,
        latent_out=outputs[0],
        rope_out=outputs[1],
        w_uk=w_uk,
        decode_query=decode_query if case.decodes else None,
        query_scale=bench.tensor([0.3]) if case.fp8_query else None,
        round_latent=case.decodes > 0,
    )
    return [
        *read_cache(bench.read(cache), layout, width),
        *map(bench.read, outputs),
        *bench.read(query).split([nope, rope], -1),
        *(bench.read(decode_query).split([width, rope], -1) if case.decodes else ()),
    ]


def decode_prologue(
    bench: Bench, hidden: int, shape: MlaShape, layout: CacheLayout, *forms: Activation
) -> list[Tensor]:
    """The fused projections. `forms` are the inputs of the A and of the q projection."""
    heads, nope, width = shape.num_heads, shape.qk_nope_head_dim, shape.kv_lora_rank
    rank, rope = shape.q_lora_rank or 0, shape.qk_rope_head_dim

    def projection(rows: int, columns: int, form: Activation) -> tuple[Tensor, Any, Activation]:
        if form.quant == Quant.NONE:
            return bench.random(rows, columns), None, form
        size = (-(-rows // BLOCK), columns // BLOCK) if form.quant.group_size else (rows,)
        scales = bench.tensor([0.5 + i % 7 / 8 for i in range(math.prod(size))]).view(size)
        return bench.random(rows, columns, dtype=bench.fp8), scales, form

    a_proj = projection(rank + width + rope, hidden, forms[0])
    q_b_proj = projection(heads * (nope + rope), rank, forms[1])
    norms = [(bench.random(each), 1e-6) for each in (hidden, rank, width)]
    results = []
    # The kernels differ with the number of tokens, and with who has the input norm. Over the two
    # passes, each batch meets both entries, both layouts of W_UK and both dtypes of the table.
    for index, tokens in enumerate(_FUSED_BATCHES):
        has_norm = (index < 2) != bench.full
        by_column = (index == 1) != bench.full
        fp8_query = bench.full and tokens == _FUSED_BATCHES[-1]
        x, residual = bench.random(tokens, hidden), bench.random(tokens, hidden)
        cache = empty_cache(layout, 4, 4, width, rope, bench.dtype, bench.fp8).to(bench.device)
        query = x.new_empty(tokens, heads, width + rope, dtype=bench.fp8 if fp8_query else None)
        places = bench.tensor(range(tokens))
        ops.decode_prologue(
            *(x, a_proj, norms[1], q_b_proj, norms[2]),
            input_norm=norms[0] if has_norm else None,
            residual=residual if has_norm else None,
            positions=places,
            cos_sin=bench.random(MAX_TOKENS, rope, dtype=torch.float32 if by_column else None),
            neox=by_column,
            cache=cache,
            slots=places,
            layout=layout,
            w_uk=_w_uk(bench, shape, by_column),
            decode_query=query,
            query_scale=bench.tensor([8.0]) if fp8_query else None,
        )
        results += [bench.read(residual), *read_cache(bench.read(cache), layout, width)]
        results += bench.read(query).split([width, rope], -1)
    return results


def indexer(bench: Bench, heads: int) -> list[Tensor]:
    """The indexer, in each host's variant."""
    results: list[Tensor] = []
    tokens, floats = 4, torch.float32
    # The RoPE style, the transform, and the dtype of the table and of the heads' weights.
    for neox, hadamard, dtype in (False, False, None), (True, True, None), (True, False, floats):
        cache = torch.zeros(2, 4, TOKEN_BYTES, dtype=torch.uint8, device="cpu").to(bench.device)
        selection = torch.zeros(tokens, 8, dtype=torch.int32, device="cpu").to(bench.device)
        outputs = ops.indexer(
            bench.random(tokens, heads, WIDTH),
            bench.random(tokens, WIDTH),
            bench.random(tokens, heads, dtype=dtype),
            bench.tensor([1 + i % 5 / 8 for i in range(WIDTH)]),
            bench.tensor([i % 7 / 8 for i in range(WIDTH)]),
            1e-6,
            softmax_scale=WIDTH**-0.5,
            positions=bench.tensor([5, 0, 1, 7]),
            cos_sin=bench.random(8, ROPE_WIDTH, dtype=dtype),
            neox=neox,
            hadamard=hadamard,
            ue8m0=dtype is None,
            cache=cache,
            slots=bench.tensor([6, -1, 0]),
            selection=selection,
            fp8_dtype=bench.fp8,
        )
        keys, scales = index_keys(cache.cpu())
        results += [keys.view(bench.fp8).float() * scales[:, None]]
        results += [each.cpu() for each in (*outputs, selection)]
    return results


def concat_k(bench: Bench, shape: MlaShape) -> list[Tensor]:
    """Prefill's keys, from a view of the keys and values."""
    heads, nope, rope = shape.num_heads, shape.qk_nope_head_dim, shape.qk_rope_head_dim
    tokens = _CONCAT_VALUES // (heads * (nope + rope)) + 1 if bench.full else 5
    keys_and_values = bench.random(tokens, heads, nope + shape.v_head_dim)
    return [bench.read(ops.concat_k(keys_and_values[..., :nope], bench.random(tokens, rope)))]


def store_kv(bench: Bench, shape: MlaShape, layout: CacheLayout) -> list[Tensor]:
    """A store in which some slots are reserved, or another rank's."""
    width, rope = shape.kv_lora_rank, shape.qk_rope_head_dim
    # The large batch leaves its last block short of a team.
    tokens = BATCHES[-1] - 1 if bench.full else 7
    cache = empty_cache(layout, tokens + 1, 1, width, rope, bench.dtype, bench.fp8)
    cache, keys = cache.to(bench.device), bench.random(tokens, width + rope)
    slots = bench.shuffled(tokens) if bench.full else bench.tensor([0, 2, 3, 4, 8, 10, 14])
    ops.store_kv(
        *(cache, slots, keys[:, :width], keys[:, width:], layout),
        scale=bench.tensor([0.3]) if bench.full else None,
        ue8m0=bench.full,
        fast_math=True,
        ownership=Ownership(reserved=1, ranks=1 if bench.full else 2),
    )
    return list(read_cache(bench.read(cache), layout, width))


def gather_kv(bench: Bench, shape: MlaShape) -> list[Tensor]:
    """Two requests whose pages alternate."""
    # Beyond 4,224 rows, fewer lanes share each.
    pages, page_size = (80, 64) if bench.full else (6, 2)
    size = pages, page_size, shape.kv_lora_rank + shape.qk_rope_head_dim
    cache, half = bench.random(*size, dtype=bench.fp8), pages // 2 * page_size
    listed = [list(range(first, pages, 2)) for first in (1, 0)]
    table, results = torch.tensor(listed, dtype=torch.int32, device=bench.device), []
    # With as many live tokens as slots, the table is not read.
    for starts in [0, half - 1, 2 * half - page_size - 2], [0, half, 2 * half]:
        out = bench.random(*size)
        ops.gather_kv(cache, table, bench.tensor(starts), out)
        results.append(bench.read(out))
    return results


def _every_value(bench: Bench) -> Tensor:
    """All 65,536 bit patterns, with NaNs made zero."""
    values = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16, device="cpu").view(bench.dtype)
    return torch.where(values.isnan(), 0, values)


def every_fp8(bench: Bench) -> list[Tensor]:
    """Every value through the FP8 encoder."""
    cache = empty_cache(CacheLayout.FP8, 128, 1, 512, 64, bench.dtype, bench.fp8).to(bench.device)
    latent = _every_value(bench).view(128, 512).to(bench.device)
    ops.store_kv(cache, bench.tensor(range(128)), latent, latent[:, :64], CacheLayout.FP8)
    return [cache.cpu().view(torch.uint8)]


def every_fp4(bench: Bench) -> list[Tensor]:
    """Ones norm to their weight. Beside a 6, all values under 7 meet a scale of 1."""
    values = _every_value(bench).view(-1, 16)
    weights = torch.cat([values, torch.full_like(values, 6)], 1).view(-1, 16384)
    ones = torch.ones_like(weights[:1]).to(bench.device)
    results = [ops.norm_quant(ones, each, 0.0, Quant.MXFP4) for each in weights.to(bench.device)]
    return [each.cpu() for pair in results for each in pair]
