"""`moe_sum` in plain PyTorch. This file is its specification."""

import torch

from mlafuse.fusions.moe_sum.call import MoeSum


def moe_sum(call: MoeSum) -> None:
    """The experts are added in their order in float32, and the result is rounded once."""
    total = torch.zeros_like(call.out, dtype=torch.float32)
    for expert in call.routed.unbind(1):
        total += expert
    call.out.copy_(total * call.scale + (0.0 if call.shared is None else call.shared))
