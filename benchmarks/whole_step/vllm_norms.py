"""Leaves a small batch's norms to vLLM, whose fused all-reduce takes them on a real rank.

One rank has no all-reduce, so the plugin would otherwise fold the input norm into its prologue.
"""

from typing import Any

from torch import Tensor

from whole_step.ranks import Rank

_HOPPER = 90
_ELEMENT_BYTES = 2


def most_tokens(rank: Rank) -> int:
    """The largest batch that the fused all-reduce takes."""
    from vllm.config.compilation import FI_ALLREDUCE_FUSION_MAX_SIZE_MB

    limit = int(FI_ALLREDUCE_FUSION_MAX_SIZE_MB[_HOPPER][rank.world_size] * 2**20)
    return limit // (rank.published["hidden_size"] * _ELEMENT_BYTES)


def leave_to_the_host(rank: Rank) -> None:
    """Call it before the first forward pass, of an engine that has a compile range to the limit."""
    limit = most_tokens(rank)
    if rank.sparse:
        _bypass_the_hook(limit)
    else:
        _skip_the_pass(limit)


def _skip_the_pass(limit: int) -> None:
    """In a compiled model, the plugin's pass finds the norms of this range already taken."""
    from mlafuse.hosts.vllm.passes.compilation import NormQuantPass

    def is_applicable_for_range(self: Any, compile_range: Any) -> bool:
        return compile_range.end > limit

    NormQuantPass.is_applicable_for_range = is_applicable_for_range


def _bypass_the_hook(limit: int) -> None:
    """In an uncompiled one, the fused all-reduce never calls the norm that the plugin hooks."""
    from vllm.models.deepseek_v32.nvidia import model

    original = model.fused_allreduce_rms_norm

    def fused_allreduce_rms_norm(hidden_states: Tensor, residual: Tensor | None, norm: Any) -> Any:
        if residual is None or len(hidden_states) > limit:
            return original(hidden_states, residual, norm)
        return type(norm).forward(norm, hidden_states, residual)

    model.fused_allreduce_rms_norm = fused_allreduce_rms_norm
