"""The `silu_quant` op."""

import torch
from torch import Tensor

from mlafuse.formats import Activation, Quant
from mlafuse.fusions.silu_quant import launch, reference
from mlafuse.fusions.silu_quant.call import SiluQuant, check_silu_quant
from mlafuse.runtime import arguments, quantiser
from mlafuse.runtime.op import Op
from mlafuse.runtime.registry import Built, TorchOp

OP = Op(
    name="silu_quant",
    entry="silu_quant",
    reference=reference.silu_quant,
    launch=launch.silu_quant,
    triton="mlafuse.fusions.silu_quant.triton",
)


def silu_quant(
    x: Tensor, format: Activation | Quant | str, *, fp8_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """SiLU of the first half of `x` [rows, 2 x width], times the second half, quantised.

    Returns the values and their scales. `fp8_dtype` defaults to the GPU's own.
    """
    arguments.tensor("x", x)
    return _SILU_QUANT(x=x, form=str(format), fp8_dtype=arguments.fp8_dtype_of(fp8_dtype, x.device))


def _build(x: Tensor, form: str, fp8_dtype: torch.dtype) -> Built:
    activation = Activation.parse(form)
    check_silu_quant(x, activation, fp8_dtype)
    rows, width = x.shape[0], x.shape[1] // 2
    quantised = x.new_empty(rows, width, dtype=fp8_dtype)
    scales = quantiser.empty_scales(activation, rows, width, x.device)
    if isinstance(rows, int):  # A traced graph serves every batch, and launches nothing.
        activation = activation.for_tokens(rows)
    call = SiluQuant(x, quantiser.for_activation(activation, fp8_dtype), quantised, scales)
    return Built(call, size=rows, result=(quantised, scales))


_SILU_QUANT = TorchOp("silu_quant", op=OP, build=_build, returns=tuple[Tensor, Tensor])
