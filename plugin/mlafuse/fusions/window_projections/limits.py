"""Where `input_projections` and `window_query` have kernels."""

from collections.abc import Sequence

from mlafuse.formats import indexer
from mlafuse.formats.cache import V4_LATENT, V4_ROPE

# These are also in csrc.
ARCHITECTURE = "sm90"
MAX_TOKENS = 32
HEAD_WIDTH = V4_LATENT + V4_ROPE
Q_LATENTS = (1024, 1536)  # V4-Flash's and V4-Pro's
_BLOCK_ROWS = 32  # the most that a block of the input projections takes
_STEP_COLUMNS, _MAX_STEPS = 1024, 32  # of FP8 weights. A warp keeps one step's scale in each lane.
_CLUSTER_INDEX_HEADS = HEAD_WIDTH // indexer.WIDTH


def _platform_refusal(architecture: str, dtype: str) -> str | None:
    if architecture != ARCHITECTURE:
        return f"the fused V4 projections exist for {ARCHITECTURE} alone, not {architecture}"
    if dtype != "bfloat16":
        return f"the fused V4 projections need bfloat16, got {dtype}"
    return None


def input_refusal(
    *, architecture: str, dtype: str, hidden: int, widths: Sequence[int]
) -> str | None:
    """Why there is no kernel for projections of `hidden` values to each of `widths`."""
    if against := _platform_refusal(architecture, dtype):
        return against
    if hidden % _STEP_COLUMNS or not 0 < hidden <= _MAX_STEPS * _STEP_COLUMNS:
        return (
            f"the fused V4 projections need a hidden size that is a multiple of {_STEP_COLUMNS}, "
            f"up to {_MAX_STEPS * _STEP_COLUMNS}, got {hidden}"
        )
    if any(width % _BLOCK_ROWS for width in widths):
        return (
            f"the fused V4 projections need outputs in multiples of {_BLOCK_ROWS}, "
            f"got {list(widths)}"
        )
    return None


def query_refusal(*, architecture: str, dtype: str, q_latent: int, index_heads: int) -> str | None:
    """Why there is no kernel for such a query. A layer without an indexer has no `index_heads`."""
    if against := _platform_refusal(architecture, dtype):
        return against
    if q_latent not in Q_LATENTS:
        wanted = " or ".join(map(str, Q_LATENTS))
        return f"the fused V4 projections need a q latent of {wanted}, got {q_latent}"
    if index_heads % _CLUSTER_INDEX_HEADS:
        return (
            f"the fused V4 projections need a multiple of {_CLUSTER_INDEX_HEADS} indexer heads, "
            f"got {index_heads}"
        )
    return None
