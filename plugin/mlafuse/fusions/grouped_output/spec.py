"""`grouped_output`: DeepSeek-V4's inverse RoPE, `wo_a` and `wo_b`, for a small batch."""

from mlafuse.fusions.grouped_output import limits
from mlafuse.fusions.linear import limits as linear_limits
from mlafuse.model.layer import Attention, Layer
from mlafuse.model.obstacles import Trait
from mlafuse.plan.decisions import Decision
from mlafuse.plan.spec import Context, Spec, nothing, unless
from mlafuse.settings import Backend


def _wo_a_refusal(layer: Layer, context: Context) -> str | None:
    assert layer.windowed
    shape, wo_a = layer.windowed.shape, layer.windowed.wo_a
    if not shape.o_groups or shape.num_heads % shape.o_groups:
        return f"{shape.num_heads} heads a rank do not make {shape.o_groups} equal groups"
    against = limits.refusal(
        architecture=context.gpu.architecture,
        dtype=layer.dtype,
        group_heads=shape.num_heads // shape.o_groups,
        width=shape.head_dim,
        rope=shape.qk_rope_head_dim,
        rank=shape.o_lora_rank,
    )
    if wo_a.quant != limits.QUANT:
        against = against or f"the fused wo_a takes {limits.QUANT}, not {wo_a.quant}"
    return against or context.reading_refusal(wo_a)


def _wo_b_refusal(layer: Layer, context: Context) -> str | None:
    """`linear` takes that."""
    assert layer.windowed
    shape, wo_b = layer.windowed.shape, layer.windowed.wo_b
    columns = shape.o_groups * shape.o_lora_rank
    against = linear_limits.refusal(
        architecture=context.gpu.architecture,
        dtype=layer.dtype,
        quant=wo_b.quant,
        rows=layer.hidden_size,
        columns=columns,
    ) or context.reading_refusal(wo_b)
    return against or linear_limits.loss(quant=wo_b.quant, columns=columns)


def _guard(layer: Layer, context: Context) -> Decision:
    against = _wo_a_refusal(layer, context) or _wo_b_refusal(layer, context)
    if context.backend == Backend.TRITON:
        against = against or "only the native kernels include wo_a and wo_b"
    return unless(against, f"batches of up to {limits.MAX_TOKENS} tokens")


GROUPED_OUTPUT = Spec(
    name="grouped_output",
    folder="grouped_output",
    traits=frozenset({Trait.READS_WEIGHTS, Trait.STREAMS_WEIGHTS, Trait.REORDERS_SUMS}),
    only_in=Attention.WINDOWED,
    by_pattern=False,
    has_run=True,
    guard=_guard,
    needs=nothing,
)
