"""Vets the types of the public ops' arguments, which their other checks take for granted.

They are traced by torch.compile, so they stay short and plain.
"""

from numbers import Real
from typing import Any

import torch
from torch import Tensor

from mlafuse.errors import unknown
from mlafuse.formats import CacheLayout, Ownership, PageLayout
from mlafuse.runtime import library
from mlafuse.runtime.checks import FLOAT32, mismatch

_NUMBERS = (float, int, torch.SymFloat, torch.SymInt, Real)  # the last is slow to ask


def _kind(value: object) -> str:
    return "None" if value is None else type(value).__name__


def tensor(name: str, value: object) -> None:
    """Vet an argument that must be a tensor."""
    if not isinstance(value, Tensor):
        raise mismatch(name, "a tensor", _kind(value))


def of_kinds(named: dict[str, Any], kinds: dict[str, Any]) -> None:
    """Vet arguments against their types. None stands for an optional tensor."""
    for name, value in named.items():
        kind = kinds[name]
        if kind is Tensor:
            tensor(name, value)
        elif kind is float and not isinstance(value, _NUMBERS):
            raise mismatch(name, "a number", _kind(value))
        elif kind is int and not isinstance(value, (int, torch.SymInt)):
            raise mismatch(name, "an integer", _kind(value))
        elif kind is bool and not isinstance(value, int):  # The string "false" would count as on.
            raise mismatch(name, "True or False", _kind(value))
        elif kind is None and value is not None and not isinstance(value, Tensor):
            raise mismatch(name, "a tensor or None", _kind(value))


def scale(name: str, value: Any, device: torch.device) -> Tensor | None:
    """A scale as the kernels read it. A tensor's value is not vetted: that would synchronise."""
    if value is None or isinstance(value, Tensor):
        return value
    if not isinstance(value, _NUMBERS):
        raise mismatch(name, "a tensor, a number or None", _kind(value))
    wanted: Any = value
    if not FLOAT32.tiny <= wanted <= FLOAT32.max:
        raise mismatch(name, "a positive number in float32's normal range", value)
    return torch.full((1,), wanted, dtype=torch.float32, device=device)


def ownership(value: object) -> tuple[int, ...]:
    """An Ownership as the ops' schemas take it. No numbers stand for the default."""
    if value is EVERY_SLOT:
        return ()
    if not isinstance(value, (tuple, list)) or len(value) != 3:
        raise mismatch("ownership", "an Ownership of reserved, ranks and rank", _kind(value))
    for number in value:
        if not isinstance(number, (int, torch.SymInt)):
            raise mismatch("ownership", "integers", _kind(number))
    return tuple(value)


def norm(name: str, value: object) -> None:
    """Vet a norm of `decode_prologue`."""
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        raise mismatch(name, "a tuple of a weight and an epsilon", _kind(value))
    if not isinstance(value[0], Tensor):
        raise mismatch(name, "a tensor as the weight", _kind(value[0]))
    if not isinstance(value[1], _NUMBERS):
        raise mismatch(name, "a number as the epsilon", _kind(value[1]))


def projection(name: str, value: object) -> None:
    """Vet a projection of `decode_prologue` or `linear`."""
    if not isinstance(value, (tuple, list)) or len(value) != 3:
        raise mismatch(name, "a tuple of a weight, its scales and a format", _kind(value))
    if not isinstance(value[0], Tensor):
        raise mismatch(name, "a tensor as the weight", _kind(value[0]))
    if value[1] is not None and not isinstance(value[1], Tensor):
        raise mismatch(name, "a tensor or None as the scales", _kind(value[1]))


_LAYOUTS = tuple(layout.value for layout in CacheLayout)
_PAGE_LAYOUTS = tuple(layout.value for layout in PageLayout)
EVERY_SLOT = Ownership()


@torch.compiler.assume_constant_result
def _own_fp8_dtype(device: torch.device) -> torch.dtype:
    return getattr(torch, library.gpu_of(device).fp8_dtype)


def fp8_dtype_of(given: torch.dtype | None, device: torch.device) -> torch.dtype:
    """The FP8 dtype that was asked for, or else the GPU's own."""
    if given is None:
        return _own_fp8_dtype(device)
    if not isinstance(given, torch.dtype):
        raise mismatch("fp8_dtype", "a torch.dtype or None", type(given).__name__)
    return given


def layout_name(layout: CacheLayout | PageLayout | str, *, takes_pages: bool = False) -> str:
    """A cache layout as the ops' schemas take it. A PageLayout is refused unless `takes_pages`."""
    name = layout.value if isinstance(layout, (CacheLayout, PageLayout)) else layout
    if name in _LAYOUTS or (takes_pages and name in _PAGE_LAYOUTS):
        return name
    if name in _PAGE_LAYOUTS:
        expected = "one of " + ", ".join(_LAYOUTS)
        raise mismatch("layout", expected, f"{name}, which only store_kv takes")
    raise unknown("layout", name, _LAYOUTS + _PAGE_LAYOUTS if takes_pages else _LAYOUTS)
