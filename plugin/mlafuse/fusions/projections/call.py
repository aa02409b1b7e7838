"""One call of `decode_prologue`, and the checks that hold for every back end."""

from typing import NamedTuple

import torch
from torch import Tensor

from mlafuse.formats import Activation
from mlafuse.formats.projections import BLOCK
from mlafuse.fusions.rope_store.call import RopeStore
from mlafuse.runtime import checks
from mlafuse.runtime.checks import expect
from mlafuse.runtime.quantiser import Quantiser, for_activation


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
    checks.projection(name, stage.weight, stage.scale, quant=quant, x=x, rows=rows)
