"""`moe_block` and `mlp`: from a small batch's normed input to its summed, unreduced output."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from mlafuse.formats.moe import Routing, Scoring
from mlafuse.fusions.moe import launch, reference
from mlafuse.fusions.moe.call import Block, Mlp, check_mlp, count_experts, new_router, shared_expert
from mlafuse.runtime import arguments, checks
from mlafuse.runtime.op import Op
from mlafuse.runtime.registry import Built, TorchOp

OP = Op(
    name="moe_block",
    entry="moe_block",
    reference=reference.moe_block,
    launch=launch.moe_block,
    triton=None,
)


def moe_block(
    x: Tensor,
    *,
    router: Tensor,
    bias: Tensor,
    routing: Routing,
    experts: Mlp,
    shared: Mlp | None = None,
    is_padding: Tensor | None = None,
    real_tokens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`x` [tokens, hidden] through its routed `experts` and the `shared` one, which is as wide.

    `router` is [experts, hidden], and `bias` is float32. Returns the sum, and the chosen experts
    as int32 [tokens, top_k], the best first. A row is padding where the bool `is_padding` says so,
    or from the int32 `real_tokens` on. It reads no expert, and gives zeros and ids of -1.
    """
    arguments.tensor("x", x)
    vet_weights("experts", experts)
    if shared is not None:
        vet_weights("shared", shared)
    vet_routing(routing)
    return _MOE_BLOCK(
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
        shared_gate_up_scale=shared[1] if shared else None,
        shared_down=shared[2] if shared else None,
        shared_down_scale=shared[3] if shared else None,
        is_padding=is_padding,
        real_tokens=real_tokens,
    )


def mlp(x: Tensor, weights: Mlp) -> Tensor:
    """`x` [tokens, hidden] through a dense MLP: down(silu(gate(x)) * up(x))."""
    arguments.tensor("x", x)
    vet_weights("weights", weights)
    gate_up, gate_up_scale, down, down_scale = weights
    return _MLP(x=x, gate_up=gate_up, gate_up_scale=gate_up_scale, down=down, down_scale=down_scale)


def vet_routing(routing: object, scoring: Scoring = Scoring.SIGMOID) -> None:
    """An op has kernels for one `scoring`. The other fields are vetted as the op's arguments."""
    if not isinstance(routing, Routing):
        raise checks.mismatch("routing", "a Routing", type(routing).__name__)
    if routing.scoring != scoring:
        raise checks.mismatch("routing", f"{scoring} scores", routing.scoring)


def vet_weights(name: str, weights: Sequence[object], kind: Any = Mlp) -> None:
    """`weights` must have a tensor for each field of `kind`."""
    if not isinstance(weights, tuple | list) or len(weights) != len(kind._fields):
        article = "an" if kind.__name__.startswith(("I", "M")) else "a"
        wanted = f"{article} {kind.__name__} of {', '.join(kind._fields)}"
        raise checks.mismatch(name, wanted, type(weights).__name__)
    for weight in weights:
        arguments.tensor(name, weight)


def _build_block(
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
    shared_gate_up_scale: Tensor | None,
    shared_down: Tensor | None,
    shared_down_scale: Tensor | None,
    is_padding: Tensor | None,
    real_tokens: Tensor | None,
) -> Built:
    routing = Routing(top_k, groups, top_groups, renormalise, scale, round_logits)
    routed, width = Mlp(gate_up, gate_up_scale, down, down_scale), _width(down)
    check_mlp("experts", routed, x=x, width=width, experts=(count_experts(x, router),))
    parts = shared_gate_up, shared_gate_up_scale, shared_down, shared_down_scale
    shared = shared_expert(*parts, x=x, width=width)
    chooser = new_router(x, router, bias, routing, is_padding=is_padding, real_tokens=real_tokens)
    call = Block(x, chooser, routed=routed, shared=shared, width=width, out=x.new_empty(x.shape))
    return Built(call, size=x.shape[0], result=(call.out, chooser.ids))


def _build_mlp(
    x: Tensor, gate_up: Tensor, gate_up_scale: Tensor, down: Tensor, down_scale: Tensor
) -> Built:
    checks.expect("x", x, ("tokens", "hidden"), checks.HALVES, x.device)
    weights, width = Mlp(gate_up, gate_up_scale, down, down_scale), _width(down)
    check_mlp("weights", weights, x=x, width=width)
    call = Block(x, router=None, routed=None, shared=weights, width=width, out=x.new_empty(x.shape))
    return Built(call, size=x.shape[0], result=call.out)


def _width(down: Tensor) -> int:
    return down.shape[-1] if down.dim() else 0


_MOE_BLOCK = TorchOp("moe_block", op=OP, build=_build_block, returns=tuple[Tensor, Tensor])
_MLP = TorchOp("mlp", op=OP, build=_build_mlp, returns=Tensor)
