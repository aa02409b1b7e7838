"""`o_proj`: attention's output projection, for a small batch."""

from mlafuse.fusions.linear import limits
from mlafuse.model.layer import Attention, Layer
from mlafuse.model.obstacles import Trait
from mlafuse.plan.decisions import Decision
from mlafuse.plan.spec import Context, Spec, nothing, unless
from mlafuse.settings import Backend


def _guard(layer: Layer, context: Context) -> Decision:
    assert layer.mla
    shape, o_proj = layer.mla.shape, layer.mla.o_proj
    if not o_proj:
        return Decision(False, "mlafuse does not hook this model's o_proj")
    columns = shape.num_heads * shape.v_head_dim
    against = limits.refusal(
        architecture=context.gpu.architecture,
        dtype=layer.dtype,
        quant=o_proj.quant,
        rows=layer.hidden_size,
        columns=columns,
    ) or context.reading_refusal(o_proj)
    against = against or limits.loss(quant=o_proj.quant, columns=columns)
    if context.backend == Backend.TRITON:
        against = against or "only the native kernels include o_proj"
    return unless(against, f"batches of up to {limits.MAX_TOKENS} tokens")


O_PROJ = Spec(
    name="o_proj",
    folder="linear",
    traits=frozenset({Trait.READS_WEIGHTS, Trait.STREAMS_WEIGHTS, Trait.REORDERS_SUMS}),
    only_in=Attention.MLA,
    by_pattern=False,
    has_run=True,
    guard=_guard,
    needs=nothing,
)
