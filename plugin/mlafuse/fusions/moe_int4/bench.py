"""What `mlafuse bench` times of `int4_moe_block`."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from mlafuse.formats.int4 import MAX_TOKENS
from mlafuse.fusions.moe.call import Mlp
from mlafuse.fusions.moe_int4 import op
from mlafuse.fusions.moe_int4.trial import random_layer
from mlafuse.runtime.scratch import Scratch
from mlafuse.runtime.workload import Contender, Inputs, Workload


def timed(work: Workload) -> list[str]:
    """The methods of Steps that this layer has a use for."""
    return ["int4_moe_block"] if "int4_moe_block" in work.planned else []


class Steps(Contender):
    """A peer fills in the kernels that it has."""

    def int4_moe_block(self, given: Inputs) -> Tensor:
        """From the normed input to the sum of the routed experts and the shared one."""
        raise NotImplementedError

    @cached_property
    def int4_layer(self) -> dict[str, Any]:
        """The op's weights and routing. Batches share them, and choose different experts."""
        work = self.work
        assert work.layer and work.layer.mlp
        mlp, scratch = work.layer.mlp, Scratch(work.device, torch.bfloat16, work.fp8)
        layer = random_layer(scratch, hidden=work.hidden_size, width=mlp.width, experts=mlp.experts)
        # The trial's experts overlap, so L2 would serve them.
        apart = Mlp(*(tensor.contiguous() for tensor in layer["experts"]))
        return layer | {"experts": apart, "routing": mlp.routing}


class Ours(Steps):
    """mlafuse."""

    def int4_moe_block(self, given: Inputs) -> Tensor:
        if given.tokens > MAX_TOKENS:
            raise NotImplementedError
        return op.int4_moe_block(given.hidden[0], **self.int4_layer)[0]
