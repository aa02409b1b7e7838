"""How a C compiler lays out a struct that Python declares as a NamedTuple.

A field is an int or bool (int32_t), an Int64, a float, a Pointer, or another such struct. The tests
hold every name, type and offset to csrc's.
"""

import functools
import inspect
import struct
from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

Int64 = Annotated[int, "q"]
Pointer = Annotated[Any, "P"]  # a tensor or None, which reaches the kernel as its address or 0
_CODES = {int: "i", bool: "i", float: "f", Int64: "q", Pointer: "P"}


class Field(NamedTuple):
    """A number or a pointer, at any depth. `code` is its format for the struct module."""

    name: str
    code: str
    offset: int


class Layout(NamedTuple):
    """A struct's fields in order, and the format that packs their values."""

    fields: tuple[Field, ...]
    format: struct.Struct


def layout_of(params: Any) -> Layout:
    """The layout of a struct, or of its class."""
    return _layout_of(params if isinstance(params, type) else params.__class__)


@functools.cache
def _layout_of(kind: Any) -> Layout:
    fields, text = list[Field](), ""
    for name, member in inspect.get_annotations(kind).items():
        if code := _CODES.get(member):
            fields.append(Field(name, code, struct.calcsize(f"{text}0{code}")))
            text += code
            continue
        inner = layout_of(member)
        text += _padding(inner.fields)
        start = struct.calcsize(text)
        fields += (Field(f"{name}.{f.name}", f.code, start + f.offset) for f in inner.fields)
        text += inner.format.format
    return Layout(tuple(fields), struct.Struct(text + _padding(tuple(fields))))


def _padding(fields: tuple[Field, ...]) -> str:
    return "0q" if any(field.code in "qP" for field in fields) else ""


def _flatten(params: tuple[Any, ...]) -> Iterator[Any]:
    for value in params:
        yield from _flatten(value) if isinstance(value, tuple) else (value,)


def unflatten(like: Any, values: Iterator[Any]) -> Any:
    """A struct of the same class as `like`, filled from `values`."""
    return like._make(
        [unflatten(old, values) if isinstance(old, tuple) else next(values) for old in like]
    )


def blank(kind: Any) -> Any:
    """A struct of this class, of zeros and null pointers."""
    members = inspect.get_annotations(kind).values()
    return kind._make(
        None if member == Pointer else 0 if member in _CODES else blank(member)
        for member in members
    )


def split(params: tuple[Any, ...]) -> tuple[list[Any], dict[int, Any]]:
    """The fields' values with 0 for each pointer, and the tensors with data, by field index."""
    values, tensors = list(_flatten(params)), {}
    for index, field in enumerate(layout_of(params).fields):
        if field.code == "P":
            if values[index] is not None and values[index].numel():
                tensors[index] = values[index]
            values[index] = 0
    return values, tensors
