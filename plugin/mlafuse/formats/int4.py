"""INT4 experts as both hosts repack them, and where `int4_moe_block` has kernels."""

from mlafuse.formats import moe

GROUP = 32  # inputs that share a scale
TILE_OUTPUTS, TILE_INPUTS = 64, 16
ZERO = 8  # the nibble of a weight of 0
# What the adapters call such experts, whether Marlin or Humming multiplies them.
TILED_EXPERTS = "INT4 experts in Marlin's tiles"

# These are also in csrc.
MAX_TOKENS = 32
_HIDDEN_STEP, _MIN_HIDDEN, _MAX_HIDDEN = 1024, 2048, 7168


def kernel_refusal(*, architecture: str, dtype: str, hidden: int, width: int) -> str | None:
    """Why there is no kernel for such experts. `width` is this rank's intermediate size."""
    name = "the fused INT4 experts"
    if architecture != moe.ARCHITECTURE:
        return f"{name} exist for {moe.ARCHITECTURE} alone, not {architecture}"
    if dtype != "bfloat16":
        return f"{name} need bfloat16, got {dtype}"
    if hidden % _HIDDEN_STEP or not _MIN_HIDDEN <= hidden <= _MAX_HIDDEN:
        wanted = f"a multiple of {_HIDDEN_STEP}, from {_MIN_HIDDEN} to {_MAX_HIDDEN}"
        return f"{name} need a hidden size that is {wanted}, got {hidden}"
    if width % TILE_OUTPUTS or not width:
        return f"{name} need a width a rank that is a multiple of {TILE_OUTPUTS}, got {width}"
    return None
