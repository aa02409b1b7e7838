"""What a checkpoint says of one linear layer."""

from dataclasses import dataclass
from enum import StrEnum

from mlafuse.formats import Quant
from mlafuse.formats.activation import GROUP_QUANTS


class Weights(StrEnum):
    """How weights are stored. TENSOR, CHANNEL and BLOCK are FP8, by what shares a scale."""

    PLAIN = "16-bit"
    TENSOR = "tensor"
    CHANNEL = "channel"
    BLOCK = "block"
    INT4 = "int4"  # symmetric, in groups of 32 neighbouring inputs
    MXFP4 = "mxfp4"  # DeepSeek-V4's experts, whose input the host chooses
    OTHER = "other"


@dataclass(frozen=True)
class Scheme:
    """A layer's weights and the input that they were quantised for."""

    weights: Weights = Weights.PLAIN
    inputs: Quant = Quant.NONE
    block: tuple[int, int] | None = None
    ue8m0: bool = False  # the checkpoint asks for power-of-two input scales
    open_scale: bool = False  # dynamic, and the host chooses between a scale a tensor and a token

    @property
    def is_fp8(self) -> bool:
        """Whether an FP8 GEMM with ordinary scales serves the layer."""
        return self.inputs.is_fp8 and self.weights != Weights.OTHER


def block_scheme(block: tuple[int, int] = (128, 128), ue8m0: bool = False) -> Scheme:
    """Block FP8. Its input is scaled in groups as wide as a block."""
    groups = dict(GROUP_QUANTS)
    if ue8m0:
        groups[32] = Quant.MXFP8
    return Scheme(Weights.BLOCK, groups.get(block[1], Quant.OTHER), block, ue8m0)


PLAIN = Scheme()
WEIGHT_ONLY = Scheme(Weights.OTHER)
INT4 = Scheme(Weights.INT4)
MXFP4_EXPERTS = Scheme(Weights.MXFP4, Quant.OTHER)
UNKNOWN = Scheme(Weights.OTHER, Quant.OTHER)
STATIC = Scheme(Weights.TENSOR, Quant.FP8_STATIC)
DYNAMIC = Scheme(Weights.TENSOR, Quant.FP8_TENSOR, open_scale=True)
PER_TOKEN = Scheme(Weights.CHANNEL, Quant.FP8_TOKEN)
MXFP8 = Scheme(Weights.OTHER, Quant.MXFP8)
MXFP4 = Scheme(Weights.OTHER, Quant.MXFP4)
NVFP4 = Scheme(Weights.OTHER, Quant.NVFP4)
