"""`silu_quant` on the native kernels and on Triton's, which take the same parameters."""

from typing import NamedTuple

import torch

from mlafuse.fusions.silu_quant.call import SiluQuant
from mlafuse.runtime.checks import mismatch
from mlafuse.runtime.op import Launch, Target
from mlafuse.runtime.structs import MAX_COUNT, QuantiserParams, View, quantiser, view


class Params(NamedTuple):
    """csrc's SiluQuant."""

    x: View
    quantised: View
    scales: View
    quantiser: QuantiserParams
    rows: int
    width: int
    fp16: bool


def silu_quant(call: SiluQuant, target: Target) -> Launch:
    """Vet what only kernels care about, and fill their parameters."""
    if call.scales.numel() > MAX_COUNT // 2:  # The last block's indices run past the end.
        raise mismatch("x", f"at most {MAX_COUNT // 2} groups", call.scales.numel())
    params = Params(
        x=view("x", call.x),
        quantised=view("quantised", call.quantised, alignment=8),
        scales=View(call.scales, *call.scales.stride()),
        quantiser=quantiser(call.quantiser),
        rows=call.quantised.shape[0],
        width=call.quantised.shape[1],
        fp16=call.x.dtype == torch.float16,
    )
    return Launch(params)
