"""`moe_block` and `dense_mlp`: what follows the post-attention norm, for a small batch."""

from mlafuse.formats import Quant, moe
from mlafuse.model.layer import Layer, Mlp
from mlafuse.model.obstacles import Trait
from mlafuse.plan.decisions import Decision
from mlafuse.plan.spec import Context, Spec, nothing, unless
from mlafuse.settings import Backend

# At 64 tokens the hosts' experts are as fast. Each 8 tokens of a dense MLP pass over its weights
# again, and the hosts' GEMMs do so once.
MOE_TOKENS, DENSE_TOKENS = 32, 8
_UNKNOWN = Decision(False, "mlafuse does not hook this model's MLP or experts")


def _refusal(layer: Layer, mlp: Mlp, context: Context) -> str | None:
    for projection in mlp.projections:
        if projection.quant != Quant.FP8_GROUP128:
            return f"the weights of {projection.name} are not in DeepSeek's block FP8"
    against = moe.kernel_refusal(
        architecture=context.gpu.architecture,
        dtype=layer.dtype,
        hidden=layer.hidden_size,
        width=mlp.width,
    )
    for projection in mlp.projections:
        if projection.gemm not in context.launch.readable_gemms:
            against = against or f"mlafuse does not read the weights of {projection.gemm}"
    if context.backend == Backend.TRITON:
        against = against or "only the native kernels include the MLP and the experts"
    return against


def _guard_block(layer: Layer, context: Context) -> Decision:
    if not (mlp := layer.mlp):
        return _UNKNOWN
    if not mlp.experts:
        return Decision(False, "the layer has no experts")
    if not mlp.routing:
        return Decision(False, "the fused experts are chosen by sigmoid scores with a bias")
    against = (
        _refusal(layer, mlp, context)
        or mlp.routing.fault(mlp.experts)
        or moe.routing_refusal(mlp.routing, experts=mlp.experts, width=mlp.width)
    )
    return unless(against, f"batches of up to {MOE_TOKENS} tokens")


def _guard_dense(layer: Layer, context: Context) -> Decision:
    if not (mlp := layer.mlp):
        return _UNKNOWN
    if mlp.experts:
        return Decision(False, "the layer has experts")
    against = _refusal(layer, mlp, context)
    return unless(against, f"batches of up to {DENSE_TOKENS} tokens")


_TRAITS = frozenset({Trait.READS_WEIGHTS, Trait.STREAMS_WEIGHTS, Trait.REORDERS_SUMS})

MOE_BLOCK = Spec(
    name="moe_block",
    folder="moe",
    traits=_TRAITS | {Trait.ROUTES_TOKENS},
    in_mla=True,
    by_pattern=False,
    has_run=True,
    guard=_guard_block,
    needs=nothing,
)
DENSE_MLP = Spec(
    name="dense_mlp",
    folder="moe",
    traits=_TRAITS,
    in_mla=True,
    by_pattern=False,
    has_run=True,
    guard=_guard_dense,
    needs=nothing,
)
