"""vLLM's FP8 MoE back ends, and the GPUs, experts and checkpoint formats that they serve."""

from mlafuse.hardware import Gpu
from mlafuse.hardware.gpus import AITER_GPUS, SM12X
from mlafuse.plan.moe import Experts, MoeRules
from mlafuse.plan.moe_backends import (
    BLOCK,
    CHANNEL,
    CUDA,
    DYNAMIC,
    FP8_CUDA,
    HOPPER,
    ROCM,
    SM10X,
    STATIC,
    TENSOR_TOKEN,
    MoeBackend,
)

# In the order in which automatic selection tries them.
_BACKENDS = {
    "aiter": MoeBackend(AITER_GPUS, (BLOCK, CHANNEL, STATIC, DYNAMIC)),
    "flashinfer_trtllm": MoeBackend(SM10X, (BLOCK, STATIC)),
    "flashinfer_cutlass": MoeBackend(
        (*HOPPER, *SM10X, *SM12X), (BLOCK, STATIC), scheme_architectures={BLOCK: HOPPER}
    ),
    "deep_gemm": MoeBackend((*HOPPER, *SM10X, *SM12X), (BLOCK,)),
    "cutlass": MoeBackend(
        (*HOPPER, *SM10X),
        (CHANNEL, STATIC, DYNAMIC),
        ("compressed-tensors",),
        scheme_methods={CHANNEL: ("compressed-tensors", "online")},
    ),
    "triton": MoeBackend((*FP8_CUDA, *ROCM), (BLOCK, CHANNEL, STATIC, DYNAMIC, TENSOR_TOKEN)),
    # These two read FP8 weights and leave the input in 16 bits.
    "marlin": MoeBackend(CUDA),
    "humming": MoeBackend(CUDA),
    "hpc": MoeBackend(HOPPER, (BLOCK, STATIC), automatic=False),
}


class _Rules(MoeRules):
    host = "vllm"
    flag = "--moe-backend"
    aiter_switch = "VLLM_ROCM_USE_AITER"
    backends = _BACKENDS

    def _order(self, gpu: Gpu, experts: Experts, expert_parallel: bool) -> list[str]:
        order = list(self.backends)
        if gpu.architecture == "sm90":
            order.insert(order.index("marlin"), order.pop(order.index("humming")))
            if experts.scheme == BLOCK:
                first = "flashinfer_cutlass" if expert_parallel else "triton"
                order.insert(0, order.pop(order.index(first)))
        return order


MOE = _Rules()
