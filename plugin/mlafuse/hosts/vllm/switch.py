"""Whether an engine asked for mlafuse. This runs in every vLLM process, so it imports little."""

import logging
from typing import Any

from mlafuse.errors import StartupError, unknown
from mlafuse.hosts import patching
from mlafuse.hosts.faults import Part
from mlafuse.settings import Settings, enabled_by_environment

_KEY = "mlafuse"
_LOG = logging.getLogger("vllm.mlafuse")


def settings_if_enabled(config: Any) -> Settings | None:
    """The settings, if --additional-config or else MLAFUSE_ENABLE turns the plugin on."""
    extra = config.additional_config
    if isinstance(extra, dict) and _KEY in extra:
        enabled = extra[_KEY]
        if not isinstance(enabled, bool):
            raise unknown(f'--additional-config "{_KEY}"', enabled, ("true", "false"))
    else:
        enabled = enabled_by_environment()
    if enabled and not isinstance(extra, dict):
        raise StartupError(f"mlafuse needs additional_config to be a dict, got {type(extra)}")
    return Settings.from_environment() if enabled else None


def announce(config: Any) -> bool:
    """Vet the settings early, and write the switch where workers on other machines see it."""
    if enabled := settings_if_enabled(config) is not None:
        config.additional_config = {**config.additional_config, _KEY: True}
    return enabled


def enter_worker(config: Any) -> None:
    """Hook this process if the engine asked for it."""
    if settings := settings_if_enabled(config):
        Part("has no MoE guard", settings, _LOG).attempt(_guard_moe, settings)
        Part("fuses nothing", settings, _LOG).attempt(_hook_prologue)


def _guard_moe(settings: Settings) -> None:
    from mlafuse.hosts.vllm import moe

    patching.install(moe.patches(settings))


def _hook_prologue() -> None:
    from mlafuse.hosts.vllm import adapter

    adapter.install()
