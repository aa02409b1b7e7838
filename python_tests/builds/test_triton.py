"""The Triton kernels compile for GPUs that are not here, and their arguments reach a driver."""

import ctypes
import importlib.util
import os
import re
import subprocess
import tempfile
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from devices import using
from mlafuse import ops
from mlafuse.hardware import GPUS
from mlafuse.prove import trials
from mlafuse.runtime.scratch import Scratch
from mlafuse.settings import Backend
from posing import run_in_subprocess
from toolkits import require

pytestmark = pytest.mark.slow

TARGETS = ["gfx942", "gfx950", "sm90", "sm100", "sm120"]
# SGLang's environment holds another release of Triton.
IN_SGLANGS = pytest.mark.sglang
COMPILING = {"TRITON_INTERPRET": "0"}  # SGLang's tests set it


@pytest.fixture(autouse=True)
def triton():
    require("Triton", lambda: importlib.util.find_spec("triton"))


def compiled_for(architecture, pattern=""):
    """The machine code of the variant that each of `mlafuse check`'s matching trials takes."""
    from mlafuse.runtime.triton import Triton
    from mlafuse.runtime.triton.launcher import Launcher

    gpu, kernels = GPUS[architecture], {}

    class Compiler(Launcher):
        def _load(self, kernel, variant, types):
            def compile_once(*_):
                if (key := (kernel, variant.constants)) not in kernels:
                    kernels[key] = self.compile(kernel, variant, types)

            return compile_once

    cpu = torch.device("cpu")
    with using(Triton(Compiler(gpu, cpu))):
        for trial in trials.every_kernel(gpu, Backend.TRITON):
            if trial.dtype == "bfloat16" and re.search(pattern, str(trial)):
                bench = Scratch(cpu, torch.bfloat16, getattr(torch, gpu.fp8_dtype))
                trial.run(bench, *trial.shapes)
    return list(kernels.values())


def assert_lean(kernel):
    """Wide loads, and on AMD no scratch memory."""
    if code := kernel.asm.get("amdgcn"):
        assert re.search(r"(global|buffer)_load_(dwordx[24]|b64|b128)", code), kernel.name
        assert re.findall(r"\.private_segment_fixed_size: +(\d+)", code) == ["0"], kernel.name
    else:
        assert re.search(r"ld\.global\.v[24]\.b32", kernel.asm["ptx"]), kernel.name
        assert len(re.findall(r"(ld|st)\.global\.b16", kernel.asm["ptx"])) <= 1, kernel.name


@pytest.mark.parametrize("architecture", TARGETS)
def test_every_kernel_compiles(architecture):
    kernels = compiled_for(architecture)
    assert {kernel.name for kernel in kernels} == {
        f"{trial.op.entry}_kernel"
        for trial in trials.every_kernel(GPUS[architecture], Backend.TRITON)
    }
    for kernel in kernels:
        assert_lean(kernel)


@pytest.mark.parametrize("architecture", ["sm80", "sm89"])
def test_fp8_needs_no_cast_that_a_gpu_lacks(architecture):
    for kernel in compiled_for(architecture, "swap_ab|gather|store_kv.*fp8"):
        assert_lean(kernel)
        assert "e4m3" not in kernel.asm["ptx"]


def _compile_some(architecture):
    kernels = compiled_for(architecture, r"swap_ab|nvfp4|gather|concat|rope.*fp8\)|indexer")
    for kernel in kernels:
        assert_lean(kernel)
    return sorted({kernel.name.removesuffix("_kernel") for kernel in kernels})


@IN_SGLANGS
@pytest.mark.parametrize("architecture", ["gfx950", "sm100"])
def test_they_compile_in_sglangs_triton(architecture):
    ops = ["concat_k", "gather_kv", "indexer", "norm_quant", "rope_store", "silu_quant"]
    assert run_in_subprocess(_compile_some, architecture, env=COMPILING) == ops


def _stand_in_driver(folder):
    """A libcuda that agrees to everything, and hands each launch to `on_launch`."""
    import triton

    backend = Path(triton.__file__).parent / "backends/nvidia"
    text = "".join((backend / name).read_text() for name in ("driver.c", "driver.py"))
    names = {name + suffix for name in re.findall(r"\bcu[A-Z]\w+", text) for suffix in ("", "_v2")}
    special = {
        "cuDeviceGetAttribute": "(int* value) { *value = 1 << 17; return 0; }",
        "cuFuncGetAttribute": "(int* value) { *value = 1024; return 0; }",
        "cuCtxGetCurrent": "(long* context) { *context = 1; return 0; }",
        "cuLaunchKernelEx": "(void* how, void* f, void* args) { on_launch(how, args); return 0; }",
    }
    source = "void (*on_launch)(void*, void*);\n" + "\n".join(
        f"int {name}{special.get(name, '() { return 0; }')}" for name in names | set(special)
    )
    library = f"{folder}/libcuda.so.1"
    command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)
    os.environ.update(TRITON_LIBCUDA_PATH=folder, TRITON_CACHE_DIR=folder)
    return ctypes.CDLL(library)


def _launch_twice():
    """What the driver sees of two launches, and what it should see."""
    import triton
    from triton.backends.nvidia.driver import CudaDriver

    from mlafuse.runtime.triton import Triton
    from mlafuse.runtime.triton.launcher import Launcher

    seen, wanted = [], []

    @ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_uint32), ctypes.POINTER(ctypes.c_void_p))
    def on_launch(config, arguments):
        kinds = [ctypes.c_int64] * 9 + [ctypes.c_int32] * 4
        seen.append([config[0], *(k.from_address(arguments[i]).value for i, k in enumerate(kinds))])

    with tempfile.TemporaryDirectory() as folder:
        hook = ctypes.c_void_p.in_dll(_stand_in_driver(folder), "on_launch")
        hook.value = ctypes.cast(on_launch, ctypes.c_void_p).value
        driver = CudaDriver()
        driver.get_current_device, driver.get_device_capability = lambda: 0, lambda _: (9, 0)
        triton.runtime.driver.set_active(driver)
        answers = {"_cuda_getDevice": lambda: 0, "_cuda_getCurrentRawStream": lambda _: 0}
        with (
            patch.multiple(torch._C, create=True, **answers),
            patch("torch.cuda.device"),
            using(Triton(Launcher(GPUS["sm90"], torch.device("cuda", 0)))),
        ):
            for nope, rope in [
                (torch.ones(3, 2, 16).half(), torch.ones(3, 16).half()) for _ in "ab"
            ]:
                keys = ops.concat_k(nope, rope)
                views = [
                    word for t in (nope, rope, keys) for word in (t.data_ptr(), *t.stride()[:2])
                ]
                wanted.append([3, *views, 3, 2, 16, 16])
    return seen, wanted


@pytest.mark.parametrize("release", ["vllm", pytest.param("sglang", marks=IN_SGLANGS)])
def test_the_driver_receives_the_struct(release):
    seen, wanted = run_in_subprocess(_launch_twice, env=COMPILING)
    assert len(seen) == 2
    assert seen == wanted
