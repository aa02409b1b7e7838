"""The indexer of sparse attention in one launch, as in csrc/indexer.

Programs take keys or queries, or clear the selection. Heads are held as four matrices: the two of
their RoPE part, and the same columns of the rest.
"""

import triton
import triton.language as tl

from mlafuse.formats.indexer import ROPE_WIDTH, WIDTH
from mlafuse.fusions.indexer.launch import Params
from mlafuse.hardware import Gpu
from mlafuse.runtime.structs import QuantiserParams
from mlafuse.runtime.triton import quantise
from mlafuse.runtime.triton.launcher import Choice, Kernel, Variant, element
from mlafuse.runtime.triton.memory import (
    aligned,
    divide,
    lookup,
    offset_of,
    pdl_wait,
    pointer,
    row,
    vectors,
)
from mlafuse.runtime.triton.quantise import bits_of, float_of, rounded, widen
from mlafuse.runtime.triton.rotary import angles, halves, rotate

_WIDTH, _ROPE = tl.constexpr(WIDTH), tl.constexpr(ROPE_WIDTH)
_NORMALISER = tl.constexpr(WIDTH**-0.5)
_TEAMS = 4
_HEADS, _CLEARED = tl.constexpr(8 * _TEAMS), tl.constexpr(2048)  # that a program takes at once


@triton.jit
def _mean(x: tl.tensor) -> tl.tensor:
    return tl.sum(x, 1, keep_dims=True) * (1 / _WIDTH)


@triton.jit
def _affine(x: tl.tensor, p: Params, column: tl.tensor) -> tl.tensor:
    column = tl.broadcast_to(column, x.shape)
    norm_weight = tl.load(vectors(p.norm_weight, 0, tl.float32) + column)
    return x * norm_weight + tl.load(vectors(p.norm_bias, 0, tl.float32) + column)


@triton.jit
def _hadamard(x: tl.tensor, T: tl.constexpr, SM: tl.constexpr) -> tl.tensor:
    """The transform's five butterflies within a matrix, and its factor."""
    for bit in tl.static_range(5):
        pairs = tl.reshape(x, (_HEADS, 16 >> bit, 2, 1 << bit))
        # In integers, the sum of two less one of them is exactly the other.
        other = float_of(tl.sum(bits_of(pairs), 2, keep_dims=True) - bits_of(pairs))
        is_high = tl.arange(0, 2)[None, None, :, None] == 1
        x = tl.reshape(tl.where(is_high, other - pairs, other + pairs), x.shape)
    return rounded(x * _NORMALISER, T, SM)


@triton.jit
def indexer_kernel(
    p: Params, T: tl.constexpr, FNUZ: tl.constexpr, HADAMARD: tl.constexpr, SM: tl.constexpr
) -> None:
    program, q = tl.program_id(0), p.quantiser
    queries = program - tl.where(p.pages.data != 0, tl.cdiv(p.tokens, _HEADS), 0)
    cleared = queries - tl.cdiv(p.tokens * p.heads, _HEADS)
    pdl_wait(SM)
    if cleared >= 0:
        for start in range(0, p.selected, _CLEARED):
            at = start + tl.arange(0, _CLEARED)
            tl.store(row(p.selection, tl.int32, cleared) + at, -1, at < p.selected // 4 * 4)
        return

    # Keys and queries share one body, so that a decode step fetches its instructions once.
    is_key = queries < 0
    index = tl.where(is_key, program, queries) * _HEADS + tl.arange(0, _HEADS)
    owner, number = divide(index, tl.where(is_key, 1, p.heads))
    token, head = owner[:, None], number[:, None]
    inside, pair = token < p.tokens, tl.arange(0, _ROPE // 2)[None, :]
    left, right = halves(p.rotary, pair, _ROPE)
    offset = tl.where(is_key, offset_of(p.key, T, token), offset_of(p.query, T, token, head))
    source = vectors(tl.where(is_key, p.key.data, p.query.data), offset, T)
    first, second = tl.load(source + left, inside), tl.load(source + right, inside)
    third, fourth = tl.load(source + _ROPE + left, inside), tl.load(source + _ROPE + right, inside)
    slot, place = lookup(p.slots, owner)[:, None], owner * p.weights.outer + number
    weighs = (owner < p.tokens) & (queries >= 0)
    wide = tl.load(pointer(p.weights.data, tl.float32) + place, weighs & (p.float_weights != 0))
    narrow = tl.load(pointer(p.weights.data, T) + place, weighs & (p.float_weights == 0))
    cos, sin = angles(p.rotary, owner, pair, T, _ROPE)

    a, b = widen(first, SM), widen(second, SM)
    c, d = widen(third, SM), widen(fourth, SM)
    if is_key:
        mean = _mean(a + b + c + d)
        a, b, c, d = a - mean, b - mean, c - mean, d - mean
        inverse_deviation = tl.rsqrt(_mean(a * a + b * b + c * c + d * d) + p.epsilon)
        a = _affine(a * inverse_deviation, p, left)
        b = _affine(b * inverse_deviation, p, right)
        c = _affine(c * inverse_deviation, p, left + _ROPE)
        d = _affine(d * inverse_deviation, p, right + _ROPE)
        if HADAMARD:
            a, b, c, d = rounded(a, T, SM), rounded(b, T, SM), rounded(c, T, SM), rounded(d, T, SM)
    a, b = rotate(p.rotary, a, b, cos, sin)
    if HADAMARD:  # one butterfly for each bit of the column, in any order
        a, b = rounded(a, T, SM), rounded(b, T, SM)
        a, b, c, d = a + b, a - b, c + d, c - d
        a, c = _hadamard(a + c, T, SM), _hadamard(a - c, T, SM)
        b, d = _hadamard(b + d, T, SM), _hadamard(b - d, T, SM)
    largest = tl.maximum(tl.maximum(tl.abs(a), tl.abs(b)), tl.maximum(tl.abs(c), tl.abs(d)))
    q = QuantiserParams(q[0], q[1], q[2], q[3], tl.where(is_key, p.key_ue8m0, q.power_of_two))
    scale, inverse = quantise.scale_for(q, tl.max(largest, 1, keep_dims=True), SM)

    if is_key:
        inside &= (slot >= 0) & (slot < p.capacity)
        block, within = divide(slot, p.block_size)
        page, line = offset_of(p.pages, tl.uint8, block), within.to(tl.int64)
        offset, factor = page + line * _WIDTH, scale
        factor_offset = page + p.block_size.to(tl.int64) * _WIDTH + line * 4
    else:
        offset = offset_of(p.query_out, tl.uint8, token, head)
        factor_offset = offset_of(p.weights_out, tl.float32, token) + head * 4
        weight = tl.where(p.float_weights != 0, wide, narrow.to(tl.float32))[:, None]
        factor = weight * scale * p.softmax_scale * p.head_scale
    target = vectors(tl.where(is_key, p.pages.data, p.query_out.data), offset, tl.uint8)
    tl.store(target + left, quantise.encode(q, a, scale, inverse, FNUZ, SM), inside)
    tl.store(target + right, quantise.encode(q, b, scale, inverse, FNUZ, SM), inside)
    tl.store(target + _ROPE + left, quantise.encode(q, c, scale, inverse, FNUZ, SM), inside)
    tl.store(target + _ROPE + right, quantise.encode(q, d, scale, inverse, FNUZ, SM), inside)
    factors = tl.where(is_key, p.pages.data, p.weights_out.data)
    tl.store(aligned(factors, factor_offset, tl.float32, 2), factor, inside)


def _choose(p: Params, gpu: Gpu) -> Choice:
    programs = triton.cdiv(p.tokens * p.heads, _HEADS.value)
    programs += triton.cdiv(p.tokens, _HEADS.value) if p.pages.data else 0
    programs += p.tokens if p.selection.data else 0
    return Choice(
        programs, Variant((element(p.fp16), bool(p.quantiser.fp8.fnuz), bool(p.hadamard)), _TEAMS)
    )


KERNEL = Kernel(indexer_kernel, _choose)
