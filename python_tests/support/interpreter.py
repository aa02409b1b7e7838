"""Runs the Triton kernels on CPU tensors, in Triton's interpreter.

The interpreter is put right where it computes other numbers than a GPU: bfloat16, the fused
multiply-add, and NaN in a minimum or maximum. FP8 needs no repair, since without a compute
capability the kernels round it in integers.
"""

import contextlib
import functools
import warnings
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle
from triton.runtime.jit import JITFunction

from mlafuse.hardware import CPU
from mlafuse.runtime.triton.launcher import Launcher

_TYPES = {
    "i64": (np.int64, tl.int64),
    "i32": (np.int32, tl.int32),
    "fp32": (np.float32, tl.float32),
}
_UNCHECKED = interpreter.InterpreterOptions(sanitize_overflow=False)  # three times as fast
_cast, _splat = InterpreterBuilder.cast_impl, InterpreterBuilder.create_splat


def _floats(handle):
    if handle.dtype.scalar == tl.bfloat16:
        return (handle.data.astype(np.uint32) << 16).view(np.float32)
    return handle.data.astype(np.float32)


def _right_cast(self, source, target):
    if source.dtype.scalar == tl.bfloat16:
        source = TensorHandle(_floats(source), tl.float32)
    if target.scalar != tl.bfloat16:
        return _cast(self, source, target)
    return TensorHandle(
        torch.tensor(source.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16
    )


def _as_it_is(handle):
    return TensorHandle(handle.data, tl.int1) if handle.data.dtype == bool else handle


def _fma(_, x, y, z):
    return TensorHandle(
        (x.data.astype(np.float64) * y.data + z.data).astype(np.float32), tl.float32
    )


def _reduce_by_halves(self, tensors):
    """For vectors. The interpreter's own loop takes one value at a time."""
    while (half := tensors[0].handle.data.size // 2) > 0:
        low, high = (
            [self.to_tensor(tensor.handle.data[part], tensor.dtype) for tensor in tensors]
            for part in (slice(half), slice(half, None))
        )
        tensors = self.combine_fn(*low, *high)
    return [self.to_tensor(tensor.handle.data[0], tensor.dtype) for tensor in tensors]


_REPAIRS = {
    "cast_impl": _right_cast,
    # A comparison of scalars keeps its operands' type, which Triton 3.9 refuses in a mask.
    "create_splat": lambda self, kind, x: _splat(self, kind, _as_it_is(x)),
    "create_fma": _fma,
    "create_dot": lambda _, a, b, c, *__: TensorHandle(
        _floats(a) @ _floats(b) + c.data, tl.float32
    ),
    "create_minnumf": lambda self, a, b: self.binary_op(a, b, np.fmin),
    "create_maxnumf": lambda self, a, b: self.binary_op(a, b, np.fmax),
}


@functools.cache
def _rewritten(function):
    return interpreter.InterpretedFunction(function).rewrite()


def _call(function, *arguments, **keywords):
    return _rewritten(function.fn)(*arguments, **keywords)


@contextlib.contextmanager
def _interpreting():
    """As under TRITON_INTERPRET=1, which would hold for the whole process."""
    scope = interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    try:
        with (
            patch.multiple(InterpreterBuilder, **_REPAIRS),
            patch.object(JITFunction, "__call__", _call),
            patch.object(interpreter.InterpretedFunction, "__call__", _call),
            patch.object(interpreter.interpreter_builder, "options", _UNCHECKED),
            patch.object(interpreter.ReduceOps, "generic_reduce", _reduce_by_halves),
            warnings.catch_warnings(action="ignore"),
        ):
            yield
    finally:
        scope.restore()


def _typed(value, kind):
    if isinstance(kind, tuple):
        return type(kind)(*map(_typed, value, kind))
    numpy_type, triton_type = _TYPES[kind]
    return tl.tensor(TensorHandle(np.array([value], numpy_type), triton_type), triton_type)


class Interpreter(Launcher):
    def __init__(self, gpu=CPU):
        super().__init__(gpu, torch.device("cpu"))

    def _load(self, kernel, variant, types):
        def run(programs, params):
            typed = _typed(params, types)
            builder = interpreter.interpreter_builder
            with _interpreting():
                builder.set_grid_dim(programs, 1, 1)
                for program in range(programs):
                    builder.set_grid_idx(program, 0, 0)
                    kernel.function(typed, **self.constants(kernel, variant) | {"SM": 0})

        return run
