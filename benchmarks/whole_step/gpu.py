"""What a process can find out about the GPU that it shares. Without a GPU, there is nothing."""

import gc
import time

_GIB = 1 << 30
# A launch on an idle GPU takes tens of microseconds. Behind another process it waits for the end
# of a time slice, which takes about two milliseconds.
_IDLE_LAUNCH_S = 0.0005
_IDLE_LAUNCHES = 20
_PAUSE_S = 0.001


def memory_at_rest() -> dict[str, float]:
    """The GiB that this process's tensors fill, and that PyTorch keeps for them and for graphs."""
    import torch

    gc.collect()
    torch.cuda.empty_cache()
    return {
        "allocated": round(torch.cuda.memory_allocated() / _GIB, 3),
        "reserved": round(torch.cuda.memory_reserved() / _GIB, 3),
    }


def release_memory() -> None:
    """Leave to the other engines the scratch memory that a prefill took."""
    import torch

    torch.cuda.empty_cache()


def mark() -> None:
    """Launch a kernel that no model has, once all earlier work has ended, to divide a trace."""
    import torch

    if not torch.cuda.is_available():
        torch.empty(1).cosh_()
        return
    torch.cuda.synchronize()
    torch.empty(1, device="cuda").cosh_()
    torch.cuda.synchronize()


def is_mark(kernel_name: str) -> bool:
    """Whether `mark` launched it."""
    return "::cosh_" in kernel_name


def wait_until_idle(*, timeout: float) -> bool:
    """Whether the work that other processes have queued ended in time."""
    import torch

    if not torch.cuda.is_available():
        return True
    probe, prompt_launches = torch.zeros(1, device="cuda"), 0
    until = time.monotonic() + timeout
    while prompt_launches < _IDLE_LAUNCHES and time.monotonic() < until:
        time.sleep(_PAUSE_S)
        began = time.perf_counter()
        probe.zero_()
        torch.cuda.synchronize()
        prompt = time.perf_counter() - began < _IDLE_LAUNCH_S
        prompt_launches = prompt_launches + 1 if prompt else 0
    return prompt_launches == _IDLE_LAUNCHES
