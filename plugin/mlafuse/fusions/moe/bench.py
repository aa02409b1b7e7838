"""What `mlafuse bench` times of `moe_block`."""

from mlafuse.runtime.workload import Contender, Workload


def timed(work: Workload) -> list[str]:
    """The methods of Steps that this layer has a use for."""
    return []


class Steps(Contender):
    """A peer fills in the kernels that it has."""


class Ours(Steps):
    """mlafuse."""
