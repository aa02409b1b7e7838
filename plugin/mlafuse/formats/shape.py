"""The widths of an MLA layer, and which of them the kernels take."""

from dataclasses import dataclass

# Kernels move this many values at a time.
VECTOR = 8
MAX_NORM_WIDTH = 16384
MAX_LATENT_WIDTH = 512
MAX_ROPE_WIDTH = 256


@dataclass(frozen=True)
class MlaShape:
    """One rank's share of an MLA layer, under the names of the model's config."""

    num_heads: int
    q_lora_rank: int | None
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int

    def refusal(self) -> str | None:
        """Why the RoPE, store and key kernels cannot take these widths."""
        return (
            width_refusal("kv_lora_rank", self.kv_lora_rank, VECTOR, MAX_LATENT_WIDTH)
            or width_refusal("qk_nope_head_dim", self.qk_nope_head_dim, VECTOR, MAX_LATENT_WIDTH)
            or width_refusal("v_head_dim", self.v_head_dim, VECTOR, MAX_LATENT_WIDTH)
            or rope_refusal("qk_rope_head_dim", self.qk_rope_head_dim)
        )


def width_refusal(name: str, width: int, multiple: int, limit: int) -> str | None:
    """Why `width` is no positive multiple of `multiple` up to `limit`."""
    if width % multiple or not 0 < width <= limit:
        return (
            f"{name}: expected a width that is a multiple of {multiple} up to {limit}, got {width}"
        )
    return None


def rope_refusal(name: str, width: int) -> str | None:
    """Why `width` is no RoPE width. Each half must be whole vectors; 0 means no RoPE."""
    return width_refusal(name, width, 2 * VECTOR, MAX_ROPE_WIDTH) if width else None


def norm_refusal(name: str, width: int, group_size: int | None) -> str | None:
    """Why `norm_quant` cannot take rows of `width`."""
    return width_refusal(name, width, group_size or VECTOR, MAX_NORM_WIDTH)
