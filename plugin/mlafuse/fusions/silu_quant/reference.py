"""`silu_quant` in plain PyTorch. This file is its specification."""

import torch

from mlafuse.fusions.silu_quant.call import SiluQuant
from mlafuse.fusions.silu_quant.spec import GROUP
from mlafuse.runtime.reference import quantise


def silu_quant(call: SiluQuant) -> None:
    """SiLU and the product are each rounded to 16 bits."""
    gate, up = call.x.chunk(2, dim=1)
    values, scales = quantise(torch.nn.functional.silu(gate) * up, GROUP, call.quantiser)
    call.quantised.copy_(values)
    call.scales.copy_(scales)
