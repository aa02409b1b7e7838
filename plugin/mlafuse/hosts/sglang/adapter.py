"""Install every hook in SGLang or none, and say what they did."""

import functools
import logging
from typing import Any

from mlafuse import __version__
from mlafuse.errors import StartupError
from mlafuse.hosts.patching import Function, Patch, install
from mlafuse.settings import Settings

logger = logging.getLogger("mlafuse")
_NOT_FUSED = "this version does not hook the attention prologue in SGLang"


@functools.cache
def enable(settings: Settings) -> None:
    """Hook this process. SGLang stays as it was if that fails, unless the settings are strict.

    SGLang's HookRegistry applies hooks one at a time, logs those that fail, and has already run
    when the flag is parsed, so the hooks go in through `patching`.
    """
    try:
        install(_patches(settings))
    except (ImportError, StartupError) as error:
        if settings.strict:
            raise StartupError(f"MLAFUSE_STRICT=1, and a hook failed: {error}") from error
        logger.warning("mlafuse %s is off, its MoE guard included: %s", __version__, error)
        return
    if settings.strict:
        raise StartupError(f"MLAFUSE_STRICT=1, and nothing is fused: {_NOT_FUSED}")


def _patches(settings: Settings) -> list[Patch]:
    # Imported here because a release that has moved one of these counts as a failed hook.
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.runtime_context import get_parallel

    from mlafuse.hosts.sglang import moe

    def reporting(original: Function) -> Function:
        def load_model(self: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(self, *args, **kwargs)
            if get_parallel().tp_rank == 0 and not self.is_draft_worker:
                logger.info(_message(moe.chosen(self.model)))
            return result

        return load_model

    return [*moe.patches(settings), Patch(ModelRunner, "load_model", ("self",), reporting)]


def _message(backend: str | None) -> str:
    experts = f"FP8 experts run on {backend}" if backend else "it found no FP8 experts"
    return f"mlafuse {__version__}: the MoE guard is on; {experts}. Nothing is fused: {_NOT_FUSED}."
