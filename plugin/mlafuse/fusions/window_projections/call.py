"""One call of `input_projections` or of `window_query`, outputs included."""

from typing import NamedTuple

import torch
from torch import Tensor

from mlafuse.formats import Quant
from mlafuse.fusions.linear.call import Linear
from mlafuse.fusions.rope_store.call import Store
from mlafuse.runtime import checks
from mlafuse.runtime.checks import UE8M0
from mlafuse.runtime.quantiser import Quantiser
from mlafuse.runtime.rotary import Rotary


class InputProjections(NamedTuple):
    """Projections of the same input. The first is block FP8, and the others may be absent."""

    latents: Linear
    compressor: Linear | None
    index_compressor: Linear | None
    index_weights: Linear | None
    settled: bool
    overlap_next: bool


class Weights(NamedTuple):
    """FP8 weights, with a scale in float32 or UE8M0 for each 128 x 128."""

    weight: Tensor
    scale: Tensor

    def times(self, x: Tensor, *, out: Tensor) -> Linear:
        """Their product with `x`."""
        return Linear(x, self.weight, self.scale, quant=Quant.FP8_GROUP128, out=out)


class IndexQuery(NamedTuple):
    """The indexer's part of a query. `weights` [tokens, heads] come from `input_projections`."""

    wq_b: Weights
    weights: Tensor
    quantiser: Quantiser
    softmax_scale: float
    query_out: Tensor
    weights_out: Tensor

    @property
    def head_scale(self) -> float:
        """What a head's weight is multiplied by last."""
        return float(self.weights.shape[1] ** -0.5)


class WindowQuery(NamedTuple):
    """`query` [tokens, padded heads, 512] receives the heads of `wq_b`, and then zeros."""

    latents: Tensor
    q_norm: Tensor
    kv_norm: Tensor
    eps: float
    wq_b: Weights
    rotary: Rotary
    query: Tensor
    store: Store | None
    indexing: IndexQuery | None
    settled: bool
    overlap_next: bool


def weights_of(
    name: str, weight: Tensor, scale: Tensor | None, form: str, *, x: Tensor, rows: int
) -> Weights:
    """Vet a block-FP8 projection that makes `rows` values of each row of `x`."""
    quant = checks.input_format(name, form).quant
    if quant != Quant.FP8_GROUP128:
        raise checks.mismatch(name, f"the format {Quant.FP8_GROUP128}", quant)
    if scale is None:
        raise checks.mismatch(name, f"scales for {quant}", None)
    scales = f"{name}'s scales"
    checks.expect(scales, scale, ("rows", "columns"), (torch.float32, *UE8M0), x.device, False)
    # The other checks are those of float32 scales.
    like = scale.new_empty(scale.shape, dtype=torch.float32)
    checks.projection(name, weight, like, quant=quant, x=x, rows=rows)
    return Weights(weight, scale)
