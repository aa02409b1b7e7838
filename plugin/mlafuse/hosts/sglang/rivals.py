"""Finds another plugin's code in the steps that a fusion would replace."""

from typing import Any

from sglang.srt.plugins import hook_registry

_AUTHORS = ("sglang", "mlafuse", "aiter")  # on ROCm, SGLang takes its RoPE classes from AITER


def replaced(owner: Any, *methods: str) -> str | None:
    """Which of `methods` neither SGLang nor mlafuse wrote, as a reason to stand down."""
    for name in methods:
        # A wrapper may copy the original's name and module, but not its globals.
        home = getattr(getattr(owner, name), "__globals__", {}).get("__name__", "")
        if home == hook_registry.__name__ or home.partition(".")[0] not in _AUTHORS:
            return f"another plugin owns {type(owner).__name__}.{name}"
    return None


def watched(module: Any) -> str | None:
    """The same for a module that we would stop calling, or call with other results."""
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    if any(not each.__module__.startswith("mlafuse.") for each in hooks):
        return f"another plugin has hooked {type(module).__name__}"
    kernels = (name for name in ("forward_cuda", "forward_hip") if hasattr(module, name))
    return replaced(module, "forward", *kernels)
