"""Whether an engine asked for mlafuse. This runs in every vLLM process, so it imports little."""

import logging
from typing import Any

from mlafuse.errors import StartupError
from mlafuse.hosts import patching
from mlafuse.hosts.faults import Part
from mlafuse.hosts.patching import Function, Patch
from mlafuse.settings import Settings, enabled_by_environment, truth

_KEY = "mlafuse"
_LOG = logging.getLogger("vllm.mlafuse")


def settings_if_enabled(config: Any) -> Settings | None:
    """The settings, if --additional-config or else MLAFUSE_ENABLE turns the plugin on."""
    extra = config.additional_config
    if isinstance(extra, dict) and _KEY in extra:
        enabled = truth(f'--additional-config "{_KEY}"', extra[_KEY])
    else:
        enabled = enabled_by_environment()
    if enabled and not isinstance(extra, dict):
        raise StartupError(f"mlafuse needs additional_config to be a dict, got {type(extra)}")
    if not enabled:
        return None
    from mlafuse.fusions import Fusion

    return Settings.from_environment(Fusion)


def announce(config: Any) -> bool:
    """Vet the settings early, and write the switch where workers on other machines see it."""
    if enabled := settings_if_enabled(config) is not None:
        config.additional_config = {**config.additional_config, _KEY: True}
    return enabled


def enter_worker(config: Any) -> None:
    """Hook this process if the engine asked for it."""
    if settings := settings_if_enabled(config):
        Part("has no MoE guard", settings, _LOG).attempt(_guard_moe, settings)
        Part("may not read INT4 experts", settings, _LOG).attempt(_keep_int4_codes, settings)
        Part("fuses nothing", settings, _LOG).attempt(_hook_prologue)


def _guard_moe(settings: Settings) -> None:
    from mlafuse.hosts.vllm.blocks import moe

    patching.install(moe.patches(settings))


def _keep_int4_codes(settings: Settings) -> None:
    from mlafuse.fusions import Fusion

    fusion = Fusion.INT4_MOE_BLOCK
    if fusion.spec.is_offered(settings) and fusion not in settings.disable:
        from mlafuse.hosts.vllm.blocks import int4_codes

        patching.install([int4_codes.PATCH])


def _hook_prologue() -> None:
    from vllm.v1.worker.gpu_worker import Worker

    patching.install([Patch(Worker, "load_model", ("self",), _fusing_after)])


def _fusing_after(load_model: Function) -> Function:
    def load_and_fuse(self: Any, *args: Any, **kwargs: Any) -> None:
        from vllm.config import set_current_vllm_config

        load_model(self, *args, **kwargs)
        # A later engine in the same process may not have asked for us.
        if settings := settings_if_enabled(self.vllm_config):
            with set_current_vllm_config(self.vllm_config):
                _fuse_worker(self, settings)

    return load_and_fuse


def _fuse_worker(worker: Any, settings: Settings) -> None:
    from vllm.distributed import get_pcp_group, get_pp_group, get_tp_group

    config = worker.vllm_config
    groups = [get_group().cpu_group for get_group in (get_tp_group, get_pcp_group, get_pp_group)]
    # On another version, importing the adapter or describing is what meets a missing name.
    part = Part("fuses nothing", settings, _LOG)
    if described := part.attempt_together(groups, _prepare, worker):
        from mlafuse.hosts.vllm import adapter

        plan = adapter.fuse(described, config, worker.device, settings, groups)
        adapter.report(plan, described, config, settings)


def _prepare(worker: Any) -> Any:
    from mlafuse.hosts.vllm import adapter

    config = worker.vllm_config
    draft = worker.get_draft_model() if config.speculative_config else None
    return adapter.prepare(worker.get_model(), draft, config)
