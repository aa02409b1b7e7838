"""One call of `decode_prologue`, and the checks that hold for every back end."""

from typing import NamedTuple

import torch
from torch import Tensor

from mlafuse.formats import Activation, Quant
from mlafuse.fusions.indexer.call import Indexer
from mlafuse.fusions.linear.call import Linear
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


class Index(NamedTuple):
    """A sparse layer's indexer, for `decode_prologue` to run. The rest is as in `indexer`.

    From the normed input `key_proj` makes the key, and the 16-bit `weights_proj` the heads'
    weights. From the normed q latent `query_proj` makes the query. They take those unquantised.
    `ue8m0` is for the query's scales alone.
    """

    key_proj: tuple[Tensor, Tensor | None, Activation | Quant | str]
    weights_proj: Tensor
    query_proj: tuple[Tensor, Tensor | None, Activation | Quant | str]
    norm_weight: Tensor
    norm_bias: Tensor
    eps: float
    softmax_scale: float
    cos_sin: Tensor
    query_out: Tensor
    weights_out: Tensor
    neox: bool = True
    hadamard: bool = False
    ue8m0: bool = True
    key_ue8m0: bool = True
    cache: Tensor | None = None
    slots: Tensor | None = None
    selection: Tensor | None = None


class Indexing(NamedTuple):
    """An Index that has been checked. `rest` reads the results of the projections."""

    key: Linear
    weights: Linear
    query: Linear
    scratch: Tensor  # the key and then the heads' weights
    rest: Indexer


class Prologue(NamedTuple):
    """`x` + `residual` through `a` gives `latents`. Their first part goes through `q_b`.

    `rest` reads the other parts, and the query. `latents` is the start of the first `scratch`.
    """

    x: Tensor
    residual: Tensor | None
    a: Stage
    latents: Tensor
    q_b: Stage
    rest: RopeStore
    scratch: tuple[Tensor, ...]
    indexing: Indexing | None
    overlap_next: bool


def empty_scratch(x: Tensor, rows: int) -> Tensor:
    """Room for `rows` latents a token, then for the kernels' padded copy of `x` and its scales."""
    tokens, width = x.shape
    return x.new_empty(tokens * rows + (tokens + 1) * width * 9 // 8)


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
