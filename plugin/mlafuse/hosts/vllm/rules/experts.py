"""How vLLM repacks 4-bit experts."""

from mlafuse.hardware import Gpu
from mlafuse.plan.moe_backends import HOPPER, SM10X

# By back end: it pads an expert's width on a rank to a multiple of this.
_WIDTH_STEPS = {"humming": 128, "marlin": 64}


def backend_for(gpu: Gpu, requested: str) -> str | None:
    """The back end of 4-bit experts. None stands for one that is neither Humming nor Marlin."""
    if requested != "auto":
        return requested
    if gpu.is_rocm or gpu.architecture in SM10X:
        return None
    return "humming" if gpu.architecture in HOPPER else "marlin"


def tiles_unpadded(backend: str | None, width: int) -> bool:
    """Whether this back end keeps INT4 experts of this width in Marlin's tiles, and no more."""
    return backend in _WIDTH_STEPS and not width % _WIDTH_STEPS[backend]


def packs_unpadded(backend: str | None, width: int) -> bool:
    """Whether this back end is the one whose MXFP4 experts we read, and does not pad this width."""
    return backend == "humming" and tiles_unpadded(backend, width)
