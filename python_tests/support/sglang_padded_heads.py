"""The engines of the tests pad DeepSeek-V4's heads as those of the benchmark do."""

from whole_step.sglang_heads import pad_as_a_rank

__all__ = ["pad_as_a_rank"]
