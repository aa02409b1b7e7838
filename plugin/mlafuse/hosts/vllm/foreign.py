"""Finds what another plugin, or a later vLLM, has put where a fusion would pass it by."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from mlafuse.hosts.vllm.seams import HOST
from mlafuse.model.obstacles import Obstacle

_FINGERPRINTED = {symbol for seam in HOST.seams for symbol in seam.symbols}


def hooked(owner: Any, *methods: str) -> str | None:
    """Whose foreign code runs in `owner`'s forward pass or in one of these methods, as a reason."""
    functions = [getattr(owner, name, None) for name in ("forward", "_forward_method", *methods)]
    if getattr(functions[0], "__func__", None) is torch.nn.Module.forward:  # It has none.
        del functions[0]
    for hooks in ("_forward_pre_hooks", "_forward_hooks"):
        functions += getattr(owner, hooks, {}).values()
    packages = sorted(set(map(_package, filter(None, functions))) - {"vllm", "mlafuse"})
    return f"{packages[0]} has hooked {type(owner).__name__}" if packages else None


def taken(fusions: frozenset[str], owner: Any, *methods: str) -> Iterator[Obstacle]:
    """An obstacle to `fusions` if `owner` is `hooked`."""
    if reason := hooked(owner, *methods):
        yield Obstacle(reason, fusions)


def overridden(fusions: frozenset[str], owner: Any, method: str) -> Iterator[Obstacle]:
    """An obstacle if `owner`'s class takes `method` from a class that has no fingerprint for it."""
    home = next((base for base in type(owner).__mro__ if method in vars(base)), None)
    if home and f"{home.__module__}:{home.__qualname__}.{method}" not in _FINGERPRINTED:
        yield Obstacle(f"{home.__name__} has a {method} that mlafuse does not know", fusions)


def _package(function: Any) -> str:
    """Where the code was written. `functools.wraps` makes `__module__` name what it replaces."""
    while isinstance(function, partial):
        function = function.func
    scope = getattr(function, "__globals__", {"__name__": type(function).__module__})
    if scope["__name__"] == "torch._dynamo.eval_frame":  # vLLM compiles some of its own steps.
        return _package(function._torchdynamo_orig_callable)
    return str(scope["__name__"]).partition(".")[0]
