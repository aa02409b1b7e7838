"""A plan as the one message that a host logs at start-up."""

from collections import Counter, defaultdict

from mlafuse import __version__
from mlafuse.plan.decisions import Decision, Plan
from mlafuse.settings import Fusion


def summary(plan: Plan) -> str:
    """What is fused in how many layers, and what is not and why."""
    kernels = f"{plan.backend} kernels" if plan.backend else "no kernels"
    host = " ".join(filter(None, [plan.launch.host, plan.launch.version]))
    lines = [f"mlafuse {__version__} in {host} on {plan.gpu.architecture}, {kernels}"]
    for fusion in Fusion:
        verdicts = Counter(
            layer.fusions[fusion] for layer in plan.layers if fusion in layer.fusions
        )
        lines += [
            f"  {fusion}: {'fused' if verdict.enabled else 'not fused'} in {count} of "
            f"{len(plan.layers)} layers: {verdict.reason}"
            for verdict, count in verdicts.items()
        ]
    patterns: dict[Decision, list[str]] = defaultdict(list)
    for pattern, verdict in plan.patterns.items():
        patterns[verdict].append(pattern)
    for verdict, names in patterns.items():
        state = "on" if verdict.enabled else "off"
        lines.append(f"  FX patterns {', '.join(names)}: {state}: {verdict.reason}")
    if plan.moe:
        lines.append(f"  FP8 MoE back end: {plan.moe.selected}")
        lines += [f"    not {name}: {reason}" for name, reason in plan.moe.rejected.items()]
    return "\n".join(lines)
