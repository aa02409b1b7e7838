"""Where `sparse_attention` has kernels, which batches the hooks give it, and how it splits them."""

from mlafuse.formats import CacheLayout
from mlafuse.fusions.attention.limits import ARCHITECTURE, LATENT, MAX_HEADS, ROPE

# These are also in csrc.
MAX_SELECTION, MAX_SLOTS = 2048, 1 << 24
STEP_ROWS, RUN_ROWS, _COLUMNS, _MAX_BAND_TOKENS = 64, 64, 64, 8
LAYOUTS = (CacheLayout.PLAIN, CacheLayout.DS_MLA)

_MAX_CHUNK_TOKENS = 8192  # whose merged selections take up to 64 MiB
# The 16-bit copy of an FP8 cache's rows takes up to 144 MiB. With more rows a token, making it
# would cost more than it saves.
_MAX_COPIED_ROWS, _COPIED_ROWS_A_TOKEN = 1 << 17, 32
# A band is one block's work. With fewer tokens most SMs idle, and the hosts split a token's rows.
HOOK_TOKENS = 128
_DRAFT_TOKENS = 8  # the most that speculation gives a request


def takes(*, tokens: int, requests: int, longest: int) -> bool:
    """Whether the hooks take a batch whose `longest` request has that many tokens in it.

    Only the tokens of one request share rows, so a batch of mostly decodes stays with the host.
    """
    return tokens >= max(HOOK_TOKENS, 2 * requests) and longest > _DRAFT_TOKENS


def chunk_tokens(tokens: int) -> int:
    """How many tokens one round of launches takes."""
    return -(-tokens // -(-tokens // _MAX_CHUNK_TOKENS))


def copied_runs(tokens: int) -> int:
    """For how many runs of slots the 16-bit copy of an FP8 cache has room."""
    return -(-min(tokens * _COPIED_ROWS_A_TOKEN, _MAX_COPIED_ROWS) // RUN_ROWS)


def largest_band(heads: int) -> int:
    """The most tokens that attend together."""
    return min(_MAX_BAND_TOKENS, _COLUMNS // heads)


def band_tokens(*, tokens: int, requests: int, heads: int, sms: int) -> int:
    """The smallest band that needs no more waves of blocks than the largest: it has fewer rows."""

    def waves(size: int) -> int:
        return -(-(-(-tokens // size) + max(requests - 1, 0)) // sms)

    return min(range(1, largest_band(heads) + 1), key=waves)


def refusal(
    *, architecture: str, dtype: str, heads: int, latent: int, rope: int, layout: str
) -> str | None:
    """Why there is no kernel for such a layer."""
    name = "the fused sparse attention"
    if architecture != ARCHITECTURE:
        return f"{name} exists for {ARCHITECTURE} alone, not {architecture}"
    if dtype != "bfloat16":
        return f"{name} needs bfloat16, got {dtype}"
    if heads > MAX_HEADS:
        return f"{name} takes up to {MAX_HEADS} heads a rank, not {heads}"
    if (latent, rope) != (LATENT, ROPE):
        return (
            f"{name} needs latent and RoPE widths of {LATENT} and {ROPE}, got {latent} and {rope}"
        )
    if layout not in LAYOUTS:
        return f"{name} reads the {' and '.join(LAYOUTS)} cache layouts, not {layout}"
    return None
