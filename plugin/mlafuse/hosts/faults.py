"""What becomes of hooks that do not fit the host, as on a version that we have not tested."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from mlafuse import __version__
from mlafuse.errors import InputError, StartupError
from mlafuse.settings import Settings

_Result = TypeVar("_Result")


@dataclass
class Part:
    """Steps that stand down together. `outcome` says what the operator is then left with."""

    outcome: str
    settings: Settings
    log: logging.Logger
    failed: bool = False

    def attempt(self, step: Callable[..., _Result], *arguments: Any) -> _Result | None:
        """The result, or None from the first failure on. A step that fails must change nothing."""
        if self.failed:
            return None
        try:
            return step(*arguments)
        except InputError:  # our own refusal, which is meant to stop the host
            raise
        except Exception as error:  # Another version can differ in any way.
            if self.settings.strict:
                raise StartupError(f"MLAFUSE_STRICT=1, and a hook failed: {error}") from error
            self.failed = True
            self.log.warning("mlafuse %s %s: %s", __version__, self.outcome, error)
            return None
