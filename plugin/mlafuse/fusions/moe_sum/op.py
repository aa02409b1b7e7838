"""The `moe_sum` op."""

from torch import Tensor

from mlafuse.fusions.moe_sum import launch, reference
from mlafuse.fusions.moe_sum.call import MoeSum, check_moe_sum
from mlafuse.runtime import arguments
from mlafuse.runtime.op import Op
from mlafuse.runtime.registry import Built, TorchOp

OP = Op(
    name="moe_sum",
    entry="moe_sum",
    reference=reference.moe_sum,
    launch=launch.moe_sum,
    triton="mlafuse.fusions.moe_sum.triton",
)


def moe_sum(routed: Tensor, shared: Tensor | None = None, *, routed_scale: float = 1.0) -> Tensor:
    """`routed` [tokens, top_k, width] summed over its experts and scaled, plus `shared`."""
    arguments.tensor("routed", routed)
    return _MOE_SUM(routed=routed, shared=shared, routed_scale=routed_scale)


def _build(routed: Tensor, shared: Tensor | None, routed_scale: float) -> Built:
    check_moe_sum(routed, shared, routed_scale)
    tokens, _, width = routed.shape
    out = routed.new_empty(tokens, width)
    return Built(MoeSum(routed, shared, routed_scale, out), size=tokens, result=out)


_MOE_SUM = TorchOp("moe_sum", op=OP, build=_build, returns=Tensor)
