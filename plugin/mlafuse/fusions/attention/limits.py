"""Where `decode_attention` has kernels, and which batches the hooks give it."""

ARCHITECTURE = "sm90"
# These are also in csrc/common/shapes.cuh.
MAX_TOKENS, MAX_HEADS = 128, 32
LATENT, ROPE = 512, 64
_VALUE_WIDTHS = (128, 256)
MAX_CONTEXT = 1 << 28  # The tiles of a whole batch are counted in int32.

# The hosts send short prompts down their decode path too. Our kernel passes over a request's rows
# once for each 32 of its heads and tokens, and theirs once for each 64 or more.
HOOK_TOKENS, HOOK_TOKENS_A_REQUEST = 64, 8


def takes(*, tokens: int, requests: int) -> bool:
    """Whether the hooks take such a batch. In sparse attention each token is a request."""
    return 0 < tokens <= min(HOOK_TOKENS, HOOK_TOKENS_A_REQUEST * requests)


def refusal(
    *, architecture: str, dtype: str, heads: int, latent: int, rope: int, value: int
) -> str | None:
    """Why there is no kernel for such a layer."""
    if architecture != ARCHITECTURE:
        return f"the fused attention exists for {ARCHITECTURE} alone, not {architecture}"
    if dtype != "bfloat16":
        return f"the fused attention needs bfloat16, got {dtype}"
    if heads > MAX_HEADS:
        return f"the fused attention takes up to {MAX_HEADS} heads a rank, not {heads}"
    if (latent, rope) != (LATENT, ROPE) or value not in _VALUE_WIDTHS:
        return (
            f"the fused attention needs latent, RoPE and value widths of {LATENT}, {ROPE} and "
            f"{' or '.join(map(str, _VALUE_WIDTHS))}, got {latent}, {rope} and {value}"
        )
    return None
