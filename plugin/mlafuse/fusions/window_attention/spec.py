"""`window_attention`: DeepSeek-V4's attention for a decode batch, without padded heads."""

from mlafuse.formats import PageLayout
from mlafuse.fusions.window_attention import limits
from mlafuse.model.layer import Attention, Layer
from mlafuse.model.obstacles import Trait
from mlafuse.plan.decisions import Decision
from mlafuse.plan.spec import Context, Spec, nothing, unless
from mlafuse.settings import Backend


def _guard(layer: Layer, context: Context) -> Decision:
    assert layer.windowed
    shape, layout = layer.windowed.shape, layer.windowed.cache.layout
    against = limits.refusal(
        architecture=context.gpu.architecture,
        dtype=layer.dtype,
        heads=shape.num_heads,
        width=shape.head_dim,
        rope=shape.qk_rope_head_dim,
    )
    if layout != PageLayout.DS_V4:
        against = against or f"the fused window attention reads {PageLayout.DS_V4}, not {layout}"
    if context.backend == Backend.TRITON:
        against = against or "only the native kernels include attention"
    return unless(against, f"decode batches of up to {limits.MAX_TOKENS} tokens")


WINDOW_ATTENTION = Spec(
    name="window_attention",
    folder="window_attention",
    traits=frozenset({Trait.REORDERS_SUMS, Trait.USES_SLOTS, Trait.READS_PAGE_TABLE}),
    only_in=Attention.WINDOWED,
    by_pattern=False,
    has_run=True,
    guard=_guard,
    needs=nothing,
)
