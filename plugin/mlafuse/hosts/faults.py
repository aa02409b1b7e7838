"""What becomes of hooks that do not fit the host, as on a version that we have not tested."""

import logging
from collections.abc import Callable, Sequence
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
    failure: str | None = None

    def attempt(self, step: Callable[..., _Result], *arguments: Any) -> _Result | None:
        """The result, or None from the first failure on. A step that fails must change nothing."""
        if self.failure:
            return None
        try:
            return step(*arguments)
        except InputError:  # our own refusal, which is meant to stop the host
            raise
        except Exception as error:  # Another version can differ in any way.
            self._fail(_words(error), error)
            return None

    def attempt_together(
        self, groups: Sequence[Any], step: Callable[..., _Result], *arguments: Any
    ) -> _Result | None:
        """As `attempt`, but a failure on any rank of the process groups `groups` is one on all."""
        from mlafuse.prove import ranks  # needs torch, which a launcher must not pay for

        result, cause = None, None
        if not self.failure:
            try:
                result = step(*arguments)
            except Exception as error:  # The other ranks must hear of it before it stops this one.
                cause = error
        own = self.failure or (cause and _words(cause))
        failures = ranks.gather([own] if own else [], groups)
        if isinstance(cause, InputError):
            raise cause
        if failures and not self.failure:
            reason, place = next(iter(failures.items()))
            self._fail(place + reason, cause)
        return None if self.failure else result

    def _fail(self, reason: str, cause: Exception | None) -> None:
        if self.settings.strict:
            raise StartupError(f"MLAFUSE_STRICT=1, and a hook failed: {reason}") from cause
        self.failure = reason
        self.log.warning("mlafuse %s %s: %s", __version__, self.outcome, reason)


def _words(error: Exception) -> str:
    return str(error) or type(error).__name__
