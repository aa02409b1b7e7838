"""The shapes at which `int4_moe_block` and `mxfp4_moe_block` have kernels."""

from mlafuse.formats import moe

# These are also in csrc.
_HIDDEN_STEP, _MIN_HIDDEN, _MAX_HIDDEN = 1024, 2048, 7168
# A width is whole tiles of the experts, and whole blocks of a shared one in FP8.
INT4_WIDTH_STEP, MXFP4_WIDTH_STEP = 64, moe.BLOCK


def kernel_refusal(
    *, architecture: str, dtype: str, hidden: int, width: int, width_step: int
) -> str | None:
    """Why there is no kernel for such experts. `width` is this rank's intermediate size."""
    name = "the fused 4-bit experts"
    if architecture != moe.ARCHITECTURE:
        return f"{name} exist for {moe.ARCHITECTURE} alone, not {architecture}"
    if dtype != "bfloat16":
        return f"{name} need bfloat16, got {dtype}"
    if hidden % _HIDDEN_STEP or not _MIN_HIDDEN <= hidden <= _MAX_HIDDEN:
        wanted = f"a multiple of {_HIDDEN_STEP}, from {_MIN_HIDDEN} to {_MAX_HIDDEN}"
        return f"{name} need a hidden size that is {wanted}, got {hidden}"
    if width % width_step or not width:
        return f"{name} need a width a rank that is a multiple of {width_step}, got {width}"
    return None
