"""What `mlafuse bench` times of `gather_kv`."""

from mlafuse.formats import CacheLayout
from mlafuse.fusions.gather_kv import op
from mlafuse.runtime.workload import Contender, Inputs, Workload


def timed(work: Workload) -> list[str]:
    """The methods of Steps that this layer has a use for."""
    return ["gather_kv"] if work.layout == CacheLayout.FP8 else []


class Steps(Contender):
    """A peer fills in the kernels that it has."""

    def gather_kv(self, given: Inputs) -> object:
        """The live rows of the cache, in 16 bits."""
        raise NotImplementedError


class Ours(Steps):
    """mlafuse."""

    def gather_kv(self, given: Inputs) -> object:
        table, starts, out = given.live
        rows = -1, 1, out.shape[-1]
        op.gather_kv(given.cache.view(rows), table, starts, out.view(rows))
        return None
