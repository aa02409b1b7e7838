"""An op's implementations, and what passes between it and a back end."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from mlafuse.settings import Backend


class Target(NamedTuple):
    """What the kernels that will take a call can do."""

    backend: Backend
    has_mma: bool


class Launch(NamedTuple):
    """All the work of one call, as a value. Making it computes nothing.

    Each tensor in it is one of the op's arguments or results, or is listed in `scratch`.
    """

    params: Any  # the kernels' struct
    scratch: tuple[Tensor, ...] = ()  # allocated anew for each launch, and not cleared
    before: "partial[None] | None" = None  # PyTorch's work ahead of the kernels, by keywords


class Ready(NamedTuple):
    """A launch on one back end. `start` takes the addresses of the struct's tensors, in order."""

    launch: Launch
    start: Callable[[Iterable[int]], None]


@dataclass(frozen=True, kw_only=True)
class Op:
    """`reference` and `launch` take one call, whose arguments are checked and outputs allocated."""

    name: str
    entry: str  # The native library exports it as mlafuse_<entry>.
    reference: Callable[[Any], None]
    launch: Callable[[Any, Target], Launch]
    triton: str | None  # The module that holds its Triton KERNEL, which is imported only if used.
