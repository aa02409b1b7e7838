"""Let the real SGLang take its branches for another GPU, on a machine with none.

Posing changes the whole process, so a test does it in a function that it hands to
`run_in_subprocess`. Tensors lie on the CPU, and the vendors' kernel libraries are empty shells.
"""

import importlib.abc
import importlib.machinery
import os
import sys
import tempfile
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import torch

from mlafuse.hardware import GPUS

_KERNEL_LIBRARIES = (
    "aiter",
    "deep_gemm",
    "fast_hadamard_transform",
    "flash_mla",
    "sgl_kernel",
    "vllm",
)
_ROCM_CAPABILITIES = {"gfx942": 94, "gfx950": 95}


class _Shell(MagicMock):
    def _get_child_mock(self, **options):
        return _Shell(**options, __name__=options.get("name") or "result")


class _Shells(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, fp8):
        self.fp8 = fp8

    def find_spec(self, name, *_):
        if name.partition(".")[0] in _KERNEL_LIBRARIES:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        shell = _Shell(name=spec.name, __name__=spec.name, __path__=[], __spec__=spec)
        shell.shuffle_weight = lambda weight, *_, **__: weight
        shell.e4m3_dtype = shell.dtypes.fp8 = self.fp8
        return shell

    def exec_module(self, module):
        pass


def pose_as(architecture, aiter=False):
    """Make SGLang and mlafuse see one such GPU. Call it before importing SGLang."""
    import torch._dynamo  # These must not see it.
    import transformers.modeling_utils  # noqa: F401

    gpu = GPUS[architecture]
    major, minor = divmod(gpu.capability or _ROCM_CAPABILITIES[architecture], 10)
    properties = SimpleNamespace(
        name=gpu.products[0],
        gcnArchName=architecture,
        major=major,
        minor=minor,
        multi_processor_count=128,
        total_memory=1 << 37,
    )
    answers = {
        "is_available": True,
        "is_initialized": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device": 0,
        "get_device_capability": (major, minor),
        "get_device_name": properties.name,
        "get_device_properties": properties,
        "synchronize": None,
        "empty_cache": None,
    }
    for name, answer in answers.items():
        patch.object(torch.cuda, name, lambda *_, answer=answer, **__: answer).start()
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor
    if gpu.is_rocm:
        torch.version.hip, torch.version.cuda = "7.2.0", None
    os.environ.update(SGLANG_USE_AITER=str(int(aiter)), TRITON_INTERPRET="1")
    # Nothing is to be compiled.
    os.environ.update(TVM_FFI_DISABLE_TORCH_C_DLPACK="1", SGLANG_CRASH_ON_JIT_COMPILE="1")
    register = torch.library.Library.impl

    def on_the_cpu(library, name, function, key="", **options):
        return register(
            library, name, function, "CPU" if library.ns == "sglang" else key, **options
        )

    torch.library.Library.impl = on_the_cpu
    sys.meta_path.insert(0, _Shells(getattr(torch, gpu.fp8_dtype)))
    patch("mlafuse.runtime.library.gpu_of", return_value=gpu).start()
    if architecture == "gfx950" and aiter:  # SGLang compiles these to see whether it has them.
        patch("sglang.kernels.ops.gemm.smallm_fp8_gfx950._mod", _Shell()).start()
        patch("sglang.kernels.ops.attention.dsa.prefill_filter_topk_hip.build").start()


def start(**arguments):
    """Publish server arguments, and join a group of one rank."""
    from sglang.srt import distributed
    from sglang.srt.layers.moe.utils import initialize_moe_config
    from sglang.srt.layers.quantization.fp8_utils import initialize_fp8_gemm_config
    from sglang.srt.runtime_context import SpawnRanks, publish, reset_context
    from sglang.srt.server_args import ServerArgs

    if torch.distributed.is_initialized():
        distributed.destroy_model_parallel()
    reset_context()
    sizes = {"chunked_prefill_size": 160, "max_running_requests": 8}  # for a quick proof
    given = ServerArgs(model_path="dummy", device="cpu", **sizes | arguments)
    publish(given, role="scheduler", ranks=SpawnRanks(0))
    initialize_fp8_gemm_config()
    if "moe_runner_backend" in arguments:
        initialize_moe_config()
    with patch.object(distributed.parallel_state, "is_cuda_alike", return_value=False):
        store = f"file://{tempfile.mkdtemp()}/store"
        distributed.init_distributed_environment(1, 0, store, 0, "gloo")
        distributed.initialize_model_parallel("gloo")


def build(folder, kind=None):
    """The ModelConfig and the model, without weights. Its class is `kind`, or DeepSeek-V3's."""
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.layers.moe.utils import resolve_shared_experts_config
    from sglang.srt.model_loader.utils import set_default_torch_dtype
    from sglang.srt.model_loader.weight_utils import get_quant_config
    from sglang.srt.models.deepseek_v2 import DeepseekV3ForCausalLM
    from sglang.srt.runtime_context import get_model

    config, kind = ModelConfig(str(folder)), kind or DeepseekV3ForCausalLM
    mapping = getattr(kind, "packed_modules_mapping", {})
    quantisation = config.quantization and get_quant_config(config, LoadConfig(), mapping)
    if config.is_fp4_experts:  # as SGLang's loader tells it
        quantisation.is_fp4_experts = True
    shared = resolve_shared_experts_config(kind, config.hf_config, quantisation)
    with (
        set_default_torch_dtype(config.dtype),
        patch("torch.cuda.Stream", return_value=None),
        get_model().override(shared_experts=shared),
    ):
        return config, kind(config.hf_config, quantisation)
