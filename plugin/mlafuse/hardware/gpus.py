"""The table of known GPUs."""

import itertools
import re
from dataclasses import dataclass

from mlafuse.errors import unknown
from mlafuse.formats import Quant

E4M3FN = "float8_e4m3fn"
E4M3FNUZ = "float8_e4m3fnuz"
# Both hosts stop e4m3fnuz at 224, short of the type's 240.
FP8_LIMITS = {E4M3FN: 448.0, E4M3FNUZ: 224.0}


@dataclass(frozen=True)
class Gpu:
    """One architecture. The defaults describe a GPU of which nothing is known."""

    architecture: str
    products: tuple[str, ...] = ()
    wave_width: int | None = None
    fp8_dtype: str = E4M3FN  # what FP8 bytes mean here, in caches too
    fp8_gemm: bool = False
    microscaling: frozenset[Quant] = frozenset()  # FP4 and MX inputs that its GEMMs take

    @property
    def known(self) -> bool:
        """Whether the table lists this architecture."""
        return self.architecture in GPUS

    @property
    def is_rocm(self) -> bool:
        """Whether this is an AMD GPU."""
        return self.architecture.startswith("gfx")

    @property
    def capability(self) -> int | None:
        """CUDA's compute capability, as 90 for 9.0."""
        return int(self.architecture[2:]) if self.architecture.startswith("sm") else None

    def multiplies(self, quant: Quant) -> bool:
        """Whether the matrix units take this activation as it is."""
        return self.fp8_gemm if quant.is_fp8 else quant in self.microscaling


_MX = frozenset({Quant.MXFP8, Quant.MXFP4})
_BLACKWELL = _MX | {Quant.NVFP4}

GPUS = {
    gpu.architecture: gpu
    for gpu in (
        Gpu("sm80", ("A100", "A800", "A30"), 32),
        Gpu("sm86", ("A10", "A10G", "A40", "RTX A6000", "RTX 3090"), 32),
        Gpu("sm89", ("L4", "L20", "L40", "L40S", "RTX 6000 Ada", "RTX 4090"), 32, E4M3FN, True),
        Gpu("sm90", ("H100", "H200", "H800", "H20", "GH200"), 32, E4M3FN, True),
        Gpu("sm100", ("B100", "B200", "GB200"), 32, E4M3FN, True, _BLACKWELL),
        Gpu("sm103", ("B300", "GB300"), 32, E4M3FN, True, _BLACKWELL),
        Gpu("sm110", ("Thor",), 32, E4M3FN, True, _BLACKWELL),
        Gpu("sm120", ("RTX PRO 6000", "RTX 5090"), 32, E4M3FN, True, _BLACKWELL),
        Gpu("sm121", ("GB10", "DGX Spark"), 32, E4M3FN, True, _BLACKWELL),
        Gpu("gfx90a", ("MI210", "MI250", "MI250X"), 64),
        Gpu("gfx942", ("MI300X", "MI300A", "MI308X", "MI325X"), 64, E4M3FNUZ, True),
        Gpu("gfx950", ("MI350X", "MI355X"), 64, E4M3FN, True, _MX),
        Gpu("gfx1100", ("RX 7900 XTX", "W7900"), 32),
        Gpu("gfx1201", ("RX 9070 XT", "R9700"), 32, E4M3FN, True),
    )
}
SM12X = ("sm120", "sm121")
AITER_GPUS = ("gfx942", "gfx950")
_MAX_WORDS = 16  # of a product's name
# Only the reference ops run here.
CPU = Gpu("cpu")


def by_architecture(architecture: str) -> Gpu:
    """The entry for what a driver reports, or an unknown GPU of that name."""
    return GPUS.get(architecture) or Gpu(architecture)


def by_name(name: str) -> Gpu:
    """The entry for a product or architecture, alone or as in "NVIDIA H100 80GB HBM3"."""
    names = {known: gpu for gpu in GPUS.values() for known in (gpu.architecture, *gpu.products)}
    words = _words(name)[:_MAX_WORDS]
    runs = {"".join(words[i:j]) for i, j in itertools.combinations(range(len(words) + 1), 2)}
    found = {gpu for known, gpu in names.items() if "".join(_words(known)) in runs}
    if len(found) != 1:
        raise unknown("--gpu", name, names)
    return found.pop()


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())
