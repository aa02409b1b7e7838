"""Where `grouped_output` has kernels."""

from mlafuse.formats import Quant
from mlafuse.formats.cache import V4_LATENT, V4_ROPE
from mlafuse.formats.projections import BLOCK
from mlafuse.fusions.linear import limits as linear_limits

# They are built on `linear`'s product, and `linear` takes their result.
ARCHITECTURE, MAX_TOKENS = linear_limits.ARCHITECTURE, linear_limits.MAX_TOKENS
QUANT = Quant.FP8_GROUP128
_WIDTHS = V4_LATENT + V4_ROPE, V4_ROPE
# Two blocks share a group's heads, and each loads the weights of up to four ahead.
_GROUP_HEADS = (2, 4, 6, 8)


def refusal(
    *, architecture: str, dtype: str, group_heads: int, width: int, rope: int, rank: int
) -> str | None:
    """Why there is no kernel for groups of so many heads, each of which makes `rank` values."""
    if architecture != ARCHITECTURE:
        return f"the fused wo_a exists for {ARCHITECTURE} alone, not {architecture}"
    if dtype != "bfloat16":
        return f"the fused wo_a needs bfloat16, got {dtype}"
    if (width, rope) != _WIDTHS:
        return (
            f"the fused wo_a needs heads of {_WIDTHS[0]} with RoPE in {_WIDTHS[1]}, "
            f"got {width} and {rope}"
        )
    if group_heads not in _GROUP_HEADS:
        sizes = ", ".join(map(str, _GROUP_HEADS))
        return f"the fused wo_a takes groups of {sizes} heads, not {group_heads}"
    if rank % BLOCK:
        return f"the fused wo_a needs a multiple of {BLOCK} outputs a group, got {rank}"
    return None
