"""What `mlafuse bench` times of `silu_quant`."""

from torch import Tensor

from mlafuse.formats import Quant
from mlafuse.fusions.silu_quant import op
from mlafuse.runtime.workload import Contender, Inputs, Workload


def timed(work: Workload) -> list[str]:
    """The methods of Steps that this layer has a use for."""
    return ["silu_quant"] if work.around else []


class Steps(Contender):
    """A peer fills in the kernels that it has."""

    def silu_quant(self, given: Inputs) -> Tensor:
        """The FP8 input of the routed experts' second GEMM. The scales are made and dropped."""
        raise NotImplementedError


class Ours(Steps):
    """mlafuse."""

    def silu_quant(self, given: Inputs) -> Tensor:
        return op.silu_quant(given.gate_up, Quant.FP8_GROUP128)[0]
