"""`store_kv`: replaces the writer of a pool that all layers share, and writes the same bytes."""

from mlafuse.fusions.rope_store.spec import store_guard
from mlafuse.model.layer import Attention
from mlafuse.model.obstacles import Trait
from mlafuse.plan.spec import Spec, nothing

# It is given its slots by whoever calls the writer.
STORE_KV = Spec(
    name="store_kv",
    folder="store_kv",
    traits=frozenset({Trait.WRITES_CACHE}),
    only_in=Attention.MLA,
    by_pattern=False,
    has_run=True,
    guard=store_guard,
    needs=nothing,
)
