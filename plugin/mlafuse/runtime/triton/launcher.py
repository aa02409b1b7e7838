"""Compiles and launches kernels without Triton's JIT, which would compile while serving.

The JIT specialises a kernel on the values and alignment of its arguments. Here the signature is
fixed, addresses travel as integers, and only what a model fixes is a constant. Where the batch
picks among variants, the first call compiles them all.
"""

import inspect
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from mlafuse.hardware import Gpu
from mlafuse.runtime.layout import layout_of, split, unflatten

_TYPES = {"P": "i64", "q": "i64", "i": "i32", "f": "fp32"}
_Run = Callable[[int, tuple[Any, ...]], None]  # takes the number of programs, and the struct


class Variant(NamedTuple):
    """One compilation of a kernel. `constants` are its constexprs in order, but for the last."""

    constants: tuple[Any, ...]
    warps: int  # of 32 threads, whatever the width of a wave


class Choice(NamedTuple):
    """How to run a call, and the variants that other batches of the same model may need."""

    programs: int
    variant: Variant
    siblings: tuple[Variant, ...] = ()


class Kernel(NamedTuple):
    """A Triton function that takes a struct of csrc, and then constexprs.

    The last of those is `SM`: CUDA's compute capability, or 0 on other GPUs.
    """

    function: Any
    choose: Callable[[Any, Gpu], Choice]  # takes the struct, with 1 for each tensor that is there

    @property
    def constexprs(self) -> list[str]:
        return list(inspect.signature(self.function.fn).parameters)[1:]


def types_of(params: Any) -> Any:
    """The same struct, holding Triton's name for each field's type."""
    return unflatten(params, (_TYPES[field.code] for field in layout_of(params).fields))


def _grouper(params: Any, start: int = 0) -> Callable[[list[Any]], tuple[Any, ...]]:
    """A quicker `unflatten`, to plain tuples."""
    if not any(isinstance(member, tuple) for member in params):
        return operator.itemgetter(*range(start, start + len(params)))
    getters: list[Callable[[list[Any]], Any]] = []
    for member in params:
        nested = isinstance(member, tuple)
        getters.append(_grouper(member, start) if nested else operator.itemgetter(start))
        start += len(layout_of(member).fields) if nested else 1
    return lambda values: tuple([getter(values) for getter in getters])


class Launcher:
    """The compiled kernels of one device."""

    def __init__(self, gpu: Gpu, device: torch.device) -> None:
        self.gpu, self._device = gpu, device
        self.loaded: dict[tuple[Kernel, Variant], _Run] = {}

    def prepare(self, kernel: Kernel, params: Any) -> Callable[[Iterable[int]], None]:
        """What queues the kernel on torch's current stream, given its tensors' addresses."""
        template, tensors = split(params)
        present = (1 if index in tensors else value for index, value in enumerate(template))
        programs, variant, siblings = kernel.choose(unflatten(params, present), self.gpu)
        indices = list(tensors)
        for needed in (variant, *siblings):
            if (kernel, needed) not in self.loaded:
                self.loaded[kernel, needed] = self._load(kernel, needed, types_of(params))
        run, group = self.loaded[kernel, variant], _grouper(params)

        def start(addresses: Iterable[int]) -> None:
            values = template[:]
            for index, address in zip(indices, addresses, strict=False):
                values[index] = address
            run(programs, group(values))

        return start

    def constants(self, kernel: Kernel, variant: Variant) -> Mapping[str, Any]:
        """Every constexpr of a variant, by name."""
        values = *variant.constants, self.gpu.capability or 0
        return dict(zip(kernel.constexprs, values, strict=True))

    def compile(self, kernel: Kernel, variant: Variant, types: Any) -> Any:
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
        signature = {"p": types} | dict.fromkeys(constants, "constexpr")
        return triton.compile(ASTSource(kernel.function, signature, constants), target, options)

    def _load(self, kernel: Kernel, variant: Variant, types: Any) -> _Run:
        index, unused = self._device.index, (None,) * len(kernel.constexprs)
        with torch.cuda.device(index):
            compiled = self.compile(kernel, variant, types)
            start = compiled.run  # loads it onto the current device
        # The launch metadata and two hooks are for Triton's profiler.
        fixed = compiled.function, compiled.packed_metadata, None, None, None

        def run(programs: int, params: tuple[Any, ...]) -> None:
            if index != torch._C._cuda_getDevice():
                with torch.cuda.device(index):
                    return run(programs, params)
            stream = torch._C._cuda_getCurrentRawStream(index)
            start(programs, 1, 1, stream, *fixed, params, *unused)

        run.module = compiled  # type: ignore[attr-defined]  # collecting it would unload the code
        return run


def element(fp16: int) -> Any:
    """Triton's type for a struct's `fp16` flag."""
    return tl.float16 if fp16 else tl.bfloat16
