"""`moe_sum` on the native kernels and on Triton's, which take the same parameters."""

from typing import NamedTuple

import torch

from mlafuse.formats import shape
from mlafuse.fusions.moe_sum.call import MoeSum
from mlafuse.runtime.op import Launch, Target
from mlafuse.runtime.structs import View, require, view


class Params(NamedTuple):
    """csrc's MoeSum."""

    routed: View
    shared: View
    out: View
    scale: float
    tokens: int
    top_k: int
    width: int
    fp16: bool


def moe_sum(call: MoeSum, target: Target) -> Launch:
    """Vet what only kernels care about, and fill their parameters."""
    tokens, top_k, width = call.routed.shape
    require(shape.norm_refusal("routed", width, None))
    params = Params(
        routed=view("routed", call.routed),
        shared=view("shared", call.shared),
        out=view("out", call.out),
        scale=call.scale,
        tokens=tokens,
        top_k=top_k,
        width=width,
        fp16=call.routed.dtype == torch.float16,
    )
    return Launch(params)
