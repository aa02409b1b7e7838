"""Which back end a setting allows on a GPU, and why not the others."""

from mlafuse.hardware import CPU, Gpu
from mlafuse.plan.facts import Kernels
from mlafuse.settings import Backend


def candidates(backend: Backend) -> tuple[Backend, ...]:
    """What a setting allows, best first. `auto` never picks the slow reference."""
    return (Backend.NATIVE, Backend.TRITON) if backend == Backend.AUTO else (backend,)


def backend_for(gpu: Gpu, backend: Backend, kernels: Kernels) -> Backend | None:
    """The back end that runs the ops on `gpu` under this setting, if any does."""
    return next(
        (candidate for candidate in candidates(backend) if not _refusal(gpu, candidate, kernels)),
        None,
    )


def backend_refusal(gpu: Gpu, backend: Backend, kernels: Kernels) -> str | None:
    """Why nothing that this setting allows can run the ops on `gpu`."""
    reasons = [_refusal(gpu, candidate, kernels) or "" for candidate in candidates(backend)]
    return "; ".join(dict.fromkeys(reasons)) if all(reasons) else None


def rebuilding(gpu: Gpu) -> str:
    """How to get the native kernels for `gpu`. The command fails if it finds no compiler."""
    targets = ""
    if gpu.is_rocm:
        targets = f"PYTORCH_ROCM_ARCH={gpu.architecture} "
    elif gpu.capability:
        targets = f"TORCH_CUDA_ARCH_LIST={gpu.capability / 10} "
    command = f"MLAFUSE_BACKEND=native {targets}pip install --force-reinstall --no-deps ."
    return f"To build the native kernels, run this in mlafuse's source folder: {command}"


def _refusal(gpu: Gpu, backend: Backend, kernels: Kernels) -> str | None:
    if backend == Backend.REFERENCE:
        return None
    if gpu == CPU:
        return "there is no GPU"
    if not gpu.known:
        return f"{gpu.architecture} is not a GPU that mlafuse knows"
    if backend == Backend.TRITON:
        return kernels.triton_failure
    if kernels.failure:
        return kernels.failure
    if gpu.architecture not in kernels.architectures:
        built = ", ".join(sorted(kernels.architectures))
        return f"the native library was built for {built}, not {gpu.architecture}"
    return None
