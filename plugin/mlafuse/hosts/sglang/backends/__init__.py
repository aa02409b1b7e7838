"""Our subclass of each attention back end. One is imported only if the host runs it."""

import importlib
from typing import Any

_NAMES = ("fa3", "flashinfer", "flashmla")


def module_of(name: str) -> Any:
    """The module for the back end of this name, with its `Host`, `Fused` and `SEAMS`, or None."""
    return importlib.import_module(f"{__name__}.{name}") if name in _NAMES else None
