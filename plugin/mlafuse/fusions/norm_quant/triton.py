"""Residual add, RMSNorm and quantisation. A program holds a row in registers.

The row is a few matrices, its parts, with a line for each group of values that share a scale. A
thread's vectors in the parts belong to one group, which spares shuffles and work on scales.
"""

import triton
import triton.language as tl

from mlafuse.formats import Quant, ScaleLayout
from mlafuse.formats.activation import SWIZZLE_ROWS
from mlafuse.fusions.norm_quant.launch import SCALE_LAYOUTS, SCALINGS, Params
from mlafuse.hardware import Gpu
from mlafuse.runtime.quantiser import Arithmetic
from mlafuse.runtime.structs import QuantiserParams
from mlafuse.runtime.triton import quantise
from mlafuse.runtime.triton.launcher import Choice, Kernel, Variant, element
from mlafuse.runtime.triton.memory import (
    aligned,
    entry,
    offset_of,
    pdl_launch_dependents,
    pdl_wait,
    pointer,
    read_scale,
    row,
    vectors,
)
from mlafuse.runtime.triton.quantise import bits_of, narrow, reciprocal, widen

_PACKED = tl.constexpr(SCALE_LAYOUTS[ScaleLayout.PACKED])
_SWIZZLED = tl.constexpr(SCALE_LAYOUTS[ScaleLayout.SWIZZLED])
_TILE_ROWS = tl.constexpr(SWIZZLE_ROWS)
_PARTS = 2  # vectors a thread
_SWAP_AB = Arithmetic.RECIPROCAL.value, Arithmetic.MULTIPLIER.value  # between which a batch picks


@triton.jit
def _sum_and_max(a: tl.tensor, a_max: tl.tensor, b: tl.tensor, b_max: tl.tensor) -> tl.tensor:
    return a + b, tl.maximum(a_max, b_max)


@triton.jit
def _read(start: tl.tensor, columns: tl.tensor, masks: tl.tensor, SM: tl.constexpr) -> tl.tensor:
    """Every part of a row, in float32."""
    parts = ()
    for part in tl.static_range(len(columns)):
        parts += (widen(tl.load(start + columns[part], masks[part], 0.0), SM),)
    return parts


# fmt: off
@triton.jit
def _store_codes(
    p: Params, token: tl.tensor, index: tl.tensor, lane: tl.tensor, codes: tl.tensor,
    COUNT: tl.constexpr,
) -> None:
    """A row's scales of one byte. Where they go four to a word, the last word is padded."""
    # fmt: on
    scales, layout = p.scales, p.layout
    if layout == _SWIZZLED:
        start = (token & -_TILE_ROWS) * scales.outer + (token & 31) * 16 + (token >> 5 & 3) * 4
        step = tl.full((), 4 * _TILE_ROWS, tl.int64)
    elif layout == _PACKED:
        start, step = 4 * token * scales.outer, 4 * scales.inner
    else:
        start, step = token * scales.outer, tl.full((), 4, tl.int64)
    target = pointer(scales.data + start, tl.uint8) + (index >> 2) * step + (index & 3)
    wanted = index < tl.where(layout == 0, COUNT, (COUNT + 3) // 4 * 4)
    tl.store(target + lane, tl.where(index < COUNT, codes, 0).to(tl.uint8), wanted & (lane == 0))


# fmt: off
@triton.jit
def norm_quant_kernel(
    p: Params, T: tl.constexpr, QUANT: tl.constexpr, FNUZ: tl.constexpr, WIDTH: tl.constexpr,
    GROUPS: tl.constexpr, SPAN: tl.constexpr, PARTS: tl.constexpr, ARITHMETIC: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    # fmt: on
    FP4: tl.constexpr = QUANT == "mxfp4" or QUANT == "nvfp4"
    MICROSCALED: tl.constexpr = FP4 or QUANT == "mxfp8"
    STEP: tl.constexpr = SPAN // PARTS
    token, group = tl.program_id(0).to(tl.int64), tl.arange(0, GROUPS)[:, None]
    first = group * SPAN + tl.arange(0, STEP)[None, :]
    # A scale is stored from the first of its group's lanes. Addressed as a column, it would take
    # a trip through shared memory to some other thread.
    lane = tl.arange(0, STEP // 8)[None, :]
    pdl_wait(SM)
    if MICROSCALED:  # noqa: SIM102  (only the inner test is left for run time)
        if token >= p.tokens:  # a row that pads the swizzled scales
            _store_codes(p, token, group, lane, group * 0, WIDTH // SPAN)
            return

    columns, masks, values, addends = (), (), (), ()
    for part in tl.static_range(PARTS):
        column = first + part * STEP
        inside = column < WIDTH
        columns += (column,)
        masks += (inside,)
        values += (tl.load(row(p.x, T, token) + column, inside, 0.0),)
        adds = inside & (p.residual.data != 0)
        addends += (tl.load(row(p.residual, T, token) + column, adds, 0.0),)
    given = read_scale(p.scales.data if QUANT == "fp8-static" else p.global_scale)
    if p.float_weight:
        norm_weights = _read(vectors(p.weight, 0, tl.float32), columns, masks, SM)
    else:
        norm_weights = _read(vectors(p.weight, 0, T), columns, masks, SM)

    # The norm is (x * weight) * inverse_rms. Rounding keeps order, so the largest magnitude can be
    # found before the second factor is known, and one barrier serves both reductions.
    squares, magnitudes, weighted = 0.0, 0.0, ()
    sign = tl.where(p.residual.data != 0, 1.0, -1.0)  # only -0 can be added to -0 without a trace
    for part in tl.static_range(PARTS):
        added = tl.fma(widen(addends[part], SM), sign, widen(values[part], SM))
        tl.store(row(p.sum, T, token) + columns[part], added.to(T), masks[part] & (p.sum.data != 0))
        weighted += (added * norm_weights[part],)
        squares = added * added if part == 0 else tl.fma(added, added, squares)
        # As an integer, NaN is the largest magnitude. A maximum of floats passes over it.
        magnitude = bits_of(weighted[part]) & 0x7FFFFFFF if MICROSCALED else tl.abs(weighted[part])
        magnitudes = magnitude if part == 0 else tl.maximum(magnitudes, magnitude)
    if QUANT == "fp8-token":
        flat = tl.reshape(squares, (STEP,)), tl.reshape(magnitudes, (STEP,))
        squares, largest = tl.reduce(flat, 0, _sum_and_max)
    else:
        largest, squares = tl.max(magnitudes, 1, keep_dims=True), tl.sum(squares)
    if MICROSCALED:
        largest = quantise.float_of(largest)
    inverse_rms = tl.rsqrt(tl.fma(squares, 1 / WIDTH, p.epsilon))
    largest = (largest * inverse_rms).to(T).to(tl.float32)

    q = p.quantiser
    q = QuantiserParams(q[0], q[1], q[2], tl.full((), ARITHMETIC, tl.int32), q.power_of_two)
    if QUANT == "nvfp4":
        code, inverse = quantise.nvfp4_scale(largest, given, SM)
    elif MICROSCALED:
        code, inverse = quantise.mx_scale(largest, FP4)
    elif QUANT == "fp8-static":
        inverse = reciprocal(given, SM)
    else:
        scale, inverse = quantise.scale_for(q, largest, SM)
    pdl_launch_dependents(SM)

    for part in tl.static_range(PARTS):
        column, inside = columns[part], masks[part]
        norm = narrow(weighted[part] * inverse_rms, T, SM)
        tl.store(row(p.normed, T, token) + column, norm, inside & (p.normed.data != 0))
        norm, target = widen(norm, SM), row(p.quantised, tl.uint8, token) + column
        if MICROSCALED:  # A block that holds NaN becomes zeros.
            scaled = tl.where(largest == largest, norm * inverse, 0.0)
        if FP4:
            pair = (group * SPAN + part * STEP) // 2 + tl.arange(0, STEP // 2)[None, :]
            start = aligned(p.quantised.data, offset_of(p.quantised, tl.uint8, token), tl.uint8, 2)
            tl.store(start + pair, quantise.to_fp4(scaled), pair < WIDTH // 2)
        elif MICROSCALED:
            tl.store(target, quantise.to_fp8(scaled, q.fp8.limit, FNUZ, SM), inside)
        elif QUANT == "fp8-static":
            tl.store(target, quantise.to_fp8(norm * inverse, q.fp8.limit, FNUZ, SM), inside)
        elif QUANT != "none":
            tl.store(target, quantise.encode(q, norm, scale, inverse, FNUZ, SM), inside)

    if MICROSCALED:
        _store_codes(p, token, group, lane, code, WIDTH // SPAN)
    elif QUANT == "fp8-token":
        tl.store(entry(p.scales, tl.float32, token, 0), scale)
    elif GROUPS > 1:
        if p.layout == _PACKED:
            _store_codes(p, token, group, lane, bits_of(scale) >> 23, WIDTH // SPAN)
        else:
            place = entry(p.scales, tl.float32, token, group) + lane
            tl.store(place, scale, (group * SPAN < WIDTH) & (lane == 0))


def _choose(p: Params, gpu: Gpu) -> Choice:
    quant, block = SCALINGS[p.scaling], triton.next_power_of_2(p.width)
    span = quant.span or block
    groups = max(block // span, 4) if quant.span else 1  # a whole word of scales at least
    parts = min(_PARTS, span // 8)
    fnuz = bool(p.quantiser.fp8.fnuz) and quant != Quant.NONE
    fixed = element(p.fp16), quant.value, fnuz, p.width, groups, span, parts
    warps = min(max(block // (_PARTS * 256), 1), 32)
    own = p.quantiser.arithmetic
    others = _SWAP_AB if quant.group_size and own in _SWAP_AB else ()
    variant, *siblings = (Variant((*fixed, arithmetic), warps) for arithmetic in (own, *others))
    rows = p.tokens + (-p.tokens % SWIZZLE_ROWS if p.layout == _SWIZZLED.value else 0)
    return Choice(rows, variant, tuple(siblings))


KERNEL = Kernel(norm_quant_kernel, _choose)
