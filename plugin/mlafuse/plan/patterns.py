"""The FX patterns: which quantisers a compiler pass fuses with the norm before them."""

from collections.abc import Mapping

from mlafuse.formats import Activation, Quant, ScaleLayout
from mlafuse.plan.decisions import Decision
from mlafuse.plan.facts import Launch, Pattern
from mlafuse.plan.spec import Context, unless

PATTERN_QUANTS = {
    Pattern.STATIC: Quant.FP8_STATIC,
    Pattern.TOKEN: Quant.FP8_TOKEN,
    Pattern.GROUP: Quant.FP8_GROUP128,
    Pattern.PACKED: Quant.FP8_GROUP128,
    Pattern.MXFP8: Quant.MXFP8,
    Pattern.MXFP4: Quant.MXFP4,
    Pattern.NVFP4: Quant.NVFP4,
}


def pattern_of(form: Activation) -> Pattern | None:
    """The FX pattern that produces `form`."""
    if form.quant.group_size:
        return Pattern.PACKED if form.layout == ScaleLayout.PACKED else Pattern.GROUP
    return next((pattern for pattern, quant in PATTERN_QUANTS.items() if quant == form.quant), None)


def needs_hook(form: Activation, launch: Launch) -> bool:
    """Whether no FX pattern can fuse a norm that emits `form`."""
    return not launch.compiled or pattern_of(form) not in launch.quantisers


def decide_pattern(
    pattern: Pattern, context: Context, refusals: Mapping[str, str | None]
) -> Decision:
    """`refusals` has what the launch holds against each fusion that a pattern may do."""
    launch, gpu, quant = context.launch, context.gpu, PATTERN_QUANTS[pattern]
    if not launch.compiled:
        return Decision(False, f"{launch.host} does not compile this model")
    if quant.block_size and not gpu.multiplies(quant):
        return Decision(False, f"{gpu.architecture} has no GEMM for such input")
    if pattern not in launch.quantisers:
        return Decision(False, f"{launch.host} has no {pattern} quant op on {gpu.architecture}")
    against = context.quant_refusal(quant)
    if all(refusals.values()):
        against = against or next(iter(refusals.values()), "no fusion goes by patterns")
    return unless(against, "the host's quantiser and our kernel both exist")
