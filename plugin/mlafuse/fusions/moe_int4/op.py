"""`int4_moe_block`: `moe_block` for INT4 experts beside a 16-bit shared one, as in Kimi-K2.5."""

from torch import Tensor

from mlafuse.formats.int4 import GROUP
from mlafuse.formats.moe import Routing
from mlafuse.fusions.moe.call import Mlp, count_experts, new_router
from mlafuse.fusions.moe.op import vet_routing, vet_weights
from mlafuse.fusions.moe_int4 import launch, reference
from mlafuse.fusions.moe_int4.call import Block, PlainMlp, check_weights
from mlafuse.runtime import arguments
from mlafuse.runtime.op import Op
from mlafuse.runtime.registry import Built, TorchOp

OP = Op(
    name="int4_moe_block",
    entry="int4_moe_block",
    reference=reference.int4_moe_block,
    launch=launch.int4_moe_block,
    triton=None,
)


def int4_moe_block(
    x: Tensor,
    *,
    router: Tensor,
    bias: Tensor,
    routing: Routing,
    experts: Mlp,
    shared: PlainMlp | None = None,
    is_padding: Tensor | None = None,
    real_tokens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """As `moe_block`, for `experts` in symmetric INT4 with a scale for each 32 inputs.

    Their matrices are as Marlin repacks them: int32 [experts, inputs / 16, 2 x outputs], with
    scales [experts, inputs / 32, outputs] in the dtype of `x`.
    """
    arguments.tensor("x", x)
    vet_weights("experts", experts)
    if shared is not None:
        vet_weights("shared", shared, kind=PlainMlp)
    vet_routing(routing)
    return _INT4_MOE_BLOCK(
        x=x,
        router=router,
        bias=bias,
        top_k=routing.top_k,
        groups=routing.groups,
        top_groups=routing.top_groups,
        renormalise=routing.renormalise,
        scale=routing.scale,
        round_logits=routing.round_logits,
        gate_up=experts[0],
        gate_up_scale=experts[1],
        down=experts[2],
        down_scale=experts[3],
        shared_gate_up=shared[0] if shared else None,
        shared_down=shared[1] if shared else None,
        is_padding=is_padding,
        real_tokens=real_tokens,
    )


def _build(
    x: Tensor,
    router: Tensor,
    bias: Tensor,
    top_k: int,
    groups: int,
    top_groups: int,
    renormalise: bool,
    scale: float,
    round_logits: bool,
    gate_up: Tensor,
    gate_up_scale: Tensor,
    down: Tensor,
    down_scale: Tensor,
    shared_gate_up: Tensor | None,
    shared_down: Tensor | None,
    is_padding: Tensor | None,
    real_tokens: Tensor | None,
) -> Built:
    routing = Routing(top_k, groups, top_groups, renormalise, scale, round_logits)
    given = [part for part in (shared_gate_up, shared_down) if part is not None]
    routed, shared = (
        Mlp(gate_up, gate_up_scale, down, down_scale),
        PlainMlp(*given) if given else None,
    )
    width = down_scale.shape[1] * GROUP if down_scale.dim() > 1 else 0
    check_weights(routed, shared, x=x, width=width, experts=count_experts(x, router))
    chooser = new_router(x, router, bias, routing, is_padding=is_padding, real_tokens=real_tokens)
    call = Block(x, chooser, routed=routed, shared=shared, width=width, out=x.new_empty(x.shape))
    return Built(call, size=x.shape[0], result=(call.out, chooser.ids))


_INT4_MOE_BLOCK = TorchOp("int4_moe_block", op=OP, build=_build, returns=tuple[Tensor, Tensor])
