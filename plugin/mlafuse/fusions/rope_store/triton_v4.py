"""DeepSeek-V4's cache row in Triton, as in csrc/rope_store/v4_row.cuh."""

import triton
import triton.language as tl

from mlafuse.formats import cache as layouts
from mlafuse.fusions.rope_store.launch import Keys
from mlafuse.runtime.triton import quantise
from mlafuse.runtime.triton.memory import divide, row, vectors

_LATENT, _ROPE = tl.constexpr(layouts.V4_LATENT), tl.constexpr(layouts.V4_ROPE)
_TILE, _SCALE_BYTES = tl.constexpr(layouts.V4_TILE), tl.constexpr(layouts.V4_SCALE_BYTES)
_VALUE_BYTES = tl.constexpr(layouts.V4_VALUE_BYTES)


# fmt: off
@triton.jit
def write_v4_rows(
    keys: Keys, token: tl.tensor, slot: tl.tensor, target: tl.tensor, stored: tl.tensor,
    T: tl.constexpr, FNUZ: tl.constexpr, SM: tl.constexpr,
) -> None:
    # fmt: on
    """Takes columns: the tokens, their slots, their rows' offsets, and whether they are stored."""
    TOKENS: tl.constexpr = token.shape[0]
    cache, q, base = keys.cache, keys.cache.quantiser, keys.cache.rows.data
    # The latent is read as eight tiles, of which the last is masked.
    column, in_rope = tl.arange(0, _SCALE_BYTES * _TILE)[None, :], tl.arange(0, _ROPE)[None, :]
    inside = stored & (column < _LATENT)
    latent = tl.load(row(keys.latent, T, token) + column, inside, 0.0)
    rope = tl.load(row(keys.rope, T, token) + in_rope, stored, 0.0)

    tiles = tl.reshape(latent.to(tl.float32), (TOKENS, _SCALE_BYTES, _TILE))
    largest = tl.maximum(tl.max(tl.abs(tiles), 2), q.magnitude_floor)
    exponents, inverses = quantise.mx_scale(largest, False)
    if FNUZ:  # e4m3fnuz has half the range, and so twice the scale.
        exponents, inverses = exponents + 1, inverses * 0.5
    codes = quantise.to_fp8(tiles * inverses[:, :, None], q.fp8.limit, FNUZ, SM)
    tl.store(vectors(base, target, tl.uint8) + column, tl.reshape(codes, latent.shape), inside)
    if not T.is_bf16():
        rope = rope.to(tl.float32).to(tl.bfloat16)
    tl.store(vectors(base, target + _LATENT, tl.bfloat16) + in_rope, rope, stored)

    own_slot, _ = divide(slot, cache.ranks)
    _, in_page = divide(own_slot, cache.block_size)
    after_values = target + (cache.block_size - in_page).to(tl.int64) * _VALUE_BYTES
    scales = vectors(base, after_values + in_page.to(tl.int64) * _SCALE_BYTES, tl.uint8)
    tile = tl.arange(0, _SCALE_BYTES)[None, :]
    tl.store(scales + tile, tl.where(tile < _LATENT // _TILE, exponents, 0).to(tl.uint8), stored)
