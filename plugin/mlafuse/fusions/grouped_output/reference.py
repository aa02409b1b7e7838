"""`grouped_output` in plain PyTorch."""

import torch
from torch import Tensor

from mlafuse.fusions.grouped_output.call import GroupedOutput
from mlafuse.fusions.grouped_output.limits import QUANT
from mlafuse.fusions.linear.call import Linear
from mlafuse.fusions.linear.reference import linear
from mlafuse.runtime.rotary import Rotary, rotate


def _unrotated(x: Tensor, rotary: Rotary) -> Tensor:
    """RoPE by the opposite angles, at the end of each head."""
    positions, table, neox = rotary
    cos, sin = table[positions.clamp(0, len(table) - 1)].chunk(2, 1)
    back = Rotary(torch.arange(len(x), device=x.device), torch.cat([cos, -sin], 1), neox)
    rope = table.shape[1]
    return torch.cat([x[..., :-rope], rotate(x[..., -rope:], back)], 2)


def grouped_output(call: GroupedOutput) -> None:
    """The heads are rounded to 16 bits after RoPE is undone, and never quantised."""
    groups, rank, inputs = call.weight.shape
    heads = _unrotated(call.x, call.rotary).reshape(len(call.x), groups, inputs)
    for group, out in enumerate(call.out.split(rank, 1)):
        linear(Linear(heads[:, group], call.weight[group], call.scale[group], quant=QUANT, out=out))
