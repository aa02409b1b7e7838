"""One call of `decode_prologue`, and the checks that hold for every back end."""

from typing import NamedTuple

import torch
from torch import Tensor

from mlafuse.formats import Activation, Quant
from mlafuse.formats.projections import BLOCK, QUANTS
from mlafuse.fusions.rope_store.call import RopeStore
from mlafuse.runtime import checks
from mlafuse.runtime.checks import expect, mismatch
from mlafuse.runtime.quantiser import FP8_DTYPES, Quantiser, for_activation


class Stage(NamedTuple):
    """An optional RMSNorm, copied to `normed`; then quantisation as `form`; then a projection."""

    norm_weight: Tensor | None
    eps: float
    normed: Tensor | None
    form: Activation
    weight: Tensor
    scale: Tensor | None

    @property
    def quantiser(self) -> Quantiser:
        """The arithmetic of `form`. A 16-bit projection never uses it."""
        dtype = torch.float8_e4m3fn if self.scale is None else self.weight.dtype
        return for_activation(self.form, dtype)


class Prologue(NamedTuple):
    """`x` + `residual` through `a` gives `latents`. Their first part goes through `q_b`.

    `rest` reads the other parts, and the query. `latents` is the start of `scratch`.
    """

    x: Tensor
    residual: Tensor | None
    a: Stage
    latents: Tensor
    q_b: Stage
    rest: RopeStore
    scratch: Tensor


def empty_scratch(x: Tensor, rows: int) -> Tensor:
    """Room for `rows` latents a token, then for the kernels' copy of `x` and its float32 scales."""
    tokens, width = x.shape
    return x.new_empty(tokens * (rows + width + 2 * (width // BLOCK)))


def check_stage(stage: Stage, x: Tensor, rows: int, names: tuple[str, str, str]) -> None:
    """Vet a stage that makes `rows` values of each row of `x`. `names`: norm, copy, projection."""
    (norm, copy, name), quant = names, stage.form.quant
    width, dtype, device = x.shape[1], (x.dtype,), x.device
    if stage.norm_weight is not None:
        expect(norm, stage.norm_weight, (width,), dtype, device)
        checks.epsilon(norm, stage.eps, noun="an epsilon")
    if stage.normed is not None:
        expect(copy, stage.normed, x.shape, dtype, device)
        checks.writable(copy, stage.normed)
    if quant not in QUANTS:
        raise mismatch(name, "a format of " + ", ".join(QUANTS), quant)
    expect(name, stage.weight, (rows, width), dtype if quant == Quant.NONE else FP8_DTYPES, device)
    if (stage.scale is None) != (quant == Quant.NONE):
        got = "None" if stage.scale is None else "a tensor"
        raise mismatch(name, f"{'no ' if quant == Quant.NONE else ''}scales for {quant}", got)
    if stage.scale is None:
        return
    size: tuple[int, ...] = (rows, 1) if stage.scale.dim() == 2 else (rows,)
    if quant == Quant.FP8_GROUP128:
        if width % BLOCK:
            raise mismatch(name, f"a width that is a multiple of {BLOCK} for {quant}", width)
        size = -(-rows // BLOCK), width // BLOCK
    expect(f"{name}'s scales", stage.scale, size, (torch.float32,), device, dense=False)
