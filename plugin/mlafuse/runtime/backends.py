"""Picks a back end for each op on each device."""

import contextlib
import dataclasses
import functools
import importlib.util
import logging
from collections.abc import Iterator
from typing import Any, Protocol

import torch

from mlafuse.plan import Kernels
from mlafuse.plan.backends import backend_for, backend_refusal
from mlafuse.runtime import library
from mlafuse.runtime.op import Op, Ready
from mlafuse.settings import Backend, backend_by_environment

_LOG = logging.getLogger("mlafuse")


class Implementation(Protocol):
    """A loaded back end."""

    def prepare(self, op: Op, call: Any, device: torch.device) -> Ready | None:
        """The launch that would carry a call out. None says that it has been carried out."""


class _Reference:
    def prepare(self, op: Op, call: Any, device: torch.device) -> None:
        op.reference(call)


REFERENCE = _Reference()
# Why a back end is out for one op, or under None for all of them.
_failures: dict[tuple[Backend, str | None], str] = {}
_chosen: dict[tuple[str, torch.device], Implementation] = {}
_forced: dict[torch.device, Implementation] = {}


def installed_kernels(op: str | None = None) -> Kernels:
    """What this installation can run, less what has failed in this process for `op` or for all."""

    def failure(backend: Backend) -> str | None:
        return _failures.get((backend, None)) or _failures.get((backend, op))

    found = library.installed()
    kernels = Kernels(failure=found) if isinstance(found, str) else Kernels(found.architectures)
    absent = None if importlib.util.find_spec("triton") else "Triton is not installed"
    return dataclasses.replace(
        kernels,
        failure=failure(Backend.NATIVE) or kernels.failure,
        triton_failure=failure(Backend.TRITON) or absent,
    )


@functools.cache
def load(backend: Backend, device: torch.device) -> Implementation:
    """A back end that the guards allow. Triton may still raise anything, such as without `cc`."""
    if backend == Backend.TRITON:
        from mlafuse.runtime.triton import on_device

        return on_device(library.gpu_of(device), device)
    if backend == Backend.REFERENCE:
        return REFERENCE
    found = library.installed()
    assert isinstance(found, library.Library), found
    return found


def rule_out(backend: Backend, reason: str, op: str | None = None) -> None:
    """Keep this process from running `op`, or else any op, on `backend`."""
    _failures[backend, op] = reason
    for key in [key for key in _chosen if op in (None, key[0])]:
        del _chosen[key]


def use(backend: Backend, op: str, device: torch.device) -> None:
    """Send `op` on `device` to `backend` from now on."""
    _chosen[op, device] = load(backend, device)


@contextlib.contextmanager
def using(backend: Backend, device: torch.device) -> Iterator[None]:
    """Send every op on `device` to `backend`, for a while."""
    before = _forced.get(device)
    _forced[device] = load(backend, device)
    try:
        yield
    finally:
        del _forced[device]
        if before:
            _forced[device] = before


def for_op(op: str, device: torch.device) -> Implementation:
    """What the start-up check proved, or else the first back end that the settings allow."""
    return _forced.get(device) or _chosen.get((op, device)) or _choose(op, device)


def _choose(op: str, device: torch.device) -> Implementation:
    """CPU tensors take the reference. So does, under `auto`, a GPU that has no kernels."""
    asked, gpu, on_gpu = backend_by_environment(), library.gpu_of(device), device.type == "cuda"
    broken = library.load_failure() if on_gpu and asked == Backend.AUTO else None
    if broken and (Backend.NATIVE, None) not in _failures:
        rule_out(Backend.NATIVE, broken)
        _LOG.warning("mlafuse moves on from its native kernels: %s", broken)
    while on_gpu and (backend := backend_for(gpu, asked, installed_kernels(op))):
        try:
            use(backend, op, device)
            return _chosen[op, device]
        except Exception as error:
            rule_out(backend, f"the {backend} back end did not load: {error}")
            _LOG.warning("mlafuse: %s", _failures[backend, None])
    if on_gpu and asked != Backend.AUTO:
        against = backend_refusal(gpu, asked, installed_kernels(op))
        raise RuntimeError(f"mlafuse: the {asked} back end cannot run on {device}: {against}")
    return _chosen.setdefault((op, device), REFERENCE)
