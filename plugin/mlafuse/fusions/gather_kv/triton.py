"""Widens the live rows of an FP8 cache into the same slots of a 16-bit one.

How many rows are live is read on the device, so the grid is fixed and strides over them.
"""

import triton
import triton.language as tl

from mlafuse.fusions.gather_kv.launch import Params
from mlafuse.hardware import Gpu
from mlafuse.runtime.structs import Indices, View
from mlafuse.runtime.triton.launcher import Choice, Kernel, Variant, element
from mlafuse.runtime.triton.memory import divide, entry, lookup, pdl_wait, row
from mlafuse.runtime.triton.quantise import from_fp8

_PROGRAMS, _TEAMS = 768, 8
_ROWS, _STEP = tl.constexpr(4 * _TEAMS), tl.constexpr(64)
_IN_FLIGHT = tl.constexpr(9)  # steps, which make a row of 576


@triton.jit
def _locate(
    table: View, starts: Indices, index: tl.tensor, table_width: tl.tensor, page_size: tl.tensor
) -> tl.tensor:
    """The page and row of live tokens. The page is -1 where the table names none."""
    request, span = tl.zeros(index.shape, tl.int32), starts.length - 1
    while span > 1:
        middle = request + span // 2
        request = tl.where(lookup(starts, middle) <= index, middle, request)
        span -= span // 2
    number, offset = divide(index - lookup(starts, request), page_size)
    source = entry(table, tl.int32, request, number)
    return tl.load(source, (number >= 0) & (number < table_width), -1), offset


# fmt: off
@triton.jit
def _widen(
    source: tl.tensor, target: tl.tensor, inside: tl.tensor,
    WIDTH: tl.constexpr, FNUZ: tl.constexpr, SM: tl.constexpr,
) -> None:
    # fmt: on
    STEPS: tl.constexpr = min((WIDTH + _STEP - 1) // _STEP, _IN_FLIGHT)
    column, codes = tl.arange(0, _STEP)[None, :], ()
    for step in tl.static_range(STEPS):
        at = column + step * _STEP
        codes += (tl.load(source + at, inside & (at < WIDTH)),)
    for step in tl.static_range(STEPS):
        at, values = column + step * _STEP, from_fp8(codes[step], FNUZ, SM)
        tl.store(target + at, values.to(target.dtype.element_ty), inside & (at < WIDTH))


@triton.jit
def gather_kv_kernel(
    p: Params, T: tl.constexpr, FNUZ: tl.constexpr, WIDTH: tl.constexpr, SM: tl.constexpr
) -> None:
    pdl_wait(SM)
    capacity, live = p.pages.to(tl.int64) * p.page_size, lookup(p.starts, p.starts.length - 1)
    count, first = tl.minimum(live, capacity), tl.program_id(0).to(tl.int64) * _ROWS
    while first < count:
        index = first + tl.arange(0, _ROWS)
        # Requests that share a prefix name its rows again and again. Then the whole cache is less.
        if live >= capacity:
            page, offset = divide(index, p.page_size)
        else:
            page, offset = _locate(p.table, p.starts, index, p.table_width, p.page_size)
        inside = (index < count) & (page >= 0) & (page < p.pages)
        page, offset, inside = page[:, None], offset[:, None], inside[:, None]
        source, target = row(p.cache, tl.uint8, page, offset), row(p.out, T, page, offset)
        for start in tl.static_range(0, WIDTH, _IN_FLIGHT * _STEP):
            _widen(source + start, target + start, inside, WIDTH - start, FNUZ, SM)
        first += tl.num_programs(0) * _ROWS


def _choose(p: Params, gpu: Gpu) -> Choice:
    most = (p.starts.length - 1) * p.table_width * p.page_size
    programs = min(triton.cdiv(most, _ROWS.value), _PROGRAMS)
    return Choice(programs, Variant((element(p.fp16), bool(p.fnuz), p.width), _TEAMS))


KERNEL = Kernel(gather_kv_kernel, _choose)
