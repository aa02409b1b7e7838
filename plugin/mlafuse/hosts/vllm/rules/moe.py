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
# vLLM's other names, which are for other formats or of which the guard knows nothing.
OTHER_BACKENDS = (
    *("aiter_flydsl_mxfp4_bf16", "aiter_mega_moe", "aiter_triton_mxfp4_bf16"),
    *("aiter_triton_mxfp4_mxfp4", "aiter_triton_mxfp8_mxfp8", "b12x", "batched_triton"),
    *("deep_gemm_mega_moe", "emulation", "flashinfer_b12x", "flashinfer_cutedsl"),
    *("flashinfer_moe_ep_cutedsl", "flashinfer_moe_ep_mega_deep_gemm", "flydsl", "rdna3"),
    *("rdna3_int4_int8", "rdna_hybrid", "triton_unfused"),
)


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
