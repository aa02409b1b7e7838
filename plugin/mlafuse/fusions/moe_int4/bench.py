"""What `mlafuse bench` times of `int4_moe_block`."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from mlafuse.formats.int4 import GROUP, MAX_TOKENS, TILE_INPUTS
from mlafuse.fusions.moe.call import Mlp
from mlafuse.fusions.moe_int4 import op
from mlafuse.fusions.moe_int4.call import PlainMlp
from mlafuse.runtime.workload import Contender, Inputs, Workload


def timed(work: Workload) -> list[str]:
    """The methods of Steps that this layer has a use for."""
    return ["int4_moe_block"] if work.int4_mlp else []


class Steps(Contender):
    """A peer fills in the kernels that it has."""

    def int4_moe_block(self, given: Inputs) -> Tensor:
        """From the normed input to the sum of the routed experts and the shared one."""
        raise NotImplementedError

    @cached_property
    def int4_experts(self) -> Mlp:
        """Batches share them, and choose different ones."""
        work, mlp, tensors = self.work, self.work.int4_mlp, list[Tensor]()
        assert mlp
        made: dict[str, Any] = {"device": work.device}
        for outputs, inputs in (2 * mlp.width, work.hidden_size), (work.hidden_size, mlp.width):
            size = mlp.experts, inputs // TILE_INPUTS, 2 * outputs
            tensors.append(torch.randint(-(1 << 31), 1 << 31, size, dtype=torch.int32, **made))
            size = mlp.experts, inputs // GROUP, outputs
            tensors.append(torch.full(size, 1 / inputs, dtype=torch.bfloat16, **made))
        return Mlp(*tensors)


class Ours(Steps):
    """mlafuse."""

    def int4_moe_block(self, given: Inputs) -> Tensor:
        mlp = self.work.int4_mlp
        if not (mlp and mlp.routing) or given.tokens > MAX_TOKENS:
            raise NotImplementedError
        x, router, bias = given.routed
        return op.int4_moe_block(
            x,
            router=router,
            bias=bias,
            routing=mlp.routing,
            experts=self.int4_experts,
            shared=PlainMlp(*given.plain_shared_expert),
        )[0]
