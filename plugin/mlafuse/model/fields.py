"""Typed access to a config's values. Every complaint names the file and the field."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from mlafuse.errors import InputError

_EXCERPT = 120


def excerpt(text: str, length: int = _EXCERPT) -> str:
    """Text from a config, short enough for a message."""
    return text if len(text) <= length else f"{text[:length]}..."


@dataclass(frozen=True)
class Field:
    """A JSON value and where it lies. A field that is absent or null is false."""

    file: str
    path: str
    value: Any

    def __bool__(self) -> bool:
        return self.value is not None

    def __getitem__(self, key: str) -> "Field":
        path = f"{self.path}.{excerpt(key)}" if self.path else excerpt(key)
        return Field(self.file, path, self.members().get(key))

    def first(self, *keys: str) -> "Field":
        """The first of these members that is there."""
        return next(filter(None, (self[key] for key in keys)), self[keys[0]])

    def error(self, cause: str) -> InputError:
        """The error for something wrong with this field."""
        return InputError(f"{self.file}: {self.path or 'top level'}: {cause}")

    def expected(self, what: str) -> InputError:
        """The error for a value of the wrong kind."""
        got = excerpt(json.dumps(self.value)) if self else "nothing"
        return self.error(f"expected {what}, got {got}")

    def members(self) -> dict[str, Any]:
        """An object's members; none if it is absent."""
        if self and not isinstance(self.value, dict):
            raise self.expected("an object")
        return self.value or {}

    def items(self) -> list["Field"]:
        """A list's items; none if it is absent."""
        if self and not isinstance(self.value, list):
            raise self.expected("a list")
        values = enumerate(self.value or ())
        return [Field(self.file, f"{self.path}[{index}]", value) for index, value in values]

    def names(self) -> list[str]:
        """A list of strings; empty if it is absent."""
        if isinstance(self.value, list) and all(isinstance(item, str) for item in self.value):
            return self.value
        return [item.text() for item in self.items()]

    def text(self, default: str | None = None) -> str:
        """A string, required unless there is a default."""
        value = self.value if self else default
        if not isinstance(value, str):
            raise self.expected("a string")
        return value

    def word(self, default: str | None = None) -> str:
        """A string whose letter case does not matter, in lower case."""
        return self.text(default).strip().lower()

    def choice(self, valid: Iterable[str], default: str | None = None) -> str:
        """One of some lower-case words."""
        if (word := self.word(default)) not in list(valid):
            raise self.expected(f"one of {', '.join(valid)}")
        return word

    def flag(self, default: bool = False) -> bool:
        """A boolean."""
        if self and not isinstance(self.value, bool):
            raise self.expected("true or false")
        return self.value if self else default

    def number(self, default: int | None = None, least: int = 1, most: int = 1 << 24) -> int:
        """A whole number, required unless there is a default."""
        if not self and default is not None:
            return default
        if type(self.value) is not int or not least <= self.value <= most:
            raise self.expected(f"a whole number from {least} to {most}")
        return self.value

    def pair(self) -> tuple[int, int]:
        """Two positive whole numbers."""
        if not isinstance(self.value, list) or len(self.value) != 2:
            raise self.expected("a list of two numbers")
        first, second = self.items()
        return first.number(), second.number()
