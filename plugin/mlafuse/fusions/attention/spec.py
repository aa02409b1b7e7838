"""`decode_attention`: attention and W_UV, for a decode batch with few heads."""

from collections.abc import Sequence

from mlafuse.fusions.attention import limits
from mlafuse.fusions.rope_store.spec import DECODE_QUERY
from mlafuse.model.layer import Attention, Layer
from mlafuse.model.obstacles import Trait
from mlafuse.plan.decisions import Decision
from mlafuse.plan.spec import Context, Spec, unless
from mlafuse.settings import Backend


def _guard(layer: Layer, context: Context) -> Decision:
    assert layer.mla
    shape = layer.mla.shape
    against = limits.refusal(
        architecture=context.gpu.architecture,
        dtype=layer.dtype,
        heads=shape.num_heads,
        latent=shape.kv_lora_rank,
        rope=shape.qk_rope_head_dim,
        value=shape.v_head_dim,
    )
    if context.backend == Backend.TRITON:
        against = against or "only the native kernels include attention"
    return unless(against, f"decode batches of up to {limits.HOOK_TOKENS} tokens")


def _needs(layer: Layer) -> Sequence[str]:
    """That makes its query, and is on only for a cache layout that we know."""
    return [DECODE_QUERY.name]


DECODE_ATTENTION = Spec(
    name="decode_attention",
    folder="attention",
    traits=frozenset(
        {
            Trait.READS_WEIGHTS,
            Trait.STREAMS_WEIGHTS,
            Trait.REORDERS_SUMS,
            Trait.USES_SLOTS,
            Trait.READS_PAGE_TABLE,
        }
    ),
    only_in=Attention.MLA,
    by_pattern=False,
    has_run=True,
    guard=_guard,
    needs=_needs,
)
