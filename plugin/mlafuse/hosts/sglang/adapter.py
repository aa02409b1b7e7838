"""Install every hook in SGLang or none."""

import functools
import logging
from typing import Any

from mlafuse.hosts.faults import Part
from mlafuse.hosts.patching import Function, Patch
from mlafuse.hosts.sglang.registry import hook
from mlafuse.settings import Settings

logger = logging.getLogger("mlafuse")


@functools.cache
def enable(settings: Settings) -> None:
    """Hook this process. SGLang stays as it was if that fails, unless the settings are strict."""
    part = Part("is off, its MoE guard included", settings, logger)
    part.attempt(lambda: hook(_patches(settings)))


def _prologue() -> Any:
    """The layer hooks, if they fit. Only a process that holds a model pays for importing them."""
    from mlafuse.hosts.sglang import prologue

    prologue.check()
    return prologue


def _patches(settings: Settings) -> list[Patch]:
    # Imported here because a release that has moved one of these counts as a failed hook.
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.model_executor.pool_configurator import DefaultPoolConfigurator

    from mlafuse.hosts.sglang import moe

    # One part, so that no staging buffer is made which was not counted.
    layers = Part("fuses nothing", settings, logger)

    def count_staging(sizer: Any, kvc: Any) -> None:
        size = 0 if kvc.is_draft_worker else _prologue().staging_bytes(kvc, settings)
        reserved_page = size * kvc.page_size
        sizes = sizer._cell_size + size, sizer._fixed_overhead_bytes + reserved_page
        sizer._cell_size, sizer._fixed_overhead_bytes = sizes

    def counting_staging(original: Function) -> Function:
        def init(self: Any, kvc: Any) -> None:
            original(self, kvc)
            layers.attempt(count_staging, self, kvc)

        return init

    def fusing_after(original: Function) -> Function:
        def init_attention_backends(self: Any) -> None:
            original(self)
            prologue = layers.attempt(_prologue)
            if prologue and (described := layers.attempt(prologue.describe_runner, self)):
                prologue.fuse(self, described, settings)

        return init_attention_backends

    return [
        *moe.patches(settings),
        Patch(DefaultPoolConfigurator, "__init__", ("self", "kvc"), counting_staging),
        Patch(ModelRunner, "init_attention_backends", ("self",), fusing_after),
    ]
