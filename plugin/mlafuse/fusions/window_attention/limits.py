"""Where `window_attention` has kernels."""

from mlafuse.formats.cache import V4_LATENT, V4_ROPE

ARCHITECTURE = "sm90"
MAX_TOKENS, MAX_HEADS = 64, 32  # These are also in csrc/window_attention/window_attention.cu.
WIDTH = V4_LATENT + V4_ROPE
MAX_INDICES = 1 << 28  # of a token in one cache. Both caches' rows are counted in int32.


def refusal(*, architecture: str, dtype: str, heads: int, width: int, rope: int) -> str | None:
    """Why there is no kernel for such a layer."""
    if architecture != ARCHITECTURE:
        return f"the fused window attention exists for {ARCHITECTURE} alone, not {architecture}"
    if dtype != "bfloat16":
        return f"the fused window attention needs bfloat16, got {dtype}"
    if heads > MAX_HEADS:
        return f"the fused window attention takes up to {MAX_HEADS} heads a rank, not {heads}"
    if (width, rope) != (WIDTH, V4_ROPE):
        return (
            f"the fused window attention needs heads of {WIDTH} with RoPE in {V4_ROPE}, "
            f"got {width} and {rope}"
        )
    return None
