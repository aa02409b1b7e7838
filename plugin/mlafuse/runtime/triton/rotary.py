"""RoPE, as in csrc/common/rotary.cuh.

A head is read as two matrices of half its width. In either style, the same eight columns of both
hold eight whole pairs, so no value leaves its thread.
"""

import triton
import triton.language as tl

from mlafuse.runtime.structs import RotaryParams
from mlafuse.runtime.triton.memory import lookup, row


@triton.jit
def halves(rotary: RotaryParams, pair: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """The columns of the two matrices."""
    first = pair // 8 * (2 - rotary.neox) * 8 + pair % 8
    return first, first + 8 * tl.where(rotary.neox != 0, WIDTH // 16, 1)


@triton.jit
def angles(
    rotary: RotaryParams, token: tl.tensor, pair: tl.tensor, T: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Cosines and sines in float32, for a vector of tokens. Padding rows may hold any position."""
    position = tl.minimum(tl.maximum(lookup(rotary.positions, token), 0), rotary.rows - 1)[:, None]
    inside = pair < WIDTH // 2
    if rotary.float_table:
        floats = row(rotary.table, tl.float32, position) + pair
        cos, sin = tl.load(floats, inside, 0.0), tl.load(floats + WIDTH // 2, inside, 0.0)
    else:
        source = row(rotary.table, T, position) + pair
        cosines, sines = tl.load(source, inside, 0.0), tl.load(source + WIDTH // 2, inside, 0.0)
        cos, sin = cosines.to(tl.float32), sines.to(tl.float32)
    return cos, sin


@triton.jit
def _separate(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """The even and the odd values."""
    both = tl.reshape(tl.join(first, second), (first.shape[0], first.shape[1] // 8, 8, 2))
    return tl.split(tl.reshape(tl.permute(both, (0, 1, 3, 2)), (first.shape[0], first.shape[1], 2)))


@triton.jit
def _interleave(even: tl.tensor, odd: tl.tensor) -> tl.tensor:
    both = tl.reshape(tl.join(even, odd), (even.shape[0], even.shape[1] // 8, 2, 8))
    return tl.split(tl.reshape(tl.permute(both, (0, 1, 3, 2)), (even.shape[0], even.shape[1], 2)))


@triton.jit
def rotate(
    rotary: RotaryParams, first: tl.tensor, second: tl.tensor, cos: tl.tensor, sin: tl.tensor
) -> tl.tensor:
    """Both matrices, turned. All are float32."""
    if rotary.neox:
        first, second = first * cos - second * sin, second * cos + first * sin
    else:
        a, b = _separate(first, second)
        first, second = _interleave(a * cos - b * sin, b * cos + a * sin)
    return first, second
