"""Where `decode_attention` has kernels, and which batches the hooks give it."""

ARCHITECTURE = "sm90"
# These are also in csrc/common/shapes.cuh.
MAX_TOKENS, MAX_HEADS = 128, 32
LATENT, ROPE = 512, 64
_VALUE_WIDTHS = (128, 256)
MAX_CONTEXT = 1 << 28  # The tiles of a whole batch are counted in int32.

HOOK_TOKENS = 64
# The hosts send short prompts down their decode path too.
_TOKENS_A_REQUEST = 8
# A column is one head of one token. Up to this many a request, our kernel keeps up with memory.
# With more, the hosts' kernels are quicker over many rows, so ours takes only a few passes. A dense
# request can have far more rows than a selection.
_NARROW_COLUMNS, _WIDE_DENSE_PASSES, _WIDE_SPARSE_PASSES = 16, 4, 16


def takes(*, tokens: int, requests: int, heads: int, sparse: bool) -> bool:
    """Whether the hooks take such a batch. A graph serves every length, so none is asked for."""
    if sparse:  # Each token has rows of its own.
        return 0 < tokens <= (HOOK_TOKENS if heads <= _NARROW_COLUMNS else _WIDE_SPARSE_PASSES)
    if not 0 < tokens <= min(HOOK_TOKENS, _TOKENS_A_REQUEST * requests):
        return False
    each = -(-tokens // requests)
    passes = requests * -(-each // (MAX_HEADS // heads))
    return each * heads <= _NARROW_COLUMNS or passes <= _WIDE_DENSE_PASSES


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
