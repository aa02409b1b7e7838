"""`projections`: the whole prologue of a small decode batch, both projections included.

With `index_projections`, the same op does a sparse layer's indexer, up to its scoring.
"""

from collections.abc import Sequence

from mlafuse.formats import Quant, indexer, projections
from mlafuse.fusions.norm_quant.spec import Q_NORM_QUANT
from mlafuse.fusions.rope_store.spec import DECODE_QUERY
from mlafuse.model.layer import Attention, Layer
from mlafuse.model.obstacles import Trait
from mlafuse.plan.decisions import Decision
from mlafuse.plan.spec import Context, Spec, unless
from mlafuse.settings import Backend


def _guard(layer: Layer, context: Context) -> Decision:
    assert layer.mla
    if not (layer.mla.q_b_proj and layer.inputs):
        return Decision(False, "the model has no query latent")
    a_proj, q_b_proj = layer.inputs[0], layer.mla.q_b_proj
    against = projections.refusal(
        architecture=context.gpu.architecture,
        dtype=layer.dtype,
        hidden=layer.hidden_size,
        shape=layer.mla.shape,
        quants=(a_proj.quant, q_b_proj.quant),
    )
    against = against or context.reading_refusal(a_proj) or context.reading_refusal(q_b_proj)
    if context.backend == Backend.TRITON:
        against = against or "only the native kernels include the projections"
    return unless(against, f"decode batches of up to {projections.MAX_TOKENS} tokens")


def _needs(layer: Layer) -> Sequence[str]:
    """Its hook also serves larger batches, through these fusions."""
    q_b_proj = layer.mla.q_b_proj if layer.mla else None
    if q_b_proj and q_b_proj.quant != Quant.NONE:
        return [DECODE_QUERY.name, Q_NORM_QUANT.name]
    return [DECODE_QUERY.name]


PROJECTIONS = Spec(
    name="projections",
    folder="projections",
    traits=frozenset(
        {
            Trait.FEEDS_LINEAR,
            Trait.READS_WEIGHTS,
            Trait.STREAMS_WEIGHTS,
            Trait.REORDERS_SUMS,
            Trait.USES_SLOTS,
            Trait.WRITES_CACHE,
        }
    ),
    only_in=Attention.MLA,
    by_pattern=False,
    has_run=True,
    guard=_guard,
    needs=_needs,
)


def _index_guard(layer: Layer, context: Context) -> Decision:
    assert layer.mla
    if not (built := layer.mla.indexer):
        return Decision(False, "the layer has no indexer")
    against = indexer.refusal(built.head_dim, layer.mla.shape.qk_rope_head_dim)
    if built.num_heads % projections.INDEX_HEADS_MULTIPLE:
        wanted = f"a multiple of {projections.INDEX_HEADS_MULTIPLE} heads"
        against = against or f"the indexer's fused projections need {wanted}, got {built.num_heads}"
    if built.wq_b.quant not in projections.QUANTS:
        taken = ", ".join(projections.QUANTS)
        against = against or f"the indexer's fused projections take {taken}, not {built.wq_b.quant}"
    against = against or context.reading_refusal(built.wq_b)
    return unless(against, f"decode batches of up to {projections.MAX_TOKENS} tokens")


def _index_needs(layer: Layer) -> Sequence[str]:
    return [PROJECTIONS.name]


INDEX_PROJECTIONS = Spec(
    name="index_projections",
    folder="projections",
    traits=PROJECTIONS.traits,
    only_in=Attention.MLA,
    by_pattern=False,
    has_run=True,
    guard=_index_guard,
    needs=_index_needs,
)
