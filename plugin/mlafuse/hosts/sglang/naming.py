"""SGLang tells some of its classes apart by name, as DFLASH does the attention back ends."""

from typing import TypeVar

_Class = TypeVar("_Class", bound=type)


def named_as_host(subclass: _Class) -> _Class:
    """Give our subclass the name of its first base. Its module and qualified name stay ours."""
    subclass.__name__ = subclass.__bases__[0].__name__
    return subclass
