"""SiLU of a row's first half times its second half, quantised to FP8 in groups of 128."""

import triton
import triton.language as tl

from mlafuse.fusions.silu_quant.launch import Params
from mlafuse.fusions.silu_quant.spec import GROUP
from mlafuse.hardware import Gpu
from mlafuse.runtime.triton.launcher import Choice, Kernel, Variant, element
from mlafuse.runtime.triton.memory import entry, pdl_launch_dependents, pdl_wait, row
from mlafuse.runtime.triton.quantise import encode, fast_reciprocal, rounded, scale_for, widen

_GROUP = tl.constexpr(GROUP)
_GROUPS = tl.constexpr(16)  # that a program takes, whichever rows they are in


@triton.jit
def silu_quant_kernel(
    p: Params, WIDTH: tl.constexpr, T: tl.constexpr, FNUZ: tl.constexpr, SM: tl.constexpr
) -> None:
    index = tl.program_id(0) * _GROUPS + tl.arange(0, _GROUPS)[:, None]
    line, group = index // (WIDTH // _GROUP), index % (WIDTH // _GROUP)
    column, inside = group * _GROUP + tl.arange(0, _GROUP)[None, :], line < p.rows
    source = row(p.x, T, line) + column
    pdl_wait(SM)
    gate = widen(tl.load(source, inside, 0.0), SM)
    up = widen(tl.load(source + WIDTH, inside, 0.0), SM)
    # SiLU and the product are each rounded to T, as they are between separate kernels.
    silu = rounded(gate * fast_reciprocal(1.0 + tl.exp(gate * -1.0), SM), T, SM)
    x = rounded(silu * up, T, SM)
    magnitude = tl.max(tl.where(x == x, tl.abs(x), 0.0), 1, keep_dims=True)
    scale, inverse = scale_for(p.quantiser, magnitude, SM)
    codes = encode(p.quantiser, x, scale, inverse, FNUZ, SM)
    pdl_launch_dependents(SM)
    tl.store(row(p.quantised, tl.uint8, line) + column, codes, inside)
    tl.store(entry(p.scales, tl.float32, line, group), scale, inside)


def _choose(p: Params, gpu: Gpu) -> Choice:
    programs = triton.cdiv(p.rows * (p.width // GROUP), _GROUPS.value)
    return Choice(programs, Variant((p.width, element(p.fp16), bool(p.quantiser.fp8.fnuz)), 4))


KERNEL = Kernel(silu_quant_kernel, _choose)
