"""Finds another plugin's code in the steps that a fusion would replace."""

from functools import partial
from typing import Any

from sglang.srt.plugins import hook_registry

_AUTHORS = ("sglang", "mlafuse", "aiter")  # on ROCm, SGLang takes its RoPE classes from AITER
_KERNELS = ("forward_cuda", "forward_hip", "_forward_method")


def replaced(owner: Any, *methods: str) -> str | None:
    """Which of `methods` neither SGLang nor mlafuse wrote, as a reason to stand down."""
    for name in methods:
        if (function := getattr(owner, name, None)) is not None and _is_foreign(function):
            return f"another plugin owns {type(owner).__name__}.{name}"
    return None


def watched(module: Any) -> str | None:
    """The same for a module that we would stop calling, or call with other results."""
    if any(
        map(_is_foreign, (*module._forward_hooks.values(), *module._forward_pre_hooks.values()))
    ):
        return f"another plugin has hooked {type(module).__name__}"
    return replaced(module, "forward", *_KERNELS)


def _is_foreign(function: Any) -> bool:
    """A wrapper may copy the original's name and module, but not its globals."""
    while isinstance(function, partial):
        function = function.func
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return home == hook_registry.__name__ or home.partition(".")[0] not in _AUTHORS
