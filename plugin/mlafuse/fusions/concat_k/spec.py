"""`concat_k`: prefill's keys, from each head's own part and the RoPE part that all share."""

from mlafuse.model.layer import Attention, Layer
from mlafuse.plan.decisions import Decision
from mlafuse.plan.spec import Context, Spec, nothing, unless


def _guard(layer: Layer, context: Context) -> Decision:
    assert layer.mla
    against = layer.mla.shape.refusal()
    if not layer.mla.shape.qk_rope_head_dim:
        against = against or "the keys have no RoPE part to join"
    return unless(against, "prefill builds keys for each head")


# It only copies, so it has no traits.
CONCAT_K = Spec(
    name="concat_k",
    folder="concat_k",
    traits=frozenset(),
    only_in=Attention.MLA,
    by_pattern=False,
    has_run=True,
    guard=_guard,
    needs=nothing,
)
