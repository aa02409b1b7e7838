"""`moe_norm_quant`: the post-attention norm quantises for the host's experts.

The pair travels on the norm's 16-bit output. After a fused all-reduce, or a gather that makes a new
tensor, there is none, and SGLang quantises for itself.
"""

from functools import partial
from typing import Any

from torch import Tensor

from mlafuse.formats import Activation
from mlafuse.hosts.sglang.blocks import norms
from mlafuse.hosts.sglang.blocks.mlp import memory_for_the_all_reduce
from mlafuse.prove.edits import Edits


def fuse_moe_norm(decoder: Any, form: Activation, *, with_shared: bool, edits: Edits) -> None:
    """Make the norm emit `form` for the routed experts and, `with_shared`, for a separate one."""
    norm, block = decoder.post_attention_layernorm, decoder.mlp
    takers = [block.shared_experts.gate_up_proj] if with_shared else []
    norms.fuse_norm(norm, form, takers, edits, shared=True, shared_up_to=0)
    edits.set(norm, forward=partial(_norm, norm.forward))
    edits.set(block.experts, forward=partial(_experts, block.experts))


def _norm(fused: Any, *arguments: Any) -> Any:
    """The experts write their sum over their input, which the all-reduce then reads."""
    with memory_for_the_all_reduce():
        return fused(*arguments)


def _experts(layer: Any, x: Tensor, topk_output: Any, pre_quant_input: Any = None) -> Tensor:
    if pre_quant_input is None and (pair := norms.pair_of(x)):
        pre_quant_input = pair[0], pair[1].contiguous()
    return type(layer).forward(layer, x, topk_output, pre_quant_input)
