"""SGLang's FP8 MoE back ends, and the GPUs, experts and checkpoint formats that they serve."""

from mlafuse.hardware import Gpu
from mlafuse.hardware.gpus import AITER_GPUS, SM12X
from mlafuse.plan.moe import Experts, MoeRules
from mlafuse.plan.moe_backends import (
    BLOCK,
    CHANNEL,
    FP8_CUDA,
    HOPPER,
    ROCM,
    SM10X,
    STATIC,
    MoeBackend,
)

# SGLang loads block weights from Quark and ModelOpt as it does its native format.
_NATIVE = ("fp8", "online")
_BLOCKS = {BLOCK: (*_NATIVE, "quark", "modelopt")}
_SM90_UP = (*HOPPER, *SM10X, "sm110", *SM12X)
_BACKENDS = {
    "flashinfer_trtllm": MoeBackend(
        SM10X,
        (BLOCK, STATIC),
        (*_NATIVE, "modelopt"),
        scheme_methods={BLOCK: (*_BLOCKS[BLOCK], "compressed-tensors")},
    ),
    "aiter": MoeBackend(
        AITER_GPUS,
        None,
        _NATIVE,
        scheme_methods={**_BLOCKS, CHANNEL: ("compressed-tensors", "quark")},
    ),
    "triton": MoeBackend((*FP8_CUDA, *ROCM)),
    "deep_gemm": MoeBackend(_SM90_UP, None, _NATIVE, scheme_methods=_BLOCKS, automatic=False),
    "cutlass": MoeBackend(
        (*HOPPER, *SM10X, *SM12X), (BLOCK,), scheme_methods=_BLOCKS, automatic=False
    ),
    "flashinfer_cutlass": MoeBackend(_SM90_UP, (STATIC,), ("modelopt",), automatic=False),
    "flashinfer_trtllm_routed": MoeBackend(
        SM10X, (BLOCK,), scheme_methods=_BLOCKS, automatic=False
    ),
    "hpc_ops": MoeBackend(
        HOPPER, (BLOCK, STATIC), _NATIVE, scheme_methods=_BLOCKS, automatic=False
    ),
}
# SGLang's other names, which are for other formats or of which the guard knows nothing.
OTHER_BACKENDS = (
    *("experimental_sgl_marlin", "experimental_sgl_trtllm", "flashinfer_cutedsl"),
    *("flashinfer_megamoe", "flashinfer_mxfp4", "gluon", "humming", "lora_cutedsl"),
    *("lora_marlin", "lora_triton", "marlin", "megamoe"),
)


class _Rules(MoeRules):
    host = "sglang"
    flag = "--moe-runner-backend"
    aiter_switch = "SGLANG_USE_AITER"
    backends = _BACKENDS

    def _is_automatic(self, name: str, gpu: Gpu, experts: Experts, aiter: bool) -> bool:
        if name == "flashinfer_trtllm":
            return experts.method not in ("compressed-tensors", "quark")
        if name == "triton" and aiter and gpu.is_rocm:
            # The adapter can steer SGLang away from AITER only for the native format.
            aiters = self.backends["aiter"].scheme_methods.get(experts.scheme, ())
            return experts.method == "fp8" or experts.method not in aiters
        return super()._is_automatic(name, gpu, experts, aiter)

    def _refusal(self, name: str, gpu: Gpu, experts: Experts, aiter: bool) -> str | None:
        against = super()._refusal(name, gpu, experts, aiter)
        per_tensor = experts.weights == "tensor" and experts.method in _NATIVE
        if name == "triton" and per_tensor and aiter and gpu.is_rocm:
            reordered = "SGLANG_USE_AITER=1 reorders these weights in a way that only AITER reads"
            return against or reordered
        return against


MOE = _Rules()
