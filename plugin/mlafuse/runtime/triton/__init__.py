"""The Triton back end: csrc's kernels again, for installs without a GPU compiler.

Each takes the very struct that its native twin does, so both share their checks. Nothing imports
Triton until this back end is chosen, and mlafuse never installs it.
"""

import importlib
from typing import Any

import torch
import triton

from mlafuse.hardware import Gpu
from mlafuse.runtime.op import Op, Ready, Target
from mlafuse.runtime.triton.launcher import Launcher
from mlafuse.settings import Backend

_OLDEST = 3, 6


class Triton:
    """The Triton kernels on one device."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher

    def prepare(self, op: Op, call: Any, device: torch.device) -> Ready | None:
        """The op's kernel, for torch's current stream. An op without one is its reference."""
        if op.triton is None:
            op.reference(call)
            return None
        launch = op.launch(call, Target(Backend.TRITON, has_mma=True))
        kernel = importlib.import_module(op.triton).KERNEL
        return Ready(launch, start=self._launcher.prepare(kernel, launch.params))


def on_device(gpu: Gpu, device: torch.device) -> Triton:
    """The back end for a real GPU. Raises if Triton cannot run there."""
    if tuple(map(int, triton.__version__.split(".")[:2])) < _OLDEST:
        raise RuntimeError(f"Triton {triton.__version__} is older than {_OLDEST[0]}.{_OLDEST[1]}")
    if triton.knobs.runtime.interpret:
        raise RuntimeError("TRITON_INTERPRET is set, and the interpreter rounds wrongly")
    triton.runtime.driver.active.get_current_target()  # builds Triton's driver with the C compiler
    return Triton(Launcher(gpu, device))
