"""`moe_block` and `dense_mlp`: what follows the post-attention norm, for a small batch."""

from collections.abc import Sequence

from mlafuse.formats import Quant, moe
from mlafuse.formats.moe import Scoring
from mlafuse.formats.shape import norm_refusal
from mlafuse.model.layer import Attention, Layer, Mlp, Projection
from mlafuse.model.obstacles import Trait
from mlafuse.plan.decisions import Decision
from mlafuse.plan.spec import Context, Spec, nothing, unless
from mlafuse.settings import Backend

# At 64 tokens the hosts' experts are as fast. Each 8 tokens of a dense MLP pass over its weights
# again, and the hosts' GEMMs do so once.
MOE_TOKENS, DENSE_TOKENS = 32, 8
_UNKNOWN = Decision(False, "mlafuse does not hook this model's MLP or experts")
_DENSE = "the layer has no experts"
_LIMITED = "this fusion does not clamp the activations at swiglu_limit"


def _not_block_fp8(projection: Projection) -> str:
    return f"the weights of {projection.name} are not in DeepSeek's block FP8"


def format_refusal(projections: Sequence[Projection]) -> str | None:
    """Which of them is not in block FP8."""
    others = [projection for projection in projections if projection.quant != Quant.FP8_GROUP128]
    return _not_block_fp8(others[0]) if others else None


def layout_refusal(projections: Sequence[Projection], context: Context) -> str | None:
    """Which of them has a GEMM that may have laid its weights out in its own way."""
    for projection in projections:
        if projection.gemm not in context.launch.readable_gemms:
            return f"mlafuse does not read the weights of {projection.gemm}"
    return None


def _refusal(layer: Layer, mlp: Mlp, context: Context) -> str | None:
    against = (
        format_refusal(mlp.projections)
        or moe.kernel_refusal(
            architecture=context.gpu.architecture,
            dtype=layer.dtype,
            hidden=layer.hidden_size,
            width=mlp.width,
        )
        or layout_refusal(mlp.projections, context)
    )
    if context.backend == Backend.TRITON:
        against = against or "only the native kernels include the MLP and the experts"
    return against


def scoring_refusal(layer: Layer, scoring: Scoring) -> str | None:
    """Why the layer has no experts that are scored like this."""
    if not (mlp := layer.mlp):
        return _UNKNOWN.reason
    if not mlp.experts:
        return _DENSE
    if not mlp.routing or mlp.routing.scoring != scoring:
        return f"the fused experts are chosen by {scoring} scores with a bias"
    return None


def routed_refusal(layer: Layer) -> str | None:
    """Why the layer has no experts that are chosen, and activated, as DeepSeek-V3's are."""
    if against := scoring_refusal(layer, Scoring.SIGMOID):
        return against
    assert layer.mlp
    if layer.mlp.by_token_id:
        return "this fusion does not choose experts by token id"
    return None if layer.mlp.swiglu_limit is None else _LIMITED


def around_refusal(layer: Layer, context: Context) -> str | None:
    """Why no step around the host's own expert GEMMs can be fused."""
    if against := routed_refusal(layer):
        return against
    mlp = layer.mlp
    assert mlp
    routed = mlp.projections[0]
    if routed.quant != Quant.FP8_GROUP128:
        return _not_block_fp8(routed)
    if routed.accepts is None:
        return f"mlafuse does not hook the steps of {routed.gemm}"
    if layer.dtype != "bfloat16":
        return f"the experts' steps are hooked in bfloat16, not {layer.dtype}"
    if mlp.width % moe.BLOCK:
        return f"an expert is {mlp.width} wide, which is no multiple of {moe.BLOCK}"
    return context.quant_refusal(routed.quant) or norm_refusal(
        "hidden_size", layer.hidden_size, moe.BLOCK
    )


def _guard_block(layer: Layer, context: Context) -> Decision:
    if against := routed_refusal(layer):
        return Decision(False, against)
    mlp = layer.mlp
    assert mlp and mlp.routing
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
    against = _refusal(layer, mlp, context) if mlp.swiglu_limit is None else _LIMITED
    return unless(against, f"batches of up to {DENSE_TOKENS} tokens")


_TRAITS = frozenset({Trait.READS_WEIGHTS, Trait.STREAMS_WEIGHTS, Trait.REORDERS_SUMS})
# A hook around the host's expert GEMMs calls them itself, with every expert on this rank.
# The last bits of its exponentials, like those of its sums, are not the host's.
AROUND_TRAITS = frozenset({Trait.READS_WEIGHTS, Trait.ROUTES_TOKENS, Trait.REORDERS_SUMS})

MOE_BLOCK = Spec(
    name="moe_block",
    folder="moe",
    traits=_TRAITS | {Trait.ROUTES_TOKENS},
    only_in=Attention.MLA,
    by_pattern=False,
    has_run=True,
    guard=_guard_block,
    needs=nothing,
)
DENSE_MLP = Spec(
    name="dense_mlp",
    folder="moe",
    traits=_TRAITS,
    only_in=Attention.MLA,
    by_pattern=False,
    has_run=True,
    guard=_guard_dense,
    needs=nothing,
)
