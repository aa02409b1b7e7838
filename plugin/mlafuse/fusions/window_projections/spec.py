"""`window_projections`: the prologue of DeepSeek-V4's attention, for a small batch."""

from mlafuse.formats import PageLayout, Quant, indexer
from mlafuse.fusions.window_projections import limits
from mlafuse.model.layer import Attention, Layer, Windowed
from mlafuse.model.obstacles import Trait
from mlafuse.plan.decisions import Decision
from mlafuse.plan.spec import Context, Spec, nothing, unless
from mlafuse.settings import Backend


def _heads_refusal(block: Windowed) -> str | None:
    rope = block.shape.qk_rope_head_dim
    if block.cache.layout != PageLayout.DS_V4:
        return f"the fused V4 projections write {PageLayout.DS_V4}, not {block.cache.layout}"
    against = PageLayout.DS_V4.refusal(block.shape.head_dim - rope, rope)
    return against or (indexer.refusal(block.indexer.head_dim, rope) if block.indexer else None)


def _weights_refusal(layer: Layer, block: Windowed, context: Context) -> str | None:
    if len(layer.inputs) != 1 + len(block.side_widths):
        return "the layer's input has readers that mlafuse does not know"
    first, *sides = layer.inputs
    narrow = [first, block.wq_b, *([block.indexer.wq_b] if block.indexer else [])]
    for projections, quant in (narrow, Quant.FP8_GROUP128), (sides, Quant.NONE):
        for projection in projections:
            if projection.quant != quant:
                return (
                    f"the fused V4 projections need {projection.name} to be {quant}, "
                    f"got {projection.quant}"
                )
            if against := context.reading_refusal(projection):
                return against
    return None


def _guard(layer: Layer, context: Context) -> Decision:
    block = layer.windowed
    assert block
    shape, facts = block.shape, {"architecture": context.gpu.architecture, "dtype": layer.dtype}
    widths = shape.q_lora_rank + shape.head_dim, *block.side_widths
    index_heads = block.indexer.num_heads if block.indexer else 0
    against = (
        limits.input_refusal(**facts, hidden=layer.hidden_size, widths=widths)
        or limits.query_refusal(**facts, q_latent=shape.q_lora_rank, index_heads=index_heads)
        or _heads_refusal(block)
        or _weights_refusal(layer, block, context)
    )
    if context.backend == Backend.TRITON:
        against = against or "only the native kernels include the projections"
    return unless(against, f"batches of up to {limits.MAX_TOKENS} tokens")


WINDOW_PROJECTIONS = Spec(
    name="window_projections",
    folder="window_projections",
    traits=frozenset(
        {
            Trait.READS_WEIGHTS,
            Trait.STREAMS_WEIGHTS,
            Trait.REORDERS_SUMS,
            Trait.USES_SLOTS,
            Trait.WRITES_CACHE,
        }
    ),
    only_in=Attention.WINDOWED,
    by_pattern=False,
    has_run=True,
    guard=_guard,
    needs=nothing,
)
