"""The norms that feed GEMMs: `input_norm_quant`, `input_norm`, `q_norm_quant`, `moe_norm_quant`."""

from collections.abc import Sequence
from dataclasses import replace

from mlafuse.formats import Activation, Quant, ScaleLayout
from mlafuse.formats.shape import norm_refusal
from mlafuse.fusions.hyper.spec import HYPER_CONNECTION
from mlafuse.fusions.moe.spec import AROUND_TRAITS, around_refusal
from mlafuse.fusions.window_projections.spec import WINDOW_PROJECTIONS
from mlafuse.model.layer import PLAIN_GEMM, Attention, Layer, Mlp, Projection
from mlafuse.model.obstacles import Trait
from mlafuse.plan.decisions import Decision
from mlafuse.plan.patterns import needs_hook
from mlafuse.plan.spec import Context, Spec, nothing, unless


def shares_input(lead: Projection, other: Projection) -> bool:
    """Whether `other` can read what is quantised for `lead`. A given scale is a layer's own."""
    same = (other.quant, other.accepts) == (lead.quant, lead.accepts)
    return same and lead.quant not in (Quant.FP8_STATIC, Quant.NVFP4)


def _form_refusal(reader: Projection, width: int, context: Context) -> str | None:
    """Why a norm of `width` cannot hand `reader` quantised input."""
    if reader.quant == Quant.NONE:
        return f"{reader.name} takes 16-bit input"
    if reader.quant == Quant.OTHER:
        return f"{reader.name} takes input that is neither FP8 nor FP4"
    if against := context.quant_refusal(reader.quant):
        return against
    if not reader.known:
        return f"{reader.name} runs on {reader.gemm}, which is unknown to mlafuse"
    if reader.accepts is None:
        return f"{reader.name} runs on {reader.gemm}, which takes no ready {reader.quant} input"
    if reader.accepts.quant != reader.quant:
        return (
            f"{reader.name} runs on {reader.gemm}, which takes only {reader.accepts.quant} "
            f"input, not {reader.quant}"
        )
    return norm_refusal(reader.name, width, reader.quant.span)


def _for_readers(readers: Sequence[Projection], width: int, context: Context) -> Decision:
    """The first reader decides the form; any other that differs gets a 16-bit copy."""
    lead, *others = readers
    if against := _form_refusal(lead, width, context):
        return Decision(False, against)
    reason = f"{lead.name} runs on {lead.gemm}, which takes {lead.accepts}"
    for other in others:
        if not shares_input(lead, other):
            reason += f"; {other.name} gets a 16-bit copy"
    return Decision(True, reason, emits=lead.accepts)


def _input_norm_quant(layer: Layer, context: Context) -> Decision:
    if not layer.inputs:
        return Decision(False, "no projection that mlafuse knows reads the input norm")
    verdict = _for_readers(layer.inputs, layer.hidden_size, context)
    if verdict.emits and layer.hyper and verdict.emits.quant != Quant.FP8_GROUP128:
        return Decision(False, f"the fused hyper-connection does not make {verdict.emits.quant}")
    if verdict.emits and not layer.attention and needs_hook(verdict.emits, context.launch):
        return Decision(False, "a layer without MLA is fused only by an FX pattern")
    return verdict


def _input_norm(layer: Layer, context: Context) -> Decision:
    if not layer.inputs or any(reader.gemm != PLAIN_GEMM for reader in layer.inputs):
        return Decision(False, "the input projection is quantised")
    if not context.launch.compiled:
        return Decision(False, "uncompiled, the host has an add + norm kernel of its own")
    against = norm_refusal("hidden_size", layer.hidden_size, None)
    return unless(against, "the input projection is unquantised")


def _q_norm_quant(layer: Layer, context: Context) -> Decision:
    if not layer.attention:
        return Decision(False, f"the layer has no {Attention.MLA}")
    if not layer.query_readers:
        return Decision(False, "the model has no query latent")
    return _for_readers(layer.query_readers, layer.q_lora_rank, context)


def common_form(mlp: Mlp) -> Activation | None:
    """The shared expert's input, if the routed experts' differs only in where its scales lie.

    That is for large batches. The shared expert's GEMM may have a rule of its own for small ones.
    """
    form = mlp.shared[0].accepts if mlp.shared else None
    if form is None or form.layout == ScaleLayout.PACKED:
        return None
    form = replace(form, swap_ab=False)
    return form if replace(form, layout=ScaleLayout.ROW) == mlp.projections[0].accepts else None


def _moe_norm_quant(layer: Layer, context: Context) -> Decision:
    if against := around_refusal(layer, context):
        return Decision(False, against)
    assert layer.mlp
    routed = layer.mlp.projections[0]
    if form := common_form(layer.mlp):
        return Decision(True, f"the routed and the shared experts take {form}", emits=form)
    reason = f"{routed.gemm} takes {routed.accepts}"
    if layer.mlp.shared:
        reason += "; the shared expert gets a 16-bit copy"
    return Decision(True, reason, emits=routed.accepts)


INPUT_NORM_QUANT = Spec(
    name="input_norm_quant",
    folder="norm_quant",
    traits=frozenset({Trait.FEEDS_LINEAR, Trait.REORDERS_SUMS}),
    only_in=None,
    by_pattern=True,
    has_run=True,
    guard=_input_norm_quant,
    needs=lambda layer: [HYPER_CONNECTION.name] if layer.hyper else [],
)
INPUT_NORM = Spec(
    name="input_norm",
    folder="norm_quant",
    traits=frozenset({Trait.FEEDS_LINEAR, Trait.REORDERS_SUMS}),
    only_in=Attention.MLA,
    by_pattern=False,
    has_run=True,
    guard=_input_norm,
    needs=nothing,
)
Q_NORM_QUANT = Spec(
    name="q_norm_quant",
    folder="norm_quant",
    traits=frozenset({Trait.FEEDS_LINEAR, Trait.REORDERS_SUMS}),
    only_in=None,
    by_pattern=True,
    has_run=True,
    guard=_q_norm_quant,
    needs=lambda layer: [WINDOW_PROJECTIONS.name] if layer.windowed else [],
)
MOE_NORM_QUANT = Spec(
    name="moe_norm_quant",
    folder="norm_quant",
    traits=AROUND_TRAITS | {Trait.FEEDS_LINEAR},
    only_in=Attention.MLA,
    by_pattern=False,
    has_run=True,
    guard=_moe_norm_quant,
    needs=nothing,
)
