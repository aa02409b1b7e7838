"""Picks the implementation for a device."""

import functools
from typing import Protocol

import torch
from torch import Tensor

from mlafuse.ops import library, reference
from mlafuse.ops.calls import Gather, Indexer, NormQuant, RopeStore
from mlafuse.ops.native import Native
from mlafuse.plan import Kernels
from mlafuse.plan.guards import backend_refusal
from mlafuse.settings import Backend, Settings


class Implementation(Protocol):
    """What a back end offers. Arguments are checked and outputs allocated."""

    def norm_quant(self, call: NormQuant) -> None: ...
    def rope_store(self, call: RopeStore) -> None: ...
    def indexer(self, call: Indexer) -> None: ...
    def concat_k(self, nope: Tensor, rope: Tensor, out: Tensor) -> None: ...
    def gather_kv(self, call: Gather) -> None: ...


def installed_kernels() -> Kernels:
    """What this installation's native library holds."""
    found = library.installed()
    return Kernels(failure=found) if isinstance(found, str) else Kernels(found.architectures)


@functools.cache
def for_device(device: torch.device) -> Implementation:
    """CPU tensors take the reference. So does, under `auto`, a GPU that has no kernels."""
    backend = Settings.from_environment().backend
    if device.type != "cuda" or backend == Backend.REFERENCE:
        return reference
    found = library.installed()
    against = backend_refusal(library.gpu_of(device), backend, installed_kernels())
    if not against and isinstance(found, library.Library):
        return Native(found)
    if backend == Backend.AUTO:
        return reference
    raise RuntimeError(f"mlafuse: the {backend} back end cannot run on {device}: {against}")
