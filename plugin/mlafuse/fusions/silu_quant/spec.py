"""`moe_silu_quant`: SiLU and the quantiser between the host's two expert GEMMs."""

from mlafuse.formats import Activation, Quant, ScaleLayout
from mlafuse.fusions.moe.spec import AROUND_TRAITS, around_refusal
from mlafuse.model.layer import Attention, Layer, Mlp
from mlafuse.model.obstacles import Trait
from mlafuse.plan.decisions import Decision
from mlafuse.plan.spec import Context, Spec, nothing

GROUP = 128


def emits(form: Activation) -> bool:
    """Whether `silu_quant` can make this form."""
    return form.quant == Quant.FP8_GROUP128 and form.layout != ScaleLayout.PACKED


def shared_form(mlp: Mlp) -> Activation | None:
    """What `silu_quant` makes for a separate shared expert's down projection, if it can."""
    form = mlp.shared[1].accepts if mlp.shared else None
    return form if form and emits(form) else None


def _guard(layer: Layer, context: Context) -> Decision:
    if against := around_refusal(layer, context):
        return Decision(False, against)
    assert layer.mlp
    routed = layer.mlp.projections[0]
    return Decision(True, f"{routed.gemm} takes {routed.accepts}", emits=routed.accepts)


MOE_SILU_QUANT = Spec(
    name="moe_silu_quant",
    folder="silu_quant",
    traits=AROUND_TRAITS | {Trait.FEEDS_LINEAR},
    only_in=Attention.MLA,
    by_pattern=False,
    has_run=True,
    guard=_guard,
    needs=nothing,
)
