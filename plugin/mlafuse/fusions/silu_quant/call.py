"""One call of `silu_quant`, outputs included, and the checks that hold for every back end."""

from typing import NamedTuple

import torch
from torch import Tensor

from mlafuse.formats import Activation
from mlafuse.fusions.silu_quant.spec import GROUP, emits
from mlafuse.runtime.checks import HALVES, expect, mismatch
from mlafuse.runtime.quantiser import FP8_DTYPES, Quantiser


class SiluQuant(NamedTuple):
    """`quantised` and `scales` are of SiLU of the first half of `x`, times its second half."""

    x: Tensor
    quantiser: Quantiser
    quantised: Tensor
    scales: Tensor


def check_silu_quant(x: Tensor, form: Activation, fp8_dtype: torch.dtype) -> None:
    """Vet the inputs of `silu_quant`."""
    expect("x", x, ("rows", "width"), HALVES, x.device)
    if not emits(form):
        raise mismatch("format", "fp8-group128 with scales that are not packed", form)
    if x.shape[1] % (2 * GROUP) or not x.shape[1]:
        raise mismatch("x", f"a width that is a positive multiple of {2 * GROUP}", x.shape[1])
    if fp8_dtype not in FP8_DTYPES:
        raise mismatch("fp8_dtype", " or ".join(map(str, FP8_DTYPES)), fp8_dtype)
