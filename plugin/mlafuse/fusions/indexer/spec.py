"""`indexer`: the norm, RoPE, quantisers and key store of a sparse model's indexer."""

from mlafuse.formats import indexer
from mlafuse.model.layer import Attention, Layer
from mlafuse.model.obstacles import Trait
from mlafuse.plan.decisions import Decision
from mlafuse.plan.spec import Context, Spec, nothing, unless


def _guard(layer: Layer, context: Context) -> Decision:
    assert layer.mla
    if not layer.mla.indexer:
        return Decision(False, "the layer has no indexer")
    against = indexer.refusal(layer.mla.indexer.head_dim, layer.mla.shape.qk_rope_head_dim)
    return unless(against, "the layer selects tokens")


INDEXER = Spec(
    name="indexer",
    folder="indexer",
    traits=frozenset({Trait.REORDERS_SUMS, Trait.USES_SLOTS, Trait.WRITES_CACHE}),
    only_in=Attention.MLA,
    by_pattern=False,
    has_run=True,
    guard=_guard,
    needs=nothing,
)
