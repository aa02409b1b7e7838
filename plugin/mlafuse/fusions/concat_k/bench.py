"""What `mlafuse bench` times of `concat_k`."""

from torch import Tensor

from mlafuse.fusions.concat_k import op
from mlafuse.runtime.workload import Contender, Inputs, Workload


def timed(work: Workload) -> list[str]:
    """The methods of Steps that this layer has a use for."""
    return ["concat_k"] if work.shape.qk_rope_head_dim else []


class Steps(Contender):
    """A peer fills in the kernels that it has."""

    def concat_k(self, given: Inputs) -> Tensor:
        """Prefill's keys."""
        raise NotImplementedError


class Ours(Steps):
    """mlafuse."""

    def concat_k(self, given: Inputs) -> Tensor:
        return op.concat_k(given.own_keys, given.latents[:, -given.widths[2] :])
