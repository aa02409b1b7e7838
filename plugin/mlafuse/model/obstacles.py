"""What a host or a layer can hold against fusions."""

from dataclasses import dataclass
from enum import Enum, auto

EVERY_FUSION = frozenset({"all"})


class Trait(Enum):
    """Something that a fusion does, and that a host's feature may not allow."""

    FEEDS_LINEAR = auto()  # It decides what a linear layer gets as its input.
    READS_WEIGHTS = auto()  # It multiplies by a layer's weights without calling the layer.
    STREAMS_WEIGHTS = auto()  # Its kernels load whole projections while earlier kernels still run.
    REORDERS_SUMS = auto()  # It adds in an order of its own, so its last bits are not the host's.
    USES_SLOTS = auto()  # It finds cache rows by the batch's own slots or page table.
    READS_PAGE_TABLE = auto()
    WRITES_CACHE = auto()
    ROUTES_TOKENS = auto()  # It chooses experts, and finds them all on this rank in their order.


@dataclass(frozen=True)
class Obstacle:
    """Rules out the named `fusions`, and every fusion that has one of `traits`."""

    reason: str
    fusions: frozenset[str] = EVERY_FUSION
    traits: frozenset[Trait] = frozenset()


def only(fusion: str, reason: str) -> Obstacle:
    """An obstacle to one fusion."""
    return Obstacle(reason, frozenset({fusion}))


def by_trait(reason: str, *traits: Trait) -> Obstacle:
    """An obstacle to whichever fusions do these things, future ones included."""
    return Obstacle(reason, fusions=frozenset(), traits=frozenset(traits))


@dataclass(frozen=True)
class Need:
    """In one layer, a host's hook does `fusions` only together with `base`."""

    base: str
    fusions: frozenset[str]
