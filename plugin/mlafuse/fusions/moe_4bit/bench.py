"""What `mlafuse bench` times of `int4_moe_block` and `mxfp4_moe_block`."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from mlafuse.formats.moe import MAX_4BIT_TOKENS
from mlafuse.fusions.moe_4bit import op, trial
from mlafuse.fusions.moe_4bit.spec import INT4_MOE_BLOCK, MXFP4_MOE_BLOCK
from mlafuse.runtime.scratch import Scratch
from mlafuse.runtime.workload import Contender, Inputs, Workload


def timed(work: Workload) -> list[str]:
    """The methods of Steps that this layer has a use for."""
    return [spec.name for spec in (INT4_MOE_BLOCK, MXFP4_MOE_BLOCK) if spec.name in work.planned]


class Steps(Contender):
    """A peer fills in the kernels that it has."""

    def int4_moe_block(self, given: Inputs) -> Tensor:
        """From the normed input to the sum of the routed experts and the shared one."""
        raise NotImplementedError

    def mxfp4_moe_block(self, given: Inputs) -> Tensor:
        """The same, in a layer that chooses its experts by their scores."""
        raise NotImplementedError

    @cached_property
    def four_bit_layer(self) -> dict[str, Any]:
        """The planned op's arguments but `x`. Batches share them."""
        work = self.work
        assert work.layer and work.layer.mlp
        mlp, scratch = work.layer.mlp, Scratch(work.device, torch.bfloat16, work.fp8)
        sizes: dict[str, Any] = {
            "hidden": work.hidden_size,
            "width": mlp.width,
            "experts": mlp.experts,
        }
        if INT4_MOE_BLOCK.name in work.planned:
            layer = trial.int4_layer(scratch, **sizes)
        else:
            layer = trial.mxfp4_layer(scratch, **sizes) | {"swiglu_limit": mlp.swiglu_limit}
        # The trial's experts overlap, so L2 would serve them.
        apart = layer["experts"]._make(tensor.contiguous() for tensor in layer["experts"])
        return layer | {"experts": apart, "routing": mlp.routing}

    def four_bit_input(self, given: Inputs) -> Tensor:
        """Every batch has tokens of its own, and so chooses other experts."""
        if "four_bit_input" not in given.made:
            x = torch.randn(given.tokens, self.work.hidden_size, device=self.work.device)
            given.made["four_bit_input"] = x.bfloat16()
        return given.made["four_bit_input"]


class Ours(Steps):
    """mlafuse."""

    def int4_moe_block(self, given: Inputs) -> Tensor:
        if given.tokens > MAX_4BIT_TOKENS:
            raise NotImplementedError
        return op.int4_moe_block(self.four_bit_input(given), **self.four_bit_layer)[0]

    def mxfp4_moe_block(self, given: Inputs) -> Tensor:
        if given.tokens > MAX_4BIT_TOKENS:
            raise NotImplementedError
        return op.mxfp4_moe_block(self.four_bit_input(given), **self.four_bit_layer)[0]
