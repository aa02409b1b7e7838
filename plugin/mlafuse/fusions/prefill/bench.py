"""What `mlafuse bench` times of `sparse_attention`."""

from torch import Tensor

from mlafuse.fusions.attention.bench import SOFTMAX_SCALE
from mlafuse.fusions.attention.limits import LATENT
from mlafuse.fusions.prefill import limits, op
from mlafuse.runtime.workload import Contender, Inputs, Workload


def timed(work: Workload) -> list[str]:
    """The methods of Steps that this layer has a use for."""
    return ["sparse_attention"] if work.selects else []


class Steps(Contender):
    """A peer fills in the kernels that it has."""

    def sparse_attention(self, given: Inputs) -> Tensor:
        """The attended latents of one prompt."""
        raise NotImplementedError


class Ours(Steps):
    """mlafuse."""

    def sparse_attention(self, given: Inputs) -> Tensor:
        if given.tokens < limits.HOOK_TOKENS:
            raise NotImplementedError
        cache, selection, starts = given.prompt
        absorbed, rotated = given.absorbed[0].tensor_split([LATENT], 2)
        return op.sparse_attention(
            absorbed,
            rotated,
            cache,
            selection=selection,
            starts=starts,
            layout=self.work.layout,
            softmax_scale=SOFTMAX_SCALE,
        )
