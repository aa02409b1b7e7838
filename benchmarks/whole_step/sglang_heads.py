"""Lets one GPU stand for a rank of DeepSeek-V4 in SGLang."""

from collections.abc import Callable
from typing import Any


def pad_as_a_rank() -> None:
    """Have attention pad its heads to the 64 that FlashMLA needs. Call it in the scheduler.

    SGLang does so only under tensor parallelism, as a whole model has that many.
    """
    from sglang.srt.models.deepseek_v4 import MqaAttentionBase

    for name in "_kernel_num_heads", "_local_attn_sink":
        setattr(MqaAttentionBase, name, _as_the_first_of_two(getattr(MqaAttentionBase, name)))


def _as_the_first_of_two(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(attention: Any, *arguments: Any) -> Any:
        ranks, attention.attn_tp_size = attention.attn_tp_size, 2
        try:
            return method(attention, *arguments)
        finally:
            attention.attn_tp_size = ranks

    return call
