"""`moe_block` for 4-bit experts: Kimi-K2.5's INT4, and DeepSeek-V4's MXFP4."""

import math

from torch import Tensor

from mlafuse.formats import int4, mxfp4
from mlafuse.formats.moe import Routing, Scoring
from mlafuse.fusions.moe.call import ExpertsById, Mlp, count_experts, new_router, shared_expert
from mlafuse.fusions.moe.op import vet_routing, vet_weights
from mlafuse.fusions.moe_4bit import launch, reference
from mlafuse.fusions.moe_4bit.call import (
    AnyMxfp4Experts,
    Block,
    InterleavedMxfp4Experts,
    Mxfp4Experts,
    PlainMlp,
    TiledMxfp4Experts,
    check_int4,
    check_mxfp4,
)
from mlafuse.runtime import arguments
from mlafuse.runtime.checks import FLOAT32, mismatch
from mlafuse.runtime.op import Op
from mlafuse.runtime.registry import Built, TorchOp

INT4_OP, MXFP4_OP = (
    Op(name=name, entry=name, reference=reference.moe_block, launch=launch.moe_block, triton=None)
    for name in ("int4_moe_block", "mxfp4_moe_block")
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


def mxfp4_moe_block(
    x: Tensor,
    *,
    router: Tensor,
    routing: Routing,
    experts: AnyMxfp4Experts,
    shared: Mlp | None = None,
    bias: Tensor | None = None,
    tid2eid: Tensor | None = None,
    input_ids: Tensor | None = None,
    swiglu_limit: float | None = None,
    is_padding: Tensor | None = None,
    real_tokens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """As `moe_block`, for `experts` in MXFP4 that are scored by the square root of softplus.

    With `tid2eid`, int32 [vocabulary, top_k], each of `input_ids` names its token's experts, and
    `bias` is not read. A token whose id has no row there is padding. In every expert, the gate is
    clamped at `swiglu_limit` from above, and the up projection from both sides.
    """
    arguments.tensor("x", x)
    kind = type(experts) if isinstance(experts, AnyMxfp4Experts) else Mxfp4Experts
    vet_weights("experts", experts, kind=kind)
    weights = dict(zip(kind._fields, experts, strict=True))
    if shared is not None:
        vet_weights("shared", shared)
    vet_routing(routing, Scoring.SQRT_SOFTPLUS)
    return _MXFP4_MOE_BLOCK(
        x=x,
        router=router,
        bias=bias,
        tid2eid=tid2eid,
        input_ids=None if tid2eid is None else input_ids,
        top_k=routing.top_k,
        groups=routing.groups,
        top_groups=routing.top_groups,
        renormalise=routing.renormalise,
        scale=routing.scale,
        round_logits=routing.round_logits,
        swiglu_limit=math.inf if swiglu_limit is None else swiglu_limit,
        **{name: weights.get(name) for name in Mxfp4Experts._fields},
        is_interleaved=kind is InterleavedMxfp4Experts,
        shared_gate_up=shared[0] if shared else None,
        shared_gate_up_scale=shared[1] if shared else None,
        shared_down=shared[2] if shared else None,
        shared_down_scale=shared[3] if shared else None,
        is_padding=is_padding,
        real_tokens=real_tokens,
    )


def _build_int4(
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
    routed = Mlp(gate_up, gate_up_scale, down, down_scale)
    shared = PlainMlp(*given) if given else None
    width = _rows(down_scale) * int4.GROUP
    check_int4(routed, shared, x=x, width=width, experts=count_experts(x, router))
    chooser = new_router(x, router, bias, routing, is_padding=is_padding, real_tokens=real_tokens)
    call = Block(x, chooser, routed=routed, shared=shared, width=width, out=x.new_empty(x.shape))
    return Built(call, size=x.shape[0], result=(call.out, chooser.ids))


def _build_mxfp4(
    x: Tensor,
    router: Tensor,
    bias: Tensor | None,
    tid2eid: Tensor | None,
    input_ids: Tensor | None,
    top_k: int,
    groups: int,
    top_groups: int,
    renormalise: bool,
    scale: float,
    round_logits: bool,
    swiglu_limit: float,
    gate_up: Tensor,
    gate_up_scale: Tensor,
    gate_up_factor: Tensor | None,
    down: Tensor,
    down_scale: Tensor,
    down_factor: Tensor | None,
    is_interleaved: bool,
    shared_gate_up: Tensor | None,
    shared_gate_up_scale: Tensor | None,
    shared_down: Tensor | None,
    shared_down_scale: Tensor | None,
    is_padding: Tensor | None,
    real_tokens: Tensor | None,
) -> Built:
    routed: AnyMxfp4Experts
    if is_interleaved:
        routed = InterleavedMxfp4Experts(gate_up, gate_up_scale, down, down_scale)
    elif gate_up_factor is None or down_factor is None:
        routed = TiledMxfp4Experts(gate_up, gate_up_scale, down, down_scale)
    else:
        routed = Mxfp4Experts(gate_up, gate_up_scale, gate_up_factor, down, down_scale, down_factor)
    width = _rows(gate_up) // 2 if is_interleaved else _rows(down_scale) * mxfp4.GROUP
    check_mxfp4(routed, x=x, width=width, experts=count_experts(x, router))
    parts = shared_gate_up, shared_gate_up_scale, shared_down, shared_down_scale
    shared = shared_expert(*parts, x=x, width=width)
    if not swiglu_limit > 0:
        raise mismatch("swiglu_limit", "a positive number or None", swiglu_limit)
    chooser = new_router(
        x,
        router,
        bias,
        Routing(top_k, groups, top_groups, renormalise, scale, round_logits, Scoring.SQRT_SOFTPLUS),
        is_padding=is_padding,
        real_tokens=real_tokens,
        by_id=_by_id(tid2eid, input_ids),
    )
    limit = swiglu_limit if swiglu_limit <= FLOAT32.max else math.inf
    out = x.new_empty(x.shape)
    call = Block(x, chooser, routed=routed, shared=shared, width=width, out=out, limit=limit)
    return Built(call, size=x.shape[0], result=(out, chooser.ids))


def _rows(of_experts: Tensor) -> int:
    """Of one expert's part, in a tensor that is yet to be vetted."""
    return of_experts.shape[1] if of_experts.dim() > 1 else 0


def _by_id(tid2eid: Tensor | None, input_ids: Tensor | None) -> ExpertsById | None:
    if tid2eid is None:
        return None
    if input_ids is None:
        raise mismatch("input_ids", "a tensor beside tid2eid", "None")
    if not tid2eid.numel():
        raise mismatch("tid2eid", "at least one row", f"shape {list(tid2eid.shape)}")
    return ExpertsById(tid2eid, input_ids)


_RESULTS = tuple[Tensor, Tensor]
_INT4_MOE_BLOCK = TorchOp("int4_moe_block", op=INT4_OP, build=_build_int4, returns=_RESULTS)
_MXFP4_MOE_BLOCK = TorchOp("mxfp4_moe_block", op=MXFP4_OP, build=_build_mxfp4, returns=_RESULTS)
