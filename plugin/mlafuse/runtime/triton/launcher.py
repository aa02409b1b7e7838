"""Compiles and launches kernels without Triton's JIT, which would compile while serving.

The JIT specialises a kernel on the values and alignment of its arguments. Here the signature is
fixed, addresses travel as integers, and only what a model fixes is a constant. Where the batch
picks among variants, the first call compiles them all.
"""

import inspect
import operator
import struct
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from mlafuse.hardware import Gpu
from mlafuse.runtime import replay

_CODES = {"i64": "q", "i32": "i", "fp32": "f"}
_Run = Callable[[int, tuple[Any, ...]], None]  # takes the number of programs, and the arguments


class Variant(NamedTuple):
    """One compilation of a kernel. `constants` are its constexprs in order, but for the last."""

    constants: tuple[Any, ...]
    warps: int  # of 32 threads, whatever the width of a wave


class Choice(NamedTuple):
    """How to run a call, and the variants that other batches of the same model may need."""

    programs: int
    variant: Variant
    siblings: tuple[Variant, ...] = ()


class Kernel:
    """A Triton function whose annotated parameters spell out a struct of csrc.

    Constexprs follow them. The last is `SM`: CUDA's compute capability, or 0 on other GPUs.
    """

    def __init__(self, function: Any, choose: Callable[[Any, Gpu], Choice]) -> None:
        self.function, self._choose = function, choose
        annotations = inspect.get_annotations(function.fn)
        del annotations["return"]
        self.types = {
            name: _type_of(kind) for name, kind in annotations.items() if kind is not tl.constexpr
        }
        self.constexprs = [name for name in annotations if name not in self.types]
        codes, places = "", list[int | slice]()
        for kind in self.types.values():
            start, is_struct = len(codes), isinstance(kind, tuple)
            codes += "".join(_CODES[each] for each in (kind if is_struct else [kind]))
            places.append(slice(start, len(codes)) if is_struct else start)
        self.unpack = struct.Struct(f"{codes}0q").unpack
        self.group = operator.itemgetter(*places)

    def named(self, arguments: tuple[Any, ...]) -> dict[str, Any]:
        """Grouped arguments by name, each struct as its own type."""
        return {
            name: type(kind)(*value) if isinstance(kind, tuple) else value
            for (name, kind), value in zip(self.types.items(), arguments, strict=False)
        }

    def choose(self, params: bytes, gpu: Gpu) -> Choice:
        """How to run the call that `params` describe."""
        return self._choose(SimpleNamespace(**self.named(self.group(self.unpack(params)))), gpu)


def _type_of(annotation: Any) -> Any:
    """Triton's name for a number type, or a struct of such names."""
    if isinstance(annotation, tl.dtype):
        return annotation.name.replace("int", "i")
    return annotation(*map(_type_of, inspect.get_annotations(annotation).values()))


class Launcher:
    """The compiled kernels of one device."""

    def __init__(self, gpu: Gpu, device: torch.device) -> None:
        self.gpu, self._device = gpu, device
        self.loaded: dict[tuple[Kernel, Variant], _Run] = {}

    def launch(self, kernel: Kernel, params: bytes) -> None:
        """Queue a kernel on torch's current stream."""
        programs, variant, siblings = kernel.choose(params, self.gpu)
        for each in (variant, *siblings):
            if (kernel, each) not in self.loaded:
                self.loaded[kernel, each] = self._load(kernel, each)
        run, unpack, group = self.loaded[kernel, variant], kernel.unpack, kernel.group

        def repeat(params: bytes) -> None:
            run(programs, group(unpack(params)))

        repeat(params)
        replay.launched(repeat, params)

    def constants(self, kernel: Kernel, variant: Variant) -> Mapping[str, Any]:
        """Every constexpr of a variant, by name."""
        values = *variant.constants, self.gpu.capability or 0
        return dict(zip(kernel.constexprs, values, strict=True))

    def compile(self, kernel: Kernel, variant: Variant) -> Any:
        """A variant's machine code, from Triton's cache if it is there. This needs no GPU."""
        gpu, constants = self.gpu, self.constants(kernel, variant)
        assert gpu.wave_width
        # No fused multiply-add unless the source asks for one, as in setup.py.
        options = {"enable_fp_fusion": False, "num_stages": 1}
        options["num_warps"] = max(32 * variant.warps // gpu.wave_width, 1)
        if gpu.capability:
            target = GPUTarget("cuda", gpu.capability, gpu.wave_width)
            options["launch_pdl"] = gpu.capability >= 90
        else:
            target = GPUTarget("hip", gpu.architecture, gpu.wave_width)
        signature = kernel.types | dict.fromkeys(constants, "constexpr")
        return triton.compile(ASTSource(kernel.function, signature, constants), target, options)

    def _load(self, kernel: Kernel, variant: Variant) -> _Run:
        index, unused = self._device.index, (None,) * len(kernel.constexprs)
        with torch.cuda.device(index):
            compiled = self.compile(kernel, variant)
            start = compiled.run  # loads it onto the current device
        # The launch metadata and two hooks are for Triton's profiler.
        fixed = compiled.function, compiled.packed_metadata, None, None, None

        def run(programs: int, arguments: tuple[Any, ...]) -> None:
            if index != torch._C._cuda_getDevice():
                with torch.cuda.device(index):
                    return run(programs, arguments)
            stream = torch._C._cuda_getCurrentRawStream(index)
            start(programs, 1, 1, stream, *fixed, *arguments, *unused)

        run.module = compiled  # type: ignore[attr-defined]  # collecting it would unload the code
        return run


def element(fp16: int) -> Any:
    """Triton's type for a struct's `fp16` flag."""
    return tl.float16 if fp16 else tl.bfloat16
