"""The widths of DeepSeek-V4's attention."""

from dataclasses import dataclass


@dataclass(frozen=True)
class WindowedShape:
    """One rank's share of a layer, under the names of the model's config.

    All heads share one row of `head_dim`, which is both key and value and ends in its RoPE part.
    A token attends to the last `sliding_window` rows, and to rows that each pool `compress_ratio`
    tokens. The heads' outputs are projected in `o_groups` groups, each to `o_lora_rank`.
    """

    num_heads: int
    q_lora_rank: int
    head_dim: int
    qk_rope_head_dim: int
    sliding_window: int
    compress_ratio: int  # 1 in a layer without pooled rows
    o_groups: int
    o_lora_rank: int
