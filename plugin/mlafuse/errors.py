"""The errors that mlafuse raises on purpose."""

from collections.abc import Iterable


class InputError(ValueError):
    """A mistake in a setting, an argument or a file. The command line exits 2 on it."""


class StartupError(RuntimeError):
    """The host must not start as it is configured."""


def unknown(what: str, value: object, valid: Iterable[str]) -> InputError:
    """The error for a value outside a fixed list."""
    return InputError(f"{what}: unknown value {value!r}; valid values are {', '.join(valid)}")
