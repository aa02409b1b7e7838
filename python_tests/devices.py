"""The `device` fixture runs a test on the GPU, and on csrc compiled for the CPU."""

import contextlib
import subprocess
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from mlafuse.ops import backends, reference, replay
from mlafuse.ops.library import Library
from mlafuse.ops.native import Native

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="session")
def emulated(tmp_path_factory):
    library = tmp_path_factory.mktemp("emulation") / "libmlafuse_cpu.so"
    flags = [
        "-O1",
        "-std=c++17",
        "-shared",
        "-fPIC",
        "-ffp-contract=off",
        "-fno-strict-aliasing",
        "-x",
        "c++",
    ]
    include, source = ROOT / "python_tests/emulation", ROOT / "csrc/library.cu"
    subprocess.run(["c++", *flags, f"-I{include}", source, "-o", library], check=True)
    return Native(Library(library))


def using(implementation):
    return patch.object(backends, "for_device", return_value=implementation)


@pytest.fixture(params=["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    replay.forget()  # some tests plant faults beneath it
    if request.param == "gpu":
        assert isinstance(backends.for_device(torch.device("cuda", 0)), Native)
        context = contextlib.nullcontext()
    else:
        context = using(request.getfixturevalue("emulated"))
    with context:
        yield torch.device("cuda:0" if request.param == "gpu" else "cpu")


@pytest.fixture
def by_reference():
    """A context in which the ops take the reference, on any device."""
    return lambda: using(reference)
