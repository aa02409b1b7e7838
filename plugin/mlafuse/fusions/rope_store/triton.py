"""Everything between the projections and attention in one launch, as in csrc/rope_store.

Programs take one of four independent roles: the absorbed query, latents, the keys' RoPE part and
the queries' RoPE part. In a store to DeepSeek-V4's cache, every program writes whole keys.
"""

import triton
import triton.language as tl

from mlafuse.formats import CacheLayout, PageLayout
from mlafuse.formats.cache import TILE
from mlafuse.fusions.rope_store.launch import LAYOUTS, Cache, Keys, Params, Queries
from mlafuse.fusions.rope_store.triton_v4 import write_v4_rows
from mlafuse.hardware import Gpu
from mlafuse.hardware.gpus import E4M3FNUZ
from mlafuse.runtime.structs import RotaryParams
from mlafuse.runtime.triton import quantise
from mlafuse.runtime.triton.launcher import Choice, Kernel, Variant, element
from mlafuse.runtime.triton.memory import (
    aligned,
    divide,
    lookup,
    offset_of,
    pdl_wait,
    read_scale,
    row,
    vectors,
)
from mlafuse.runtime.triton.quantise import reciprocal
from mlafuse.runtime.triton.rotary import angles, halves, rotate

_PLAIN = tl.constexpr(LAYOUTS.index(CacheLayout.PLAIN))
_FP8 = tl.constexpr(LAYOUTS.index(CacheLayout.FP8))
_V4 = LAYOUTS.index(PageLayout.DS_V4)
_TILE = tl.constexpr(TILE)
_TEAMS, _PART = 4, tl.constexpr(256)
# What a program takes: latents, RoPE pairs, and a tile of the absorbed query.
_LATENTS, _PAIRS = tl.constexpr(_TEAMS), tl.constexpr(_TEAMS * 256)
_TOKENS, _COLUMNS = tl.constexpr(32), tl.constexpr(64)


@triton.jit
def _cache_row(cache: Cache, slot: tl.tensor) -> tl.tensor:
    """The offset of each slot's row, and whether it is stored."""
    stored = (slot >= cache.reserved) & (slot < cache.capacity)
    index = slot.to(tl.int32)
    if cache.ranks > 1:
        index, rank = divide(index, cache.ranks)
        stored &= rank == cache.rank
    block, offset = divide(index, cache.block_size)
    return offset_of(cache.rows, tl.uint8, block, offset), stored


# fmt: off
@triton.jit
def _write_latents(
    program: tl.tensor, tokens: tl.tensor, keys: Keys,
    T: tl.constexpr, WIDTH: tl.constexpr, FNUZ: tl.constexpr, SM: tl.constexpr,
) -> None:
    # fmt: on
    # A latent is read in parts, each of which one warp holds, so that no sum crosses warps.
    PARTS: tl.constexpr = (WIDTH + _PART - 1) // _PART
    index, lane = program * _LATENTS + tl.arange(0, _LATENTS), tl.arange(0, _PART)[None, :]
    token, parts, norm_weights = index[:, None], (), ()
    cache, weight, out, q = keys.cache, keys.weight, keys.latent_out, keys.cache.quantiser
    for part in tl.static_range(PARTS):
        column = lane + part * _PART
        inside = (token < tokens) & (column < WIDTH)
        parts += (tl.load(row(keys.latent, T, token) + column, inside, 0.0),)
        loaded = tl.load(vectors(weight, token * 0, T) + column, inside & (weight != 0), 0.0)
        norm_weights += (loaded,)
    slot, scale = lookup(cache.slots, index)[:, None], read_scale(cache.scale)
    squares = tl.zeros((_LATENTS, _PART), tl.float32)
    for part in tl.static_range(PARTS):
        squares = tl.fma(parts[part].to(tl.float32), parts[part].to(tl.float32), squares)
    inverse_rms = tl.rsqrt(tl.fma(tl.sum(squares, 1, keep_dims=True), 1 / WIDTH, keys.epsilon))
    target, stored = _cache_row(cache, slot)

    for part in tl.static_range(PARTS):
        column, narrow = lane + part * _PART, parts[part]
        inside, values = (token < tokens) & (column < WIDTH), narrow.to(tl.float32)
        if weight != 0:
            values = values * inverse_rms * norm_weights[part].to(tl.float32)
            narrow = values.to(T)
            if keys.round_latent:
                values = narrow.to(tl.float32)
        tl.store(row(out, T, token) + column, narrow, inside & (out.data != 0))
        as_bytes, inside = vectors(cache.rows.data, target, tl.uint8) + column, inside & stored
        if cache.layout == _PLAIN:
            tl.store(vectors(cache.rows.data, target, T) + column, narrow, inside)
        elif cache.layout == _FP8:
            codes = quantise.encode(q, values, scale, reciprocal(scale, SM), FNUZ, SM)
            tl.store(as_bytes, codes, inside)
        elif WIDTH == 4 * _TILE:
            tiles = tl.reshape(values, (_LATENTS, 2, _TILE))
            scales, inverses = quantise.scale_for(q, tl.max(tl.abs(tiles), 2, keep_dims=True), SM)
            scaled = quantise.encode(q, tiles, scales, inverses, False, SM)
            tl.store(as_bytes, tl.reshape(scaled, values.shape), inside)
            place = aligned(cache.rows.data, target + WIDTH, tl.float32, 2) + 2 * part
            tl.store(place + tl.arange(0, 2)[None, :], tl.reshape(scales, (_LATENTS, 2)), stored)


# fmt: off
@triton.jit
def _read_rotated(
    head: tl.tensor, token: tl.tensor, pair: tl.tensor, inside: tl.tensor,
    rotary: RotaryParams, T: tl.constexpr, ROPE: tl.constexpr,
) -> tl.tensor:
    # fmt: on
    left, right = halves(rotary, pair, ROPE)
    first, second = tl.load(head + left, inside, 0.0), tl.load(head + right, inside, 0.0)
    if rotary.table.data != 0:
        cos, sin = angles(rotary, token, pair, T, ROPE)
        a, b = rotate(rotary, first.to(tl.float32), second.to(tl.float32), cos, sin)
        first, second = a.to(T), b.to(T)
    return first, second, left, right


# fmt: off
@triton.jit
def _write_key_ropes(
    index: tl.tensor, pair: tl.tensor, p: Params,
    T: tl.constexpr, WIDTH: tl.constexpr, ROPE: tl.constexpr, FNUZ: tl.constexpr, SM: tl.constexpr,
) -> None:
    # fmt: on
    token, cache, out = index[:, None], p.keys.cache, p.keys.rope_out
    slot, scale, q = lookup(cache.slots, index)[:, None], read_scale(cache.scale), cache.quantiser
    source, inside = row(p.keys.rope, T, token), (token < p.tokens) & (pair < ROPE // 2)
    parts = _read_rotated(source, index, pair, inside, p.rotary, T, ROPE)
    target, stored = _cache_row(cache, slot)
    stored = stored & inside
    for half in tl.static_range(2):
        values, column = parts[half], parts[2 + half]
        tl.store(row(out, T, token) + column, values, inside & (out.data != 0))
        if cache.layout == _PLAIN:
            tl.store(vectors(cache.rows.data, target + 2 * WIDTH, T) + column, values, stored)
        elif cache.layout == _FP8:
            wide = values.to(tl.float32)
            codes = quantise.encode(q, wide, scale, reciprocal(scale, SM), FNUZ, SM)
            tl.store(vectors(cache.rows.data, target + WIDTH, tl.uint8) + column, codes, stored)
        else:
            tail = vectors(cache.rows.data, target + WIDTH + WIDTH // _TILE * 4, tl.bfloat16)
            tl.store(tail + column, values.to(tl.float32).to(tl.bfloat16), stored)


# fmt: off
@triton.jit
def _write_decode_query(
    queries: Queries, scale: tl.tensor, token: tl.tensor, head: tl.tensor,
    column: tl.tensor, values: tl.tensor, inside: tl.tensor, FNUZ: tl.constexpr, SM: tl.constexpr,
) -> None:
    # fmt: on
    if queries.scale != 0:
        scaled = values.to(tl.float32) * reciprocal(scale, SM)
        codes = quantise.to_fp8(scaled, queries.fp8.limit, FNUZ, SM)
        tl.store(row(queries.out, tl.uint8, token, head) + column, codes, inside)
    else:
        tl.store(row(queries.out, values.dtype, token, head) + column, values, inside)


# fmt: off
@triton.jit
def _rotate_queries(
    index: tl.tensor, pair: tl.tensor, p: Params,
    T: tl.constexpr, WIDTH: tl.constexpr, ROPE: tl.constexpr, FNUZ: tl.constexpr, SM: tl.constexpr,
) -> None:
    # fmt: on
    queries, query = p.queries, p.queries.query
    owner, head = divide(index, queries.heads)
    token, head = owner[:, None], head[:, None]
    inside, scale = (token < p.tokens) & (pair < ROPE // 2), read_scale(queries.scale)
    source = vectors(query.data, offset_of(query, T, token, head) + 2 * queries.nope, T)
    parts = _read_rotated(source, owner, pair, inside, p.rotary, T, ROPE)
    decodes = inside & (token < queries.decodes)
    for half in tl.static_range(2):
        values, column = parts[half], parts[2 + half]
        tl.store(source + column, values, inside & (token >= queries.decodes))
        if queries.decodes:
            after = column + WIDTH
            _write_decode_query(queries, scale, token, head, after, values, decodes, FNUZ, SM)


# fmt: off
@triton.jit
def _absorb(
    program: tl.tensor, queries: Queries, T: tl.constexpr, WIDTH: tl.constexpr, NOPE: tl.constexpr,
    BY_COLUMN: tl.constexpr, FNUZ: tl.constexpr, SM: tl.constexpr,
) -> None:
    # fmt: on
    TILES: tl.constexpr = (WIDTH + _COLUMNS - 1) // _COLUMNS
    batch, head = divide(program // TILES, queries.heads)
    token = batch * _TOKENS + tl.arange(0, _TOKENS)[:, None]
    column = program % TILES * _COLUMNS + tl.arange(0, _COLUMNS)[None, :]
    inside, scale = (token < queries.decodes) & (column < WIDTH), read_scale(queries.scale)
    if NOPE:
        sums = tl.zeros((_TOKENS, _COLUMNS), tl.float32)
        for start in tl.static_range(0, NOPE, 128):
            k = start + tl.arange(0, 128)
            live = (token < queries.decodes) & (k[None, :] < NOPE)
            inputs = tl.load(row(queries.query, T, token, head) + k[None, :], live, 0.0)
            if BY_COLUMN:
                source = row(queries.w_uk, T, head, column) + k[:, None]
            else:
                source = row(queries.w_uk, T, head, k[:, None]) + column
            weights = tl.load(source, (k[:, None] < NOPE) & (column < WIDTH), 0.0)
            sums = tl.dot(inputs, weights, sums)
        values = sums.to(T)
    else:  # a GEMM has made the product
        values = tl.load(row(queries.absorbed, T, token, head) + column, inside)
    _write_decode_query(queries, scale, token, head, column, values, inside, FNUZ, SM)


# fmt: off
@triton.jit
def rope_store_kernel(
    p: Params, T: tl.constexpr, WIDTH: tl.constexpr, ROPE: tl.constexpr, HALF: tl.constexpr,
    CACHE_FNUZ: tl.constexpr, QUERY_FNUZ: tl.constexpr,
    V4: tl.constexpr, NOPE: tl.constexpr, BY_COLUMN: tl.constexpr, SM: tl.constexpr,
) -> None:
    # fmt: on
    HEADS: tl.constexpr = _PAIRS // HALF
    program, queries = tl.program_id(0), p.queries
    absorbs = (queries.w_uk.data | queries.absorbed.data) != 0
    batches = tl.where(absorbs, tl.cdiv(queries.decodes, _TOKENS), 0)
    latents = program - batches * queries.heads * ((WIDTH + _COLUMNS - 1) // _COLUMNS)
    keys = latents - tl.cdiv(p.tokens, _LATENTS)
    heads = keys - tl.cdiv(p.tokens, HEADS)
    index, pair = tl.arange(0, HEADS), tl.arange(0, HALF)[None, :]
    pdl_wait(SM)
    if V4:
        token = program * _LATENTS + tl.arange(0, _LATENTS)
        slot = lookup(p.keys.cache.slots, token)[:, None]
        target, stored = _cache_row(p.keys.cache, slot)
        write_v4_rows(p.keys, token[:, None], slot, target, stored, T, CACHE_FNUZ, SM)
    elif latents < 0:
        _absorb(program, queries, T, WIDTH, NOPE, BY_COLUMN, QUERY_FNUZ, SM)
    elif keys < 0:
        _write_latents(latents, p.tokens, p.keys, T, WIDTH, CACHE_FNUZ, SM)
    elif heads < 0:
        _write_key_ropes(keys * HEADS + index, pair, p, T, WIDTH, ROPE, CACHE_FNUZ, SM)
    else:
        _rotate_queries(heads * HEADS + index, pair, p, T, WIDTH, ROPE, QUERY_FNUZ, SM)


def _choose(p: Params, gpu: Gpu) -> Choice:
    queries, cache, width, rope = p.queries, p.keys.cache, p.keys.width, p.rotary.width
    half = max(triton.next_power_of_2(rope // 2), 8)
    # An absent FP8 tensor counts as of the GPU's own type, so that it brings no other variant.
    own = gpu.fp8_dtype == E4M3FNUZ
    v4 = cache.layout == _V4
    cache_fnuz = cache.quantiser.fp8.fnuz if v4 or cache.layout == _FP8.value else own
    query_fnuz = queries.fp8.fnuz if queries.scale else own
    fixed = element(p.fp16), width, rope, half, cache_fnuz, query_fnuz, v4
    plain, by_row, by_column = (
        Variant((*fixed, *absorbs), _TEAMS)
        for absorbs in ((0, False), (queries.nope, False), (queries.nope, True))
    )
    programs = triton.cdiv(p.tokens, _LATENTS.value)
    if queries.w_uk.data or queries.absorbed.data:
        tiles = triton.cdiv(queries.decodes, _TOKENS.value) * triton.cdiv(width, _COLUMNS.value)
        programs += tiles * queries.heads
    for heads in (1, queries.heads) if rope and not v4 else ():
        programs += triton.cdiv(p.tokens * heads, _PAIRS.value // half)
    variant = (by_column if queries.by_column else by_row) if queries.w_uk.data else plain
    return Choice(programs, variant, (plain, by_row, by_column) if queries.heads else ())


KERNEL = Kernel(rope_store_kernel, _choose)
