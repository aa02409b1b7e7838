"""`rope_store`: the kv norm, RoPE and the cache store. `decode_query` rides in its launch."""

from collections.abc import Sequence

from mlafuse.formats import CacheLayout
from mlafuse.model.layer import Attention, Layer
from mlafuse.model.obstacles import Trait
from mlafuse.plan.decisions import Decision
from mlafuse.plan.spec import Context, Spec, nothing, unless


def store_guard(layer: Layer, context: Context) -> Decision:
    """Whether our kernels write this layer's cache."""
    assert layer.mla
    shape, layout = layer.mla.shape, layer.mla.cache.layout
    if not isinstance(layout, CacheLayout):
        return Decision(False, f"mlafuse does not write the {layout} cache layout")
    against = shape.refusal() or layout.refusal(shape.kv_lora_rank, shape.qk_rope_head_dim)
    return unless(against, f"the cache layout is {layout}")


def _query_guard(layer: Layer, context: Context) -> Decision:
    return Decision(True, "the attention back end takes a prepared query")


def _query_needs(layer: Layer) -> Sequence[str]:
    return [ROPE_STORE.name]


ROPE_STORE = Spec(
    name="rope_store",
    folder="rope_store",
    traits=frozenset({Trait.REORDERS_SUMS, Trait.USES_SLOTS, Trait.WRITES_CACHE}),
    only_in=Attention.MLA,
    by_pattern=False,
    has_run=True,
    guard=store_guard,
    needs=nothing,
)
DECODE_QUERY = Spec(
    name="decode_query",
    folder="rope_store",
    traits=frozenset({Trait.READS_WEIGHTS, Trait.REORDERS_SUMS, Trait.USES_SLOTS}),
    only_in=Attention.MLA,
    by_pattern=False,
    has_run=True,
    guard=_query_guard,
    needs=_query_needs,
)
