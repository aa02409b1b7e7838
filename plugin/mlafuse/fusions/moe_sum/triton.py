"""The sum of a token's routed experts, times the routed scale, plus the shared expert's output."""

import triton
import triton.language as tl

from mlafuse.fusions.moe_sum.launch import Params
from mlafuse.hardware import Gpu
from mlafuse.runtime.triton.launcher import Choice, Kernel, Variant, element
from mlafuse.runtime.triton.memory import divide, pdl_launch_dependents, pdl_wait, row
from mlafuse.runtime.triton.quantise import narrow, widen

_VECTORS = tl.constexpr(128)  # of eight values, that a program makes


@triton.jit
def moe_sum_kernel(p: Params, TOP_K: tl.constexpr, T: tl.constexpr, SM: tl.constexpr) -> None:
    token, part = divide(tl.program_id(0), tl.cdiv(p.width, 8 * _VECTORS))
    first = (part * _VECTORS + tl.arange(0, _VECTORS)[:, None]) * 8
    column, inside = first + tl.arange(0, 8)[None, :], first < p.width
    pdl_wait(SM)
    shared = tl.load(row(p.shared, T, token) + column, inside & (p.shared.data != 0), 0.0)
    total = tl.zeros((_VECTORS, 8), tl.float32)
    for expert in tl.static_range(TOP_K):
        total += widen(tl.load(row(p.routed, T, token, expert) + column, inside, 0.0), SM)
    total = total * p.scale + widen(shared, SM)
    pdl_launch_dependents(SM)
    tl.store(row(p.out, T, token) + column, narrow(total, T, SM), inside)


def _choose(p: Params, gpu: Gpu) -> Choice:
    parts = triton.cdiv(p.width, 8 * _VECTORS.value)
    return Choice(p.tokens * parts, Variant((p.top_k, element(p.fp16)), 4))


KERNEL = Kernel(moe_sum_kernel, _choose)
