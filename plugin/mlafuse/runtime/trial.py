"""A trial: one op's kernels against its reference, on scratch inputs.

An op picks among its kernels by batch, dtype and layout, and a trial takes both sides of every such
switch over two passes. The brief one has small batches, and is read back and compared on the CPU.
The full one has all the rest. It stays on the GPU, reference included, since a CPU would need
seconds for it.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlafuse.formats import MlaShape
from mlafuse.runtime import backends, library
from mlafuse.runtime.op import Op
from mlafuse.runtime.readback import relative_error
from mlafuse.runtime.scratch import Scratch
from mlafuse.settings import Backend

# One of eight ranks of each model, at which `mlafuse check` tries most kernels.
DEEPSEEK = MlaShape(16, 1536, 512, 128, 64, 128)
GLM_5 = MlaShape(8, 2048, 512, 192, 64, 256)


class Trial(NamedTuple):
    """`run` calls `op` on `shapes` in a model of `dtype`, and returns what it made."""

    op: Op
    dtype: str
    run: Callable[..., list[Tensor]]
    shapes: tuple[Any, ...] = ()
    # The relative error that a right kernel stays within. Sums in another order move a few FP8
    # values by one step, which is far below this default. Another rounding of the scales would
    # exceed it, since it moves most values.
    tolerance: float = 0.01
    one_pass: bool = False  # No batch changes its kernel.
    heavy: bool = False  # Its reference would take the CPU seconds, however small the batch.

    def __str__(self) -> str:
        names = (
            "x".join(map(str, dataclasses.astuple(part))) if isinstance(part, MlaShape) else part
            for part in self.shapes
        )
        return f"{self.run.__name__.removeprefix('try_')}({', '.join(map(str, names))})"

    def passes(self, device: torch.device) -> tuple[bool, ...]:
        """The value of `Scratch.full` in each pass. Emulated kernels get only the brief one."""
        return (False,) if self.one_pass or device.type == "cpu" else (False, True)

    def error(self, backend: Backend, device: torch.device) -> float:
        """The largest relative error of a result, against the reference."""
        errors = [
            error for full in self.passes(device) for error in self._errors(backend, device, full)
        ]
        return float(torch.tensor(errors, device="cpu").max())  # which keeps NaN

    def _errors(self, backend: Backend, device: torch.device, full: bool) -> list[float]:
        dtype, fp8 = getattr(torch, self.dtype), getattr(torch, library.gpu_of(device).fp8_dtype)
        home = device if full or self.heavy else torch.device("cpu")
        results = []
        for side, where in (backend, device), (Backend.REFERENCE, home):
            with backends.using(side, where):
                results.append(self.run(Scratch(where, dtype, fp8, full=full), *self.shapes))
        return [relative_error(got, want) for got, want in zip(*results, strict=True)]

    def miss(self, backend: Backend, device: torch.device) -> str | None:
        """How the kernel fails, if it does."""
        try:
            error = self.error(backend, device)
        except Exception as problem:  # Triton's compiler has errors of many kinds.
            return f"failed: {type(problem).__name__}: {problem}"
        return None if error <= self.tolerance else f"is off by {error:.1%}"
