"""What rules attention and `o_proj` out in a built layer."""

from collections.abc import Iterator
from typing import Any

from mlafuse.fusions import ATTENTION, Fusion
from mlafuse.hosts.sglang.blocks import linears
from mlafuse.hosts.sglang.foreign import replaced, watched
from mlafuse.model.obstacles import Obstacle, only


def obstacles(attention: Any, hidden_size: int) -> Iterator[Obstacle]:
    """`attention` is SGLang's DeepseekV2AttentionMLA."""
    radix, o_proj = attention.attn_mqa, attention.o_proj
    is_causal = radix.attn_type.name == "DECODER" and not radix.is_cross_attention
    has_sinks = getattr(attention, "learnable_sink_param", None) is not None
    if radix.logit_cap or has_sinks or not is_causal:
        yield Obstacle("the layer's attention is not a plain causal softmax", ATTENTION)
    if rival := watched(radix) or replaced(attention, "project_mla_values"):
        yield only(Fusion.DECODE_ATTENTION, rival)
    columns = attention.num_local_heads * attention.v_head_dim
    if reason := linears.raw_weights_refusal("o_proj", o_proj, rows=hidden_size, columns=columns):
        yield only(Fusion.O_PROJ, reason)
