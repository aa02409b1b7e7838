"""What `mlafuse bench` times of `moe_sum`."""

from torch import Tensor

from mlafuse.fusions.moe_sum import op
from mlafuse.runtime.workload import Contender, Inputs, Workload

SCALE = 2.5


def timed(work: Workload) -> list[str]:
    """The methods of Steps that this layer has a use for."""
    return ["moe_sum"] if work.around else []


class Steps(Contender):
    """A peer fills in the kernels that it has."""

    def moe_sum(self, given: Inputs) -> Tensor:
        """The routed experts' sum times SCALE, plus the shared expert's output."""
        raise NotImplementedError


class Ours(Steps):
    """mlafuse."""

    def moe_sum(self, given: Inputs) -> Tensor:
        return op.moe_sum(*given.expert_outputs, routed_scale=SCALE)
