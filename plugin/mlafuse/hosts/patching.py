"""Wrap a host's functions and methods: all of them or none, and each only once."""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from mlafuse.errors import StartupError

Function = Callable[..., Any]
_MARK = "_mlafuse_patched"


@dataclass(frozen=True)
class Patch:
    """Replace `owner.name`, a function, method, staticmethod or classmethod, by `wrap(original)`.

    `original` is the plain function, so it takes `self` or `cls` first, as must the replacement.
    `parameters` are those that the replacement relies on, in the host's order. A class may inherit
    the target. Names that other modules have already imported keep the original.
    """

    owner: Any
    name: str
    parameters: tuple[str, ...]
    wrap: Callable[[Function], Function]

    def __str__(self) -> str:
        return f"{self.owner.__name__}.{self.name}"


def check(patches: Iterable[Patch]) -> None:
    """Raise StartupError, naming every target that is missing or has another signature."""
    if faults := [fault for patch in patches if (fault := _fault(patch))]:
        raise StartupError(f"this host is not one that mlafuse can hook: {'; '.join(faults)}")


def install(patches: Sequence[Patch]) -> None:
    """Check every patch, then apply each whose target has none yet: a target takes one patch."""
    check(patches)
    if len({(patch.owner, patch.name) for patch in patches}) < len(patches):
        raise StartupError(f"two patches share a target among {', '.join(map(str, patches))}")
    staged = [(patch, _replacement(patch)) for patch in patches if not installed(patch)]
    for patch, replacement in staged:
        setattr(patch.owner, patch.name, replacement)


def installed(patch: Patch) -> bool:
    """Whether the target is wrapped by us. A wrapper that a class only inherits does not count."""
    return patch.owner in getattr(_plain(_target(patch)), _MARK, ())


def _target(patch: Patch) -> Any:
    return inspect.getattr_static(patch.owner, patch.name, None)


def _plain(target: Any) -> Any:
    return target.__func__ if isinstance(target, staticmethod | classmethod) else target


def _fault(patch: Patch) -> str | None:
    function = _plain(_target(patch))
    if not callable(function):
        return f"there is no function {patch}"
    actual = list(inspect.signature(function).parameters)
    if tuple(name for name in actual if name in patch.parameters) != patch.parameters:
        return f"{patch} takes ({', '.join(actual)}), expected {', '.join(patch.parameters)}"
    return None


def _replacement(patch: Patch) -> Any:
    target = _target(patch)
    original = _plain(target)
    wrapper = functools.wraps(original)(patch.wrap(original))
    setattr(wrapper, _MARK, (patch.owner,))
    return wrapper if target is original else type(target)(wrapper)
