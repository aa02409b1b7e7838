"""Picks the implementation for a device."""

import contextlib
import dataclasses
import functools
import importlib.util
import logging
from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor

from mlafuse.ops import library, reference
from mlafuse.ops.calls import Gather, Indexer, NormQuant, RopeStore
from mlafuse.ops.native import Native
from mlafuse.plan import Kernels
from mlafuse.plan.backends import backend_for, backend_refusal
from mlafuse.settings import Backend, backend_by_environment

_LOG = logging.getLogger("mlafuse")


class Implementation(Protocol):
    """What a back end offers. Arguments are checked and outputs allocated."""

    def norm_quant(self, call: NormQuant) -> None: ...
    def rope_store(self, call: RopeStore) -> None: ...
    def indexer(self, call: Indexer) -> None: ...
    def concat_k(self, nope: Tensor, rope: Tensor, out: Tensor) -> None: ...
    def gather_kv(self, call: Gather) -> None: ...


_failures: dict[Backend, str] = {}
_chosen: dict[torch.device, Implementation] = {}


def installed_kernels() -> Kernels:
    """What this installation can run, less what has failed in this process."""
    found = library.installed()
    kernels = Kernels(failure=found) if isinstance(found, str) else Kernels(found.architectures)
    absent = None if importlib.util.find_spec("triton") else "Triton is not installed"
    return dataclasses.replace(
        kernels,
        failure=_failures.get(Backend.NATIVE, kernels.failure),
        triton_failure=_failures.get(Backend.TRITON, absent),
    )


@functools.cache
def load(backend: Backend, device: torch.device) -> Implementation:
    """A back end that the guards allow. Triton may still raise anything, such as without `cc`."""
    if backend == Backend.TRITON:
        from mlafuse.ops.triton import on_device

        return on_device(library.gpu_of(device), device)
    if backend == Backend.REFERENCE:
        return reference
    found = library.installed()
    assert isinstance(found, library.Library), found
    return Native(found)


def rule_out(backend: Backend, reason: str) -> None:
    """Keep this process from planning or running with `backend`."""
    _failures[backend] = reason
    _chosen.clear()


def use(backend: Backend, device: torch.device) -> None:
    """Send the ops on `device` to `backend` from now on."""
    _chosen[device] = load(backend, device)


@contextlib.contextmanager
def using(backend: Backend, device: torch.device) -> Iterator[None]:
    """As `use`, for a while."""
    before = _chosen.get(device)
    use(backend, device)
    try:
        yield
    finally:
        _chosen.pop(device, None)
        if before:
            _chosen[device] = before


def for_device(device: torch.device) -> Implementation:
    """What the start-up check proved, or else the first back end that the settings allow."""
    return _chosen.get(device) or _choose(device)


def _choose(device: torch.device) -> Implementation:
    """CPU tensors take the reference. So does, under `auto`, a GPU that has no kernels."""
    asked, gpu = backend_by_environment(), library.gpu_of(device)
    if device.type == "cuda" and asked == Backend.AUTO and (broken := library.load_failure()):
        _LOG.warning("mlafuse moves on from its native kernels: %s", broken)
    while device.type == "cuda" and (backend := backend_for(gpu, asked, installed_kernels())):
        try:
            use(backend, device)
            return _chosen[device]
        except Exception as error:
            rule_out(backend, f"the {backend} back end did not load: {error}")
            _LOG.warning("mlafuse: %s", _failures[backend])
    if device.type == "cuda" and asked != Backend.AUTO:
        against = backend_refusal(gpu, asked, installed_kernels())
        raise RuntimeError(f"mlafuse: the {asked} back end cannot run on {device}: {against}")
    return _chosen.setdefault(device, reference)
