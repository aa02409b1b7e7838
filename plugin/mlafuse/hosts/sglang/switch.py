"""Install every hook in SGLang or none. This runs in every process, so it imports little."""

import functools
import logging
from dataclasses import replace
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


def _patches(settings: Settings) -> list[Patch]:
    # Imported here because a release that has moved one of these counts as a failed hook.
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.model_executor.pool_configurator import DefaultPoolConfigurator

    from mlafuse.hosts.sglang.blocks import key_scales, moe

    # One part, so that no staging buffer is made which was not counted.
    layers = Part("fuses nothing", settings, logger)

    def counting_staging(original: Function) -> Function:
        def init(self: Any, kvc: Any) -> None:
            original(self, kvc)
            layers.attempt(_count_staging, self, kvc, settings)

        return init

    def fusing_after(original: Function) -> Function:
        def init_attention_backends(self: Any) -> None:
            key_scales.hold_at_one(self, logger)
            original(self)
            _fuse_runner(self, layers, settings)

        return init_attention_backends

    return [
        *moe.patches(settings),
        Patch(DefaultPoolConfigurator, "__init__", ("self", "kvc"), counting_staging),
        Patch(ModelRunner, "init_attention_backends", ("self",), fusing_after),
    ]


def _count_staging(sizer: Any, configurator: Any, settings: Settings) -> None:
    from mlafuse.hosts.sglang import adapter

    size = 0 if configurator.is_draft_worker else adapter.staging_bytes(configurator, settings)
    reserved_page = size * configurator.page_size
    sizes = sizer._cell_size + size, sizer._fixed_overhead_bytes + reserved_page
    sizer._cell_size, sizer._fixed_overhead_bytes = sizes


def _fuse_runner(runner: Any, part: Part, settings: Settings) -> None:
    # A rank that has failed already must still tell the others.
    groups = replace(part, failure=None).attempt(_groups, runner)
    if groups is None:
        return
    # On another version, importing the adapter or describing is what meets a missing name.
    if described := part.attempt_together(groups, _prepare, runner):
        from mlafuse.hosts.sglang import adapter

        plan = adapter.fuse(runner, described, settings, groups)
        adapter.report(plan, runner, described, settings)


def _groups(runner: Any) -> list[Any]:
    """The process groups whose every rank sets up such a runner at this point."""
    from sglang.srt.runtime_context import get_exec, get_parallel

    parallel = get_parallel()
    if get_exec().moe.elastic_ep_backend:  # A rank may join an engine that is serving already.
        return [parallel.attn_tp_group.cpu_group]
    stages = [] if runner.is_draft_worker else [parallel.pp_group.cpu_group]
    return [parallel.tp_group.cpu_group, *stages]


def _prepare(runner: Any) -> Any:
    from mlafuse.hosts.sglang import describe

    return describe.describe_runner(runner)
