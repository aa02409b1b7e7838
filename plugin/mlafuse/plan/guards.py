"""Gives every fusion of every layer a verdict and a reason."""

from collections.abc import Sequence

from mlafuse.hardware import Gpu
from mlafuse.model.layer import Layer
from mlafuse.plan.backends import backend_for, backend_refusal
from mlafuse.plan.decisions import Decision, LayerPlan, MoeChoice, Plan
from mlafuse.plan.facts import Kernels, Launch, Pattern
from mlafuse.plan.patterns import decide_pattern
from mlafuse.plan.spec import Context, Spec
from mlafuse.settings import Settings

DTYPES = ("bfloat16", "float16")  # of the models that are fused


def decide(
    layers: Sequence[Layer],
    gpu: Gpu,
    launch: Launch,
    settings: Settings,
    kernels: Kernels,
    moe: MoeChoice | None = None,
) -> Plan:
    """Decide each of the launch's fusions in every layer."""
    context = Context(gpu, launch, kernels, backend=backend_for(gpu, settings.backend, kernels))
    refusals = {spec.name: _launch_refusal(spec, context, settings) for spec in launch.fusions}
    searched = {spec.name: refusals[spec.name] for spec in launch.fusions if spec.by_pattern}
    patterns = {pattern: decide_pattern(pattern, context, searched) for pattern in Pattern}
    searches = any(verdict.enabled for verdict in patterns.values())
    drafts_last = sorted(layers, key=lambda layer: layer.draft)
    planned = [_decide_layer(layer, context, refusals) for layer in drafts_last]
    for name in launch.all_or_none:
        planned = _in_all_or_none(name, planned)
    return Plan(
        gpu=gpu,
        launch=launch,
        backend=context.backend,
        layers=tuple(planned),
        patterns=patterns,
        moe=moe,
        by_pattern=frozenset(name for name in searched if searches and not searched[name]),
    )


def _launch_refusal(spec: Spec, context: Context, settings: Settings) -> str | None:
    """What rules a fusion out whatever the layer."""
    if spec.name in settings.disable:
        return "turned off by MLAFUSE_DISABLE"
    if not spec.is_offered(settings):
        return "compiled only, and off without MLAFUSE_PREVIEW"
    if spec.name in context.launch.left_to_aiter and not settings.over_aiter:
        return "left to AITER, unless MLAFUSE_OVER_AITER=1"
    return spec.objection(context.launch.obstacles) or backend_refusal(
        context.gpu, settings.backend, context.kernels
    )


def _in_all_or_none(name: str, layers: list[LayerPlan]) -> list[LayerPlan]:
    odd = next((plan for plan in layers if plan.layer.mla and not plan.has(name)), None)
    if odd is None:
        return layers
    off = {name: Decision(False, f"it must be on in all layers, and is off in {odd.layer.index}")}
    return [
        LayerPlan(planned.layer, {**planned.fusions, **off}) if planned.has(name) else planned
        for planned in layers
    ]


def _decide_layer(layer: Layer, context: Context, refusals: dict[str, str | None]) -> LayerPlan:
    verdicts: dict[str, Decision] = {}
    for spec in context.launch.fusions:
        if spec.only_in not in (None, layer.attention):
            verdicts[spec.name] = Decision(False, f"the layer has no {spec.only_in}")
            continue
        verdict, against = spec.guard(layer, context), spec.objection(layer.obstacles)
        if verdict.enabled:
            against = against or refusals[spec.name]
            if layer.dtype not in DTYPES:
                against = against or f"the model is {layer.dtype}, not bfloat16 or float16"
            for base in spec.needs(layer):
                if not verdicts[base].enabled:
                    against = against or f"it needs {base}, which is off"
        verdicts[spec.name] = Decision(False, against) if against else verdict
    for need in [need for need in layer.needs if not verdicts[need.base].enabled]:
        without = Decision(False, f"in this layer it needs {need.base}, which is off")
        verdicts |= {
            name: without for name in verdicts if name in need.fusions and verdicts[name].enabled
        }
    return LayerPlan(layer, verdicts)
