"""What `mlafuse bench` times of `norm_quant`."""

from torch import Tensor

from mlafuse.formats import Quant
from mlafuse.fusions.norm_quant import op
from mlafuse.runtime.workload import EPS, Contender, Inputs, Workload


def timed(work: Workload) -> list[str]:
    """The methods of Steps that this layer has a use for."""
    return ["input_norm", "q_norm"] if work.shape.q_lora_rank else ["input_norm"]


class Steps(Contender):
    """A peer fills in the kernels that it has."""

    def norm(self, x: Tensor, weight: Tensor, residual: Tensor | None = None) -> Tensor:
        """RMSNorm, after an add that also updates `residual`."""
        raise NotImplementedError

    def quantise(self, x: Tensor) -> Tensor:
        """The FP8 values in the workload's format. The scales are made and dropped."""
        raise NotImplementedError

    def norm_quant(self, x: Tensor, weight: Tensor, residual: Tensor | None = None) -> Tensor:
        """A projection's input."""
        normed = self.norm(x, weight, residual)
        return normed if self.work.quant == Quant.NONE else self.quantise(normed)

    def input_norm(self, given: Inputs) -> object:
        """Add, norm and quantiser."""
        return self.norm_quant(*given.hidden)

    def q_norm(self, given: Inputs) -> object:
        """Norm and quantiser of the query's latent."""
        return self.norm_quant(given.latents[:, : given.widths[0]], given.norm_weights[0])


class Ours(Steps):
    """mlafuse."""

    def norm_quant(self, x: Tensor, weight: Tensor, residual: Tensor | None = None) -> Tensor:
        return op.norm_quant(x, weight, EPS, self.work.quant, residual)[0]
