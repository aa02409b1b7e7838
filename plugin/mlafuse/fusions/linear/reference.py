"""`linear` in plain PyTorch."""

from mlafuse.formats import Quant
from mlafuse.formats.projections import BLOCK
from mlafuse.fusions.linear.call import Linear


def linear(call: Linear) -> None:
    """The sums are in float32."""
    weight, scale = call.weight.float(), call.scale
    if scale is not None and call.quant == Quant.FP8_GROUP128:
        weight *= scale.repeat_interleave(BLOCK, 0)[: len(weight)].repeat_interleave(BLOCK, 1)
    elif scale is not None:
        weight *= scale.reshape(-1, 1)
    call.out.copy_(call.x.float() @ weight.T)
