"""The `vllm.general_plugins` entry point. It gets no config, so it hooks the places that do."""

import functools
import logging
import sys
from collections.abc import Callable
from typing import Any

_WORKERS = "vllm.v1.worker.worker_base"
_ARGUMENTS = "vllm.engine.arg_utils"


def register() -> None:
    """Hook what this process has loaded. Importing the worker in a front end would cost seconds."""
    _after(_ARGUMENTS, "EngineArgs", "create_engine_config", _configured)
    _after(_WORKERS, "WorkerBase", "__init__", _worker_made)


def _configured(_: Any, config: Any) -> None:
    from mlafuse.hosts.vllm import switch

    if switch.announce(config):
        # The engine may run in this process, or in a fork of it.
        __import__(_WORKERS)
        register()


def _worker_made(worker: Any, _: None) -> None:
    from mlafuse.hosts.vllm import switch

    switch.enter_worker(worker.vllm_config)


def _after(module: str, class_name: str, name: str, action: Callable[[Any, Any], None]) -> None:
    """If `module` is loaded, have a method call `action(self, result)` before it returns."""
    if module not in sys.modules:
        return
    owner = getattr(sys.modules[module], class_name, None)
    if owner is None or not hasattr(owner, name):
        log = logging.getLogger("vllm.mlafuse")
        log.warning("mlafuse cannot be enabled: this vLLM has no %s.%s", class_name, name)
        return
    method = getattr(owner, name)
    if getattr(method, "mlafuse_action", None) is action:
        return

    @functools.wraps(method)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        action(self, result)
        return result

    vars(wrapper)["mlafuse_action"] = action
    setattr(owner, name, wrapper)
