"""The `device` fixture runs a test on each kernel back end: on the GPU, and on the CPU.

On the CPU, csrc is compiled for waves of 32 and of 64 lanes, and Triton is interpreted.
"""

import functools
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from emulation.compiling import compile_library
from mlafuse.runtime import backends, registry
from mlafuse.runtime.library import Library
from mlafuse.settings import Backend

ROOT = Path(__file__).parents[2]
ON_GPU = {"gpu": Backend.NATIVE, "gpu-triton": Backend.TRITON}


@pytest.fixture(scope="session")
def emulated():
    return Library(compile_library("emulated", "-O1"))


@pytest.fixture(scope="session")
def wave64():
    """As on AMD's data-centre GPUs: two warps to a wave, and no matrix instruction."""
    return Library(compile_library("wave64", "-O1", "-DEMULATED_WAVE=64"))


@pytest.fixture(scope="session")
def interpreted():
    pytest.importorskip("triton")
    from interpreter import Interpreter
    from mlafuse.runtime.triton import Triton

    return Triton(Interpreter())


def using(implementation):
    return patch.object(backends, "for_op", return_value=implementation)


_on_gpu = functools.partial(pytest.param, marks=pytest.mark.gpu)
_slow = functools.partial(pytest.param, marks=pytest.mark.slow)
# Narrows `device` to csrc in waves of 32: emulated, and on the GPU.
native = pytest.mark.parametrize("device", ["emulated", _on_gpu("gpu")], indirect=True)
on_gpu = pytest.mark.parametrize("device", [_on_gpu("gpu")], indirect=True)


@pytest.fixture(params=["emulated", _slow("wave64"), _slow("interpreted"), *map(_on_gpu, ON_GPU)])
def device(request):
    torch.manual_seed(0)
    registry.forget()  # some tests plant faults beneath it
    if request.param in ON_GPU:
        where = torch.device("cuda", 0)
        context = backends.using(ON_GPU[request.param], where)
    else:
        where, context = torch.device("cpu"), using(request.getfixturevalue(request.param))
    with context:
        yield where


@pytest.fixture
def by_reference():
    """A context in which the ops take the reference, on any device."""
    return lambda: using(backends.REFERENCE)
