"""What `mlafuse bench` times of `linear`."""

import torch
from torch import Tensor

from mlafuse.fusions.linear import limits, op
from mlafuse.fusions.norm_quant import bench as norm_bench
from mlafuse.runtime.workload import Inputs, Workload


def timed(work: Workload) -> list[str]:
    """The methods of Steps that this layer has a use for."""
    return ["o_proj"] if work.outputs else []


class Steps(norm_bench.Steps):
    """A peer fills in the kernels that it has."""

    def o_proj(self, given: Inputs) -> Tensor:
        """The peer's quantiser, and torch's GEMM."""
        x, weight, _ = given.o_proj
        if weight.dtype == torch.bfloat16:
            return x @ weight.T
        one = given.one
        return torch._scaled_mm(self.quantise(x), weight.T, one, one, out_dtype=torch.bfloat16)


class Ours(Steps, norm_bench.Ours):
    """mlafuse."""

    def o_proj(self, given: Inputs) -> Tensor:
        if given.tokens > limits.MAX_TOKENS:
            raise NotImplementedError
        x, weight, scales = given.o_proj
        return op.linear(x, (weight, scales, self.work.quant))
