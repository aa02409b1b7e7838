"""Our subclass of each attention back end. One is imported only if the host runs it."""

import importlib
from collections.abc import Callable
from typing import Any

from sglang.srt.layers.attention.tbo_backend import TboAttnBackend

from mlafuse.hosts.patching import Function, Patch, install

_NAMES = ("fa3", "flashinfer", "flashmla", "trtllm_mla")


def module_of(name: str) -> Any:
    """The module for the back end of this name, with its `Host`, `Fused` and `SEAMS`, or None."""
    return importlib.import_module(f"{__name__}.{name}") if name in _NAMES else None


def instances(runner: Any) -> list[Any]:
    """A runner's back ends. Two-batch overlap has one more for each micro-batch."""
    backend = runner.attn_backend
    return [backend.primary, *backend.children] if type(backend) is TboAttnBackend else [backend]


def fuse_backends(runner: Any, hooks: Any, staging: Callable[[Any], Any] | None) -> None:
    """Hook a runner's back ends, and those that speculation builds for it later."""

    def adopt(backend: Any) -> None:
        if type(backend) is hooks.Host:
            backend.__class__ = hooks.Fused
            backend.allocate(staging and staging(backend.token_to_kv_pool))

    for backend in instances(runner):
        adopt(backend)
    runner.mlafuse_adopt = adopt
    install([Patch(hooks.Host, "__init__", ("self", "model_runner"), _adopting)])


def _adopting(original: Function) -> Function:
    def init(self: Any, model_runner: Any, *args: Any, **kwargs: Any) -> None:
        original(self, model_runner, *args, **kwargs)
        if adopt := getattr(model_runner, "mlafuse_adopt", None):
            adopt(self)

    return init
