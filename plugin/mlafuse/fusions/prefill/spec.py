"""`sparse_attention`: a sparse model's prefill attention, for few heads."""

from collections.abc import Sequence

from mlafuse.fusions.prefill import limits
from mlafuse.fusions.rope_store.spec import DECODE_QUERY
from mlafuse.model.layer import Attention, Layer
from mlafuse.model.obstacles import Trait
from mlafuse.plan.decisions import Decision
from mlafuse.plan.spec import Context, Spec, unless
from mlafuse.settings import Backend


def _guard(layer: Layer, context: Context) -> Decision:
    assert layer.mla
    if not layer.mla.sparse:
        return Decision(False, "the layer attends to all rows")
    shape = layer.mla.shape
    against = limits.refusal(
        architecture=context.gpu.architecture,
        dtype=layer.dtype,
        heads=shape.num_heads,
        latent=shape.kv_lora_rank,
        rope=shape.qk_rope_head_dim,
        layout=layer.mla.cache.layout,
    )
    if context.backend == Backend.TRITON:
        against = against or "only the native kernels include attention"
    return unless(against, f"prefills of {limits.HOOK_TOKENS} tokens or more")


def _needs(layer: Layer) -> Sequence[str]:
    """That makes its query."""
    return [DECODE_QUERY.name]


SPARSE_ATTENTION = Spec(
    name="sparse_attention",
    folder="prefill",
    traits=frozenset({Trait.REORDERS_SUMS, Trait.USES_SLOTS, Trait.READS_PAGE_TABLE}),
    only_in=Attention.MLA,
    by_pattern=False,
    has_run=True,
    guard=_guard,
    needs=_needs,
)
