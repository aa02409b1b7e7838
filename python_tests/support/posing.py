"""Let the real vLLM choose kernels and build layers as on a GPU, on a machine with none.

Posing changes the whole process, so a test does it in a function that it hands to
`run_in_subprocess`. No kernel can run: build on `meta`, or trace fake tensors.
"""

import contextlib
import copy
import ctypes
import functools
import gc
import os
import subprocess
import sys
import tempfile
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import fork_server

# No host run leaves this machine or touches a GPU.
ISOLATION = {
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "CUDA_VISIBLE_DEVICES": "",
    # Without this, vLLM asks NVIDIA's server whether FlashInfer's kernels can be fetched.
    "VLLM_HAS_FLASHINFER_CUBIN": "1",
}
# Capability: name, GiB, multiprocessors.
_DEVICES = {
    80: ("NVIDIA A100-SXM4-80GB", 80, 108),
    86: ("NVIDIA A40", 48, 84),
    89: ("NVIDIA L40S", 48, 142),
    90: ("NVIDIA H100 80GB HBM3", 80, 132),
    100: ("NVIDIA B200", 180, 148),
    103: ("NVIDIA B300", 288, 148),
    110: ("NVIDIA Thor", 128, 20),
    120: ("NVIDIA RTX PRO 6000", 96, 188),
    121: ("NVIDIA GB10", 128, 48),
}
# What vLLM's extension modules take from the driver when they load.
_DRIVER_SYMBOLS = (
    "cuDriverGetVersion",
    "cuGetProcAddress_v2",
    "cuPointerGetAttribute",
    "cuTensorMapEncodeTiled",
)


def run_in_subprocess(function, *args, env=None):
    """`function(*args)` in a process of its own, with `env` added to its environment.

    `function` is defined at the top of its file. Arguments and result travel as JSON.
    """
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("MLAFUSE_")}
    return fork_server.call(function, args, inherited | ISOLATION | (env or {}))


def pose_as_cuda(capability):
    """Make vLLM see one GPU of `capability`, as 90 for 9.0. Call it before importing vLLM.

    A later call changes the GPU for configs and layers made after it. Constants that model files
    and Triton kernels took at import keep the first GPU's values.
    """
    first = "vllm.platforms.cuda" not in sys.modules
    if first:
        os.environ.update(ISOLATION)
        import torch  # noqa: F401  It must not find the stand-in driver.

        _load_driver()
    import vllm.platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform as Platform
    from vllm.platforms.interface import DeviceCapability

    name, gib, units = _DEVICES.get(capability, ("NVIDIA unknown", 80, 132))
    answers = {
        "get_device_capability": DeviceCapability(*divmod(capability, 10)),
        "get_device_name": name,
        "get_device_total_memory": gib << 30,
        "num_compute_units": units,
        "device_count": 8,
        "is_integrated_gpu": capability in (110, 121),
        "is_arch_support_pdl": capability >= 90,
        "is_pin_memory_available": False,
    }
    for method, answer in answers.items():
        setattr(Platform, method, staticmethod(lambda *_, answer=answer, **__: answer))
    if first:
        vllm.platforms.current_platform = Platform()
        # DeepGEMM is chosen only where an nvcc is found. It compiles nothing here.
        patch("vllm.utils.deep_gemm._deep_gemm_nvcc_path", return_value="nvcc", create=True).start()
    else:
        _forget_gpu()


def pose_as_rocm(architecture, aiter):
    """Make vLLM see one AMD GPU, for the rest of the process. Call it before importing vLLM.

    With `aiter`, that library is switched on and seems to be installed, with empty functions.
    """
    os.environ.update(ISOLATION, VLLM_ROCM_USE_AITER=str(int(aiter)))
    import torch

    _load_driver()
    sys.meta_path.append(_Absent("flash_attn", *["aiter"] * aiter))
    gpu = SimpleNamespace(
        gcnArchName=f"{architecture}:sramecc+:xnack-",
        total_memory=192 << 30,
        multi_processor_count=304,
        name="AMD Instinct",
    )
    patch.object(torch.cuda, "get_device_properties", return_value=gpu).start()
    import vllm.platforms
    from vllm.platforms.rocm import RocmPlatform

    answers = {"get_device_name": gpu.name, "device_count": 8, "is_pin_memory_available": False}
    for method, answer in answers.items():
        setattr(RocmPlatform, method, staticmethod(lambda *_, answer=answer, **__: answer))
    vllm.platforms.current_platform = RocmPlatform()


class _Absent:
    """Imports these packages, which exist only for ROCm, as mocks."""

    def __init__(self, *packages):
        self._packages = packages

    def find_spec(self, name, *_):
        wanted = name.partition(".")[0] in self._packages
        return ModuleSpec(name, self, is_package=True) if wanted else None

    def create_module(self, spec):
        return MagicMock(__name__=spec.name, __path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


def inspect_models_in_process():
    """To keep CUDA uninitialised, vLLM would import itself anew for each class of model."""
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()


def engine_config(folder, **engine_args):
    """The VllmConfig that `vllm serve folder` would make with these engine arguments."""
    from vllm.engine.arg_utils import EngineArgs

    inspect_models_in_process()
    return EngineArgs(str(folder), skip_tokenizer_init=True, **engine_args).create_engine_config()


@contextlib.contextmanager
def building(config, device="meta"):
    """What a worker sets up around building a model: config, one-rank groups, dtype and device."""
    import torch
    from vllm.config import set_current_vllm_config
    from vllm.utils.torch_utils import set_default_torch_dtype

    class Redirect(torch.overrides.TorchFunctionMode):
        """Workspaces ask for "cuda" by name."""

        def __torch_function__(self, function, types, args=(), kwargs=None):
            kwargs = kwargs or {}
            if str(kwargs.get("device")).startswith("cuda"):
                kwargs = kwargs | {"device": device}
            return function(*args, **kwargs)

    with set_current_vllm_config(config):
        with patch.object(config.parallel_config, "data_parallel_size", 1):
            _start_groups()
        with (
            _as_first_rank(config.parallel_config),
            set_default_torch_dtype(config.model_config.dtype),
            torch.device(device),
            Redirect(),
            patch("vllm.utils.torch_utils._aux_stream", torch.Stream("cpu")),
        ):
            yield


@contextlib.contextmanager
def _as_first_rank(parallel):
    """Make the one-rank groups report the sizes that the launch asks for."""
    from vllm.distributed import parallel_state

    tensor, data = parallel.tensor_parallel_size, parallel.data_parallel_size
    sizes = {"_TP": tensor, "_DP": data, "_EP": tensor * data}
    sizes["_DCP"] = parallel.decode_context_parallel_size
    with contextlib.ExitStack() as stack:
        if tensor > 1:
            stack.enter_context(patch("vllm.v1.attention.ops.cp_common.symm_mem_available", False))
        for name, size in sizes.items():
            if size > 1:
                group = copy.copy(getattr(parallel_state, name) or parallel_state._TP)
                group.world_size = size
                stack.enter_context(patch.object(parallel_state, name, group))
        yield


def _load_driver():
    """Load a libcuda.so.1 whose every function says that there is no device."""
    source = "".join(f"int {name}(void) {{ return 100; }}\n" for name in _DRIVER_SYMBOLS)
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/libcuda.so.1"
        command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", library]
        subprocess.run(command, input=source, text=True, check=True)
        ctypes.CDLL(library)


def _forget_gpu():
    """Drop the answers that vLLM keeps about the previous GPU."""
    from vllm.model_executor.layers.quantization.utils import w8a8_utils
    from vllm.utils.deep_gemm import DeepGemmQuantScaleFMT

    gc.unfreeze()
    cached = type(functools.cache(print))
    for candidate in gc.get_objects():
        if type(candidate) is cached and (candidate.__module__ or "").startswith("vllm."):
            candidate.cache_clear()
    DeepGemmQuantScaleFMT._oracle_cache = None
    for name, module in list(sys.modules.items()):
        if name.startswith("vllm.") and "CUTLASS_BLOCK_FP8_SUPPORTED" in vars(module):
            module.CUTLASS_BLOCK_FP8_SUPPORTED = w8a8_utils.cutlass_block_fp8_supported()


def _start_groups():
    from vllm.distributed import parallel_state
    from vllm.platforms import current_platform

    if parallel_state.model_parallel_is_initialized():
        return
    current_platform.use_custom_op_collectives = lambda: False
    store = Path(tempfile.mkdtemp(), "store")
    # The groups would otherwise claim a CUDA device.
    with patch.object(current_platform, "is_cuda_alike", return_value=False):
        parallel_state.init_distributed_environment(1, 0, store.as_uri(), 0, "gloo")
        parallel_state.initialize_model_parallel(1, 1, backend="gloo")
