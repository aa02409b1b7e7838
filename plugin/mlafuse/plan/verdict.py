"""What an operator needs first: whether a launch gets anything, and on what evidence."""

from collections import Counter
from dataclasses import dataclass

from mlafuse.model.obstacles import Trait
from mlafuse.plan import measured
from mlafuse.plan.decisions import Plan
from mlafuse.plan.measured import WholeStep
from mlafuse.settings import Backend


@dataclass(frozen=True)
class Verdict:
    """`fusions` are on in some layer. `run_on` names the GPUs of this kind that have run them."""

    supported: bool
    summary: str
    fusions: tuple[str, ...] = ()
    run_on: str | None = None
    nearest_benchmark: WholeStep | None = None


def verdict_on(plan: Plan, refusal: str | None = None) -> Verdict:
    """`refusal` says why the plan does not count, as when the host will not start."""
    if refusal or not plan.fuses_anything:
        cause = refusal or f"nothing is fused ({_main_reasons(plan)})"
        return Verdict(supported=False, summary=f"Not supported: {cause}.")
    names = plan.relevant
    on = tuple(name for name in names if any(layer.has(name) for layer in plan.layers))
    architecture = plan.gpu.architecture
    run_on = None if plan.backend == Backend.REFERENCE else measured.RUN_ON.get(architecture)
    step = measured.nearest(plan) if plan.backend == Backend.NATIVE else None
    sentences = [
        f"Supported: {len(on)} of {len(names)} fusions {'is' if len(on) == 1 else 'are'} on.",
        _evidence(plan, run_on),
        _gain(step, on) if step else "No whole-step gain is recorded for such a launch.",
    ]
    return Verdict(
        supported=True,
        summary=" ".join(sentences),
        fusions=on,
        run_on=run_on,
        nearest_benchmark=step,
    )


def _main_reasons(plan: Plan) -> str:
    """Without MLA, that is the commonest reason, and the next one is about the norms."""
    latent = [layer for layer in plan.layers if layer.layer.attention]
    # The experts' many fusions share their reasons, and would outvote those about the whole layer.
    of_experts = {spec.name for spec in plan.launch.fusions if Trait.ROUTES_TOKENS in spec.traits}
    names = [name for name in plan.relevant if name not in of_experts]
    reasons = Counter(
        layer.fusions[name].reason for layer in latent or plan.layers for name in names
    )
    commonest = reasons.most_common(1 if latent else 2)
    return "; ".join(reason for reason, _ in commonest) or "no decoder layer was recognised"


def _evidence(plan: Plan, run_on: str | None) -> str:
    architecture = plan.gpu.architecture
    if plan.backend == Backend.REFERENCE:
        return "They use the reference ops, which are slow and only for debugging."
    if not run_on:
        return f"Their kernels have never run on {architecture}: run `mlafuse check` there first."
    alone = ", but in no engine" if plan.backend == Backend.TRITON else ""
    untried = [spec.name for spec in plan.launch.fusions if not spec.has_run]
    if previews := ", ".join(name for name in untried if name in plan.enabled):
        alone = f", except those of {previews}, which have never run on a GPU"
    return f"Their {plan.backend} kernels have run on {architecture} ({run_on}){alone}."


def _gain(step: WholeStep, on: tuple[str, ...]) -> str:
    ratios = "; ".join(f"{case}: {ratio:.2f}x" for case, ratio in step.ratios.items())
    lacking = ", ".join(name for name in step.fusions if name not in on)
    return (
        f"The nearest benchmarked launch is {step.title}, as one of {step.world_size} ranks "
        f"without all-reduces. Its whole step against the best stock launch, by tokens: {ratios}."
    ) + (f" It had {lacking} on, and this launch does not." if lacking else "")
