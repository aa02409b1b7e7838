"""Install every hook in SGLang or none."""

import functools
import logging
from types import ModuleType
from typing import Any

from mlafuse import __version__
from mlafuse.errors import StartupError
from mlafuse.hosts.patching import Function, Patch
from mlafuse.hosts.sglang.registry import hook
from mlafuse.settings import Settings

logger = logging.getLogger("mlafuse")


@functools.cache
def enable(settings: Settings) -> None:
    """Hook this process. SGLang stays as it was if that fails, unless the settings are strict."""
    try:
        hook(_patches(settings))
    except (ImportError, StartupError) as error:
        _failed(settings, "is off, its MoE guard included", error)


def _failed(settings: Settings, outcome: str, error: Exception) -> None:
    if settings.strict:
        raise StartupError(f"MLAFUSE_STRICT=1, and a hook failed: {error}") from error
    logger.warning("mlafuse %s %s: %s", __version__, outcome, error)


@functools.cache
def _prologue(settings: Settings) -> ModuleType | None:
    """The layer hooks, if they fit. Only a process that holds a model pays for importing them."""
    try:
        from mlafuse.hosts.sglang import prologue

        prologue.check()
    except (ImportError, StartupError) as error:
        _failed(settings, "fuses nothing", error)
        return None
    return prologue


def _patches(settings: Settings) -> list[Patch]:
    # Imported here because a release that has moved one of these counts as a failed hook.
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.model_executor.pool_configurator import DefaultPoolConfigurator

    from mlafuse.hosts.sglang import moe

    def counting_staging(original: Function) -> Function:
        def init(self: Any, kvc: Any) -> None:
            original(self, kvc)
            if not kvc.is_draft_worker and (prologue := _prologue(settings)):
                size = prologue.staging_bytes(kvc, settings)
                self._cell_size += size
                self._fixed_overhead_bytes += size * kvc.page_size  # the reserved page

        return init

    def fusing_after(original: Function) -> Function:
        def init_attention_backends(self: Any) -> None:
            original(self)
            if prologue := _prologue(settings):
                prologue.fuse(self, settings)

        return init_attention_backends

    return [
        *moe.patches(settings),
        Patch(DefaultPoolConfigurator, "__init__", ("self", "kvc"), counting_staging),
        Patch(ModelRunner, "init_attention_backends", ("self",), fusing_after),
    ]
