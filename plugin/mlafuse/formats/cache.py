"""The layouts of an MLA KV cache."""

from enum import StrEnum
from typing import NamedTuple

# In the scaled layout, this many latent values share one float32 scale.
TILE = 128
_SCALED_WIDTHS = (512, 64)

# DeepSeek-V4's widths. V4_TILE latent values share a scale of one byte.
V4_LATENT, V4_ROPE, V4_TILE = 448, 64, 64
V4_VALUE_BYTES = V4_LATENT + 2 * V4_ROPE  # FP8 latent, bfloat16 RoPE
V4_SCALE_BYTES = V4_LATENT // V4_TILE + 1  # The last byte is padding.
V4_MAGNITUDE_FLOOR = 1e-4


class CacheLayout(StrEnum):
    """A row layout that mlafuse writes. docs/ops.md shows the bytes."""

    PLAIN = "16-bit"  # latent, RoPE, in the model's dtype
    FP8 = "fp8"  # latent, RoPE, as FP8 after division by one scale
    DS_MLA = "fp8_ds_mla"  # FP8 latent, a float32 scale a tile, bfloat16 RoPE

    def row_bytes(self, latent: int, rope: int) -> int:
        """Bytes a token takes in one layer."""
        if self == CacheLayout.DS_MLA:
            return latent + 4 * (latent // TILE) + 2 * rope
        return (latent + rope) * (2 if self == CacheLayout.PLAIN else 1)

    def refusal(self, latent: int, rope: int) -> str | None:
        """Why this layout cannot hold these widths."""
        width, rope_width = _SCALED_WIDTHS
        if self == CacheLayout.DS_MLA and (latent != width or rope not in (0, rope_width)):
            return (
                f"{self} needs a latent width of {width} and a RoPE width of {rope_width} or 0, "
                f"got {latent} and {rope}"
            )
        return None


class PageLayout(StrEnum):
    """A layout that splits a token's bytes across its page. Ops for MLA's rows refuse one."""

    DS_V4 = "fp8_ds_v4"  # all tokens' values, then all tokens' UE8M0 scales

    def row_bytes(self, latent: int, rope: int) -> int:
        """Bytes a token takes in one layer, without the padding after its page."""
        return V4_VALUE_BYTES + V4_SCALE_BYTES

    def page_stride_bytes(self, block_size: int) -> int:
        """A page with the hosts' padding, which makes it a whole number of rows of values."""
        return (block_size + -(-block_size * V4_SCALE_BYTES // V4_VALUE_BYTES)) * V4_VALUE_BYTES

    def refusal(self, latent: int, rope: int) -> str | None:
        """Why this layout cannot hold these widths."""
        if (latent, rope) != (V4_LATENT, V4_ROPE):
            return (
                f"{self} needs a latent width of {V4_LATENT} and a RoPE width of {V4_ROPE}, "
                f"got {latent} and {rope}"
            )
        return None


class Ownership(NamedTuple):
    """Which slots a cache holds: from `reserved` up, those with `slot % ranks == rank`.

    Such a slot lies in row `slot // ranks`.
    """

    reserved: int = 0
    ranks: int = 1
    rank: int = 0
