"""An op's implementations, and what a back end offers it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from mlafuse.settings import Backend


class Target(NamedTuple):
    """An op's kernels on one device. `launch` queues them with their packed parameters."""

    backend: Backend
    has_mma: bool
    launch: Callable[[bytes], None]


@dataclass(frozen=True, kw_only=True)
class Op:
    """`reference` and `launch` take one call, whose arguments are checked and outputs allocated."""

    name: str
    entry: str  # The native library exports it as mlafuse_<entry>.
    reference: Callable[[Any], None]
    launch: Callable[[Any, Target], None]
    triton: str | None  # The module that holds its Triton KERNEL, which is imported only if used.
