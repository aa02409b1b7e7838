"""One call of `linear`."""

from typing import NamedTuple

from torch import Tensor

from mlafuse.formats import Quant


class Linear(NamedTuple):
    """`x` times `weight`, into `out`. `quant` says only how the weights are scaled."""

    x: Tensor
    weight: Tensor
    scale: Tensor | None
    quant: Quant
    out: Tensor
    settled: bool = False
