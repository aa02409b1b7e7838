"""The Triton back end: csrc's kernels again, for installs without a GPU compiler.

Each takes the very struct that its native twin does, so both share their checks, their packing and
their replay. Only this package imports Triton, which mlafuse never installs.
"""

import torch
import triton

from mlafuse.hardware import Gpu
from mlafuse.ops.native import Packer
from mlafuse.ops.triton import concat_k, gather_kv, indexer, norm_quant, rope_store
from mlafuse.ops.triton.launcher import Launcher

_OLDEST = 3, 6
KERNELS = {
    "norm_quant": norm_quant.KERNEL,
    "rope_store": rope_store.KERNEL,
    "indexer": indexer.KERNEL,
    "concat_k": concat_k.KERNEL,
    "gather_kv": gather_kv.KERNEL,
}


class Triton(Packer):
    """The ops on one device."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher

    def absorbs(self, heads: int, nope: int, quantises: bool) -> bool:
        """The kernel reads the weights anew for each tile of tokens."""
        return heads <= 4096

    def _launch(self, entry: str, device: torch.device, params: bytes) -> None:
        self._launcher.launch(KERNELS[entry], params)


def on_device(gpu: Gpu, device: torch.device) -> Triton:
    """The back end for a real GPU. Raises if Triton cannot run there."""
    if tuple(map(int, triton.__version__.split(".")[:2])) < _OLDEST:
        raise RuntimeError(f"Triton {triton.__version__} is older than {_OLDEST[0]}.{_OLDEST[1]}")
    if triton.knobs.runtime.interpret:
        raise RuntimeError("TRITON_INTERPRET is set, and the interpreter rounds wrongly")
    triton.runtime.driver.active.get_current_target()  # builds Triton's driver with the C compiler
    return Triton(Launcher(gpu, device))
