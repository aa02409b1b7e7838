"""What rules attention and `o_proj` out in a built layer, of either kind."""

from collections.abc import Iterator
from typing import Any

from mlafuse.fusions import ATTENTION, Fusion
from mlafuse.hosts.vllm import foreign
from mlafuse.hosts.vllm.blocks import linears
from mlafuse.model.obstacles import Obstacle, only


def obstacles(attention: Any, *, o_proj: Any, hidden_size: int) -> Iterator[Obstacle]:
    """`attention` is vLLM's MLAAttention."""
    yield from foreign.taken(
        frozenset({Fusion.DECODE_ATTENTION}), attention, "forward_impl", "_v_up_proj"
    )
    yield from foreign.taken(ATTENTION, attention.impl, "forward_mqa", "_forward_mqa_kernel")
    yield from foreign.overridden(ATTENTION, attention.impl, "forward_mqa")
    columns = attention.num_heads * attention.v_head_dim
    if reason := linears.raw_weights_refusal("o_proj", o_proj, hidden_size, columns):
        yield only(Fusion.O_PROJ, reason)
