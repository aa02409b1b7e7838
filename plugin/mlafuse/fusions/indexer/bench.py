"""What `mlafuse bench` times of `indexer`."""

from mlafuse.formats.indexer import WIDTH
from mlafuse.fusions.indexer import op
from mlafuse.runtime.workload import EPS, Contender, Inputs, Workload


def timed(work: Workload) -> list[str]:
    """The methods of Steps that this layer has a use for."""
    return ["indexer"] if work.index_heads else []


class Steps(Contender):
    """A peer fills in the kernels that it has."""

    def indexer(self, given: Inputs) -> object:
        """All that the `indexer` op does."""
        raise NotImplementedError


class Ours(Steps):
    """mlafuse."""

    def indexer(self, given: Inputs) -> object:
        query, key, weights, norm_weight, bias, table, cache = given.index
        return op.indexer(
            query,
            key,
            weights,
            norm_weight=norm_weight,
            norm_bias=bias,
            eps=EPS,
            softmax_scale=WIDTH**-0.5,
            positions=given.rotary[0],
            cos_sin=table,
            cache=cache,
            slots=given.slots,
        )
