"""`gather_kv`: widens only the live rows of an FP8 pool, where the host would cast all of it."""

from mlafuse.formats import CacheLayout
from mlafuse.fusions.rope_store.spec import store_guard
from mlafuse.model.layer import Attention, Layer
from mlafuse.model.obstacles import Trait
from mlafuse.plan.decisions import Decision
from mlafuse.plan.spec import Context, Spec, nothing


def _guard(layer: Layer, context: Context) -> Decision:
    assert layer.mla
    if (layout := layer.mla.cache.layout) != CacheLayout.FP8:
        return Decision(False, f"only the fp8 cache layout is converted, and this is {layout}")
    store = store_guard(layer, context)
    return Decision(True, "only live rows are converted") if store.enabled else store


GATHER_KV = Spec(
    name="gather_kv",
    folder="gather_kv",
    traits=frozenset({Trait.USES_SLOTS, Trait.READS_PAGE_TABLE}),
    only_in=Attention.MLA,
    by_pattern=False,
    has_run=True,
    guard=_guard,
    needs=nothing,
)
