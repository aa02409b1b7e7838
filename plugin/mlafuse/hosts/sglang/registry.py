"""Hooks through SGLang's HookRegistry, which on its own only logs the ones that fail."""

import inspect
from collections.abc import Sequence
from functools import partial
from typing import Any

from sglang.srt.plugins import hook_registry
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from mlafuse.errors import StartupError
from mlafuse.hosts import patching
from mlafuse.hosts.patching import Function, Patch

_registered: dict[str, Patch] = {}


def hook(patches: Sequence[Patch]) -> None:
    """Check every target, then hook each once. Raises StartupError if one does not fit.

    The registry applies its hooks once, after loading the plugins, and ignores later ones for the
    same target. So what comes after that, as all does that the flag enables, is patched directly.
    """
    patching.check(patches)
    patches = [patch for patch in patches if _target(patch) not in _registered]
    if hook_registry._current_plugin_source.get() is None:
        patching.install(patches)
        return
    patching.install([Patch(HookRegistry, "apply_hooks", ("cls",), _verifying)])
    patching.install([patch for patch in patches if _target(patch) in HookRegistry._patched])
    for patch in (patch for patch in patches if not patching.installed(patch)):
        HookRegistry.register(_target(patch), partial(_around, patch), HookType.AROUND)
        _registered[_target(patch)] = patch


def _target(patch: Patch) -> str:
    if inspect.ismodule(patch.owner):
        return str(patch)
    return f"{patch.owner.__module__}.{patch}"


def _around(patch: Patch, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    return patch.wrap(original)(*args, **kwargs)


def _verifying(original: Function) -> Function:
    def apply_hooks(cls: Any) -> None:
        original(cls)
        # One bad hook of another plugin's makes the registry drop all hooks of that target.
        try:
            patching.install(
                [hook for name, hook in _registered.items() if name not in cls._patched]
            )
        except StartupError as error:  # Our other hooks are in, so SGLang must not serve on.
            raise SystemExit(f"mlafuse: {error}") from error

    return apply_hooks
