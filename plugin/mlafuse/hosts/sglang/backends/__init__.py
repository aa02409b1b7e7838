"""Our subclass of each attention back end. One is imported only if the host runs it."""

import importlib
from collections.abc import Callable
from typing import Any

from sglang.srt.layers.attention.tbo_backend import TboAttnBackend

from mlafuse.hosts.patching import Function, Patch, install
from mlafuse.prove.edits import Edits

_NAMES = ("fa3", "flashinfer", "flashmla", "trtllm_mla")


def module_of(name: str) -> Any:
    """The module for the back end of this name, with its `Host` and `Fused`, or None."""
    return importlib.import_module(f"{__name__}.{name}") if name in _NAMES else None


def instances(runner: Any) -> list[Any]:
    """A runner's back ends. Two-batch overlap has one more for each micro-batch."""
    backend = runner.attn_backend
    return [backend.primary, *backend.children] if type(backend) is TboAttnBackend else [backend]


def fuse_backends(
    runner: Any, hooks: Any, staging: Callable[[Any], Any] | None, edits: Edits
) -> None:
    """Hook a runner's back ends, and those that speculation builds for it later."""

    def adopt(backend: Any, edits: Edits) -> None:
        if type(backend) is hooks.Host:
            edits.set_class(backend, hooks.Fused)
            edits.set(backend, **backend.added_state(staging and staging(backend.token_to_kv_pool)))

    for backend in instances(runner):
        adopt(backend, edits)
    edits.set(runner, mlafuse_adopt=adopt)
    # The patch stays, but does nothing for a runner without that attribute.
    install([Patch(hooks.Host, "__init__", ("self", "model_runner"), _adopting)])


def _adopting(original: Function) -> Function:
    def init(self: Any, model_runner: Any, *args: Any, **kwargs: Any) -> None:
        original(self, model_runner, *args, **kwargs)
        if adopt := getattr(model_runner, "mlafuse_adopt", None):
            with Edits() as edits:
                adopt(self, edits)
                edits.keep()

    return init
