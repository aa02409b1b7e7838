"""The terms in which a host's rules list its FP8 MoE back ends."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from mlafuse.formats import Quant
from mlafuse.hardware.gpus import AITER_GPUS, SM12X

# How the weights are scaled, and the input that they take.
Scheme = tuple[str, Quant]
BLOCK: Scheme = ("block", Quant.FP8_GROUP128)
CHANNEL: Scheme = ("channel", Quant.FP8_TOKEN)
STATIC: Scheme = ("tensor", Quant.FP8_STATIC)
DYNAMIC: Scheme = ("tensor", Quant.FP8_TENSOR)
TENSOR_TOKEN: Scheme = ("tensor", Quant.FP8_TOKEN)

HOPPER = ("sm90",)
SM10X = ("sm100", "sm103")
FP8_CUDA = ("sm89", *HOPPER, *SM10X, "sm110", *SM12X)
CUDA = ("sm80", "sm86", *FP8_CUDA)
ROCM = ("gfx90a", *AITER_GPUS, "gfx1100", "gfx1201")


@dataclass(frozen=True)
class MoeBackend:
    """What one back end exists for. None means that it is not particular."""

    architectures: tuple[str, ...]
    schemes: tuple[Scheme, ...] | None = None
    methods: tuple[str, ...] | None = None
    # Schemes that it has on only some of its architectures, or for only some of its methods.
    scheme_architectures: Mapping[Scheme, tuple[str, ...]] = field(default_factory=dict)
    scheme_methods: Mapping[Scheme, tuple[str, ...]] = field(default_factory=dict)
    automatic: bool = True  # whether the host ever picks it unasked
