"""`int4_moe_block` and `mxfp4_moe_block`: a small batch's router and its 4-bit experts."""

from collections.abc import Sequence

from mlafuse.formats import int4, moe
from mlafuse.formats.moe import Scoring
from mlafuse.fusions.moe import spec as moe_spec
from mlafuse.fusions.moe_4bit import limits
from mlafuse.model.layer import PLAIN_GEMM, Attention, Layer
from mlafuse.plan.decisions import Decision
from mlafuse.plan.spec import Context, Spec, nothing, unless
from mlafuse.settings import Backend

_BATCHES = f"batches of up to {moe.MAX_4BIT_TOKENS} tokens"


def _refusal(
    layer: Layer, context: Context, *, layouts: Sequence[str], width_step: int
) -> str | None:
    """Why no kernel takes the routed experts, which must be in one of these `layouts`."""
    mlp = layer.mlp
    assert mlp and mlp.routing
    if mlp.projections[0].gemm not in layouts:
        return f"the experts are not {', or '.join(layouts)}"
    if context.backend == Backend.TRITON:
        return "only the native kernels include the experts"
    return (
        limits.kernel_refusal(
            architecture=context.gpu.architecture,
            dtype=layer.dtype,
            hidden=layer.hidden_size,
            width=mlp.width,
            width_step=width_step,
        )
        or mlp.routing.fault(mlp.experts)
        or moe.routing_refusal(mlp.routing, experts=mlp.experts, width=mlp.width)
    )


def _guard_int4(layer: Layer, context: Context) -> Decision:
    against = moe_spec.routed_refusal(layer) or _refusal(
        layer, context, layouts=[int4.TILED_EXPERTS], width_step=limits.INT4_WIDTH_STEP
    )
    if layer.mlp and any(projection.gemm != PLAIN_GEMM for projection in layer.mlp.shared):
        against = against or "beside INT4 experts, the shared one must be in 16 bits"
    return unless(against, _BATCHES)


def _guard_mxfp4(layer: Layer, context: Context) -> Decision:
    if against := moe_spec.scoring_refusal(layer, Scoring.SQRT_SOFTPLUS):
        return Decision(False, against)
    mlp = layer.mlp
    assert mlp
    if mlp.swiglu_limit is not None and not mlp.swiglu_limit > 0:
        return Decision(False, f"swiglu_limit must be positive, got {mlp.swiglu_limit}")
    layouts = context.launch.mxfp4_layouts
    against = (
        _refusal(layer, context, layouts=layouts, width_step=limits.MXFP4_WIDTH_STEP)
        or moe_spec.format_refusal(mlp.shared)
        or moe_spec.layout_refusal(mlp.shared, context)
    )
    return unless(against, _BATCHES)


INT4_MOE_BLOCK = Spec(
    name="int4_moe_block",
    folder="moe_4bit",
    traits=moe_spec.MOE_BLOCK.traits,
    only_in=Attention.MLA,
    by_pattern=False,
    has_run=True,
    guard=_guard_int4,
    needs=nothing,
)
MXFP4_MOE_BLOCK = Spec(
    name="mxfp4_moe_block",
    folder="moe_4bit",
    traits=moe_spec.MOE_BLOCK.traits,
    only_in=Attention.WINDOWED,
    by_pattern=False,
    has_run=True,
    guard=_guard_mxfp4,
    needs=nothing,
)
