"""One call of each op, outputs included: what the checks vet and the back ends carry out."""

from typing import NamedTuple

from torch import Tensor

from mlafuse.formats import Activation, CacheLayout, Ownership
from mlafuse.ops.quantiser import Quantiser


class NormQuant(NamedTuple):
    """`total` = `x` + `residual`; `normed` = RMSNorm of that; `quantised` and `scales` of that."""

    x: Tensor
    weight: Tensor
    eps: float
    form: Activation
    quantiser: Quantiser
    residual: Tensor | None
    total: Tensor | None
    normed: Tensor | None
    quantised: Tensor | None
    scales: Tensor | None  # an input for a static form
    global_scale: Tensor | None = None  # NVFP4's


class Store(NamedTuple):
    """Where and how keys are stored. Token i goes to `slots[i]`, if there is one."""

    cache: Tensor
    slots: Tensor
    layout: CacheLayout
    scale: Tensor | None
    quantiser: Quantiser
    ownership: Ownership = Ownership()


class Rotary(NamedTuple):
    """RoPE. A row of `table` holds a position's cosines, then its sines."""

    positions: Tensor
    table: Tensor
    neox: bool


class Decode(NamedTuple):
    """The leading tokens' query for absorbed attention: `out` = [nope x `w_uk`, RoPE] / `scale`."""

    w_uk: Tensor
    out: Tensor
    scale: Tensor | None


class RopeStore(NamedTuple):
    """Each absent part is skipped, so a plain store is `latent`, `rope` and `store` alone."""

    latent: Tensor
    rope: Tensor
    store: Store | None
    weight: Tensor | None = None
    eps: float = 0.0
    rotary: Rotary | None = None
    query: Tensor | None = None
    decode: Decode | None = None
    latent_out: Tensor | None = None
    rope_out: Tensor | None = None
    round_latent: bool = True


class Indexer(NamedTuple):
    """`query` goes to `query_out`, its scales and `weights` to `weights_out`, `key` to `cache`."""

    query: Tensor
    key: Tensor
    weights: Tensor
    norm_weight: Tensor
    norm_bias: Tensor
    eps: float
    softmax_scale: float
    rotary: Rotary
    hadamard: bool
    quantiser: Quantiser
    cache: Tensor | None
    slots: Tensor | None
    selection: Tensor | None
    query_out: Tensor
    weights_out: Tensor


class Gather(NamedTuple):
    """Request i has `starts[i + 1] - starts[i]` live tokens, in the pages that `table[i]` lists."""

    cache: Tensor
    table: Tensor
    starts: Tensor
    out: Tensor
