"""Prefill's keys: each head's own part, then the RoPE part that all heads share."""

import triton
import triton.language as tl

from mlafuse.fusions.concat_k.launch import Params
from mlafuse.hardware import Gpu
from mlafuse.runtime.triton.launcher import Choice, Kernel, Variant
from mlafuse.runtime.triton.memory import divide, offset_of, pdl_wait, row, vectors

_VECTORS = tl.constexpr(512)  # of eight values, that a program copies


@triton.jit
def concat_k_kernel(p: Params, NOPE: tl.constexpr, ROPE: tl.constexpr, SM: tl.constexpr) -> None:
    EACH: tl.constexpr = (NOPE + ROPE) // 8
    token, part = divide(tl.program_id(0), tl.cdiv(p.heads * EACH, _VECTORS))
    index, lane = part * _VECTORS + tl.arange(0, _VECTORS)[:, None], tl.arange(0, 8)[None, :]
    head, column = index // EACH, index % EACH * 8
    # One load serves both tensors. A choice between pointers would hide their alignment.
    shared = p.rope.data - p.nope.data + offset_of(p.rope, tl.int16, token) - 2 * NOPE
    offset = tl.where(column < NOPE, offset_of(p.nope, tl.int16, token, head), shared)
    source = vectors(p.nope.data, offset + 2 * column, tl.int16)
    pdl_wait(SM)
    values = tl.load(source + lane, head < p.heads)
    tl.store(row(p.out, tl.int16, token) + index * 8 + lane, values, head < p.heads)


def _choose(p: Params, gpu: Gpu) -> Choice:
    parts = triton.cdiv(p.heads * (p.nope_width + p.rope_width) // 8, _VECTORS.value)
    return Choice(p.tokens * parts, Variant((p.nope_width, p.rope_width), 4))


KERNEL = Kernel(concat_k_kernel, _choose)
