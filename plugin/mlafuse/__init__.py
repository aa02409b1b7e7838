"""A fused multi-head latent attention (MLA) prologue for vLLM and SGLang."""

import importlib
from types import ModuleType

__version__ = "0.1.0"


def __getattr__(name: str) -> ModuleType:
    # `ops` needs torch, which planning must not pay for.
    if name == "ops":
        return importlib.import_module("mlafuse.ops")
    raise AttributeError(f"module 'mlafuse' has no attribute {name!r}")
