"""The GPU that vLLM chooses its kernels for."""

from vllm.platforms import current_platform

from mlafuse.hardware import CPU, Gpu, by_architecture


def current_gpu() -> Gpu:
    """Known before a device is set up."""
    if current_platform.is_cuda():
        return by_architecture(f"sm{current_platform.get_device_capability().to_int()}")
    if current_platform.is_rocm():
        from vllm.platforms import rocm

        return by_architecture(rocm._GCN_ARCH.partition(":")[0])
    return CPU
