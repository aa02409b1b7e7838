"""`moe_sum`: the host's routed experts, the routed scale and the shared expert, in one pass."""

from mlafuse.fusions.moe.spec import AROUND_TRAITS, around_refusal
from mlafuse.model.layer import Attention, Layer
from mlafuse.plan.decisions import Decision
from mlafuse.plan.spec import Context, Spec, nothing, unless


def _guard(layer: Layer, context: Context) -> Decision:
    return unless(around_refusal(layer, context), "batches that go through the host's experts")


MOE_SUM = Spec(
    name="moe_sum",
    folder="moe_sum",
    traits=AROUND_TRAITS,
    only_in=Attention.MLA,
    by_pattern=False,
    has_run=True,
    guard=_guard,
    needs=nothing,
)
