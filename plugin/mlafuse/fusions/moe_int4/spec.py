"""`int4_moe_block`: a small batch's router and experts, where those are in INT4."""

from mlafuse.formats import int4, moe
from mlafuse.fusions.moe.spec import MOE_BLOCK, routed_refusal
from mlafuse.model.layer import PLAIN_GEMM, Attention, Layer
from mlafuse.plan.decisions import Decision
from mlafuse.plan.spec import Context, Spec, nothing, unless
from mlafuse.settings import Backend


def _refusal(layer: Layer, context: Context) -> str | None:
    mlp = layer.mlp
    assert mlp and mlp.routing
    if mlp.projections[0].gemm != int4.TILED_EXPERTS:
        return f"the experts are not {int4.TILED_EXPERTS}"
    if any(projection.gemm != PLAIN_GEMM for projection in mlp.shared):
        return "beside INT4 experts, the shared one must be in 16 bits"
    if context.backend == Backend.TRITON:
        return "only the native kernels include the experts"
    return (
        int4.kernel_refusal(
            architecture=context.gpu.architecture,
            dtype=layer.dtype,
            hidden=layer.hidden_size,
            width=mlp.width,
        )
        or mlp.routing.fault(mlp.experts)
        or moe.routing_refusal(mlp.routing, experts=mlp.experts, width=mlp.width)
    )


def _guard(layer: Layer, context: Context) -> Decision:
    against = routed_refusal(layer) or _refusal(layer, context)
    return unless(against, f"batches of up to {int4.MAX_TOKENS} tokens")


INT4_MOE_BLOCK = Spec(
    name="int4_moe_block",
    folder="moe_int4",
    traits=MOE_BLOCK.traits,
    only_in=Attention.MLA,
    by_pattern=False,
    has_run=False,
    guard=_guard,
    needs=nothing,
)
