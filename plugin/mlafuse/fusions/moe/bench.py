"""What `mlafuse bench` times of `moe_block`."""

from torch import Tensor

from mlafuse.fusions.moe import op
from mlafuse.fusions.moe.call import Mlp
from mlafuse.fusions.moe.spec import MOE_TOKENS
from mlafuse.runtime.workload import Contender, Inputs, Workload


def timed(work: Workload) -> list[str]:
    """The methods of Steps that this layer has a use for."""
    return ["moe_block"] if work.mlp else []


class Steps(Contender):
    """A peer fills in the kernels that it has."""

    def moe_block(self, given: Inputs) -> Tensor:
        """From the normed input to the sum of the routed experts and the shared one."""
        raise NotImplementedError


class Ours(Steps):
    """mlafuse."""

    def moe_block(self, given: Inputs) -> Tensor:
        mlp = self.work.mlp
        if not (mlp and mlp.routing) or given.tokens > MOE_TOKENS:
            raise NotImplementedError
        x, router, bias = given.routed
        return op.moe_block(
            x,
            router=router,
            bias=bias,
            routing=mlp.routing,
            experts=Mlp(*self.work.experts),
            shared=Mlp(*given.shared_expert),
        )[0]
