"""What the guards are told beside the layers: the host's launch, and the installed kernels."""

from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING

from mlafuse.formats import Quant, mxfp4
from mlafuse.hardware import GPUS
from mlafuse.model.obstacles import Obstacle

if TYPE_CHECKING:
    from mlafuse.plan.spec import Spec


class Pattern(StrEnum):
    """The quantisers that the FX pass fuses with the norm before them."""

    STATIC = "static"
    TOKEN = "token"
    GROUP = "group"
    PACKED = "packed"
    MXFP8 = "mxfp8"
    MXFP4 = "mxfp4"
    NVFP4 = "nvfp4"


@dataclass(frozen=True)
class Launch:
    """The host and how it was started.

    `fusions` are those that the host has hooks for, each after those that it needs. `compiled` says
    that FX passes see the model, and `quantisers` which patterns' ops exist in this build of the
    host. `left_to_aiter` holds the fusions whose steps AITER fuses already. `readable_gemms` leave
    their weights as the checkpoint has them, so that a kernel of ours can read them. `all_or_none`
    holds fusions that one MLA layer can have only if all do, and that no other fusion needs.
    `mxfp4_layouts` are those in which the host's hook takes such experts.
    """

    host: str
    fusions: "tuple[Spec, ...]"
    compiled: bool = False
    quantisers: frozenset[Pattern] = frozenset(Pattern)
    obstacles: tuple[Obstacle, ...] = ()
    left_to_aiter: frozenset[str] = frozenset()
    readable_gemms: tuple[str, ...] = ()
    all_or_none: tuple[str, ...] = ()
    mxfp4_layouts: tuple[str, ...] = (mxfp4.PACKED_EXPERTS,)
    version: str | None = None  # of the installed host; a prediction has none


@dataclass(frozen=True)
class Kernels:
    """What can run. The defaults are a native library built for every known GPU, and Triton."""

    architectures: frozenset[str] = frozenset(GPUS)
    quants: frozenset[Quant] = frozenset(Quant) - {Quant.NONE, Quant.FP8_TENSOR, Quant.OTHER}
    failure: str | None = None  # why the library is absent or cannot be trusted
    triton_failure: str | None = None  # the same for Triton
