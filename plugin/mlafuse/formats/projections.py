"""Where `decode_prologue`, which fuses the projections, has kernels, and where they win."""

from mlafuse.formats.activation import Quant
from mlafuse.formats.shape import MlaShape

ARCHITECTURE = "sm90"
MAX_TOKENS = 32
INDEX_HEADS_MULTIPLE = 8  # A block takes this many rows of the indexer's key projection.
BLOCK = 128  # rows, and columns, of block-FP8 weights that share a scale
QUANTS = (Quant.FP8_GROUP128, Quant.FP8_TOKEN, Quant.NONE)

# hidden_size, q_lora_rank, kv_lora_rank, qk_nope_head_dim and qk_rope_head_dim, as in
# csrc/projections. Each has the heads a rank with which it is no slower than separate launches.
_HEADS = {
    (7168, 1536, 512, 128, 64): range(4, 129),  # DeepSeek-V3, Kimi-K2
    (6144, 2048, 512, 192, 64): range(4, 65),  # GLM-5
    (2048, 768, 512, 192, 64): range(5, 21),  # GLM-4.7-Flash
}


def _widths(hidden: int, shape: MlaShape) -> tuple[int, int, int, int, int]:
    latents = shape.q_lora_rank or 0, shape.kv_lora_rank
    return hidden, *latents, shape.qk_nope_head_dim, shape.qk_rope_head_dim


def kernel_refusal(
    architecture: str, dtype: str, hidden: int, shape: MlaShape, quants: tuple[Quant, Quant]
) -> str | None:
    """Why there is no kernel for such a layer. `quants` are the A and `q_b` projections' inputs."""
    if architecture != ARCHITECTURE:
        return f"the fused projections exist for {ARCHITECTURE} alone, not {architecture}"
    if dtype != "bfloat16":
        return f"the fused projections need bfloat16, got {dtype}"
    for quant in quants:
        if quant not in QUANTS:
            return f"the fused projections take {', '.join(QUANTS)}, not {quant}"
    if (widths := _widths(hidden, shape)) not in _HEADS:
        return (
            "the fused projections need hidden, q latent, kv latent, nope and RoPE widths of "
            f"{' or '.join(map(str, _HEADS))}, got {widths}"
        )
    return None


def refusal(
    architecture: str, dtype: str, hidden: int, shape: MlaShape, quants: tuple[Quant, Quant]
) -> str | None:
    """Why batches of up to MAX_TOKENS should not take `decode_prologue` in such a layer."""
    if against := kernel_refusal(architecture, dtype, hidden, shape, quants):
        return against
    heads = _HEADS[_widths(hidden, shape)]
    if shape.num_heads not in heads:
        return (
            f"the fused projections are for {heads[0]} to {heads[-1]} heads a rank, "
            f"not {shape.num_heads}"
        )
    return None
