"""A plan as the one message that a host logs at start-up, and as a file."""

import json
import logging
import os
from collections import Counter, defaultdict
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from mlafuse import __version__
from mlafuse.plan.backends import rebuilding
from mlafuse.plan.decisions import Decision, Plan
from mlafuse.plan.verdict import Verdict, verdict_on
from mlafuse.settings import Backend


def summary(plan: Plan) -> str:
    """The verdict, then what is fused in how many layers, and what is not and why."""
    kernels = f"{plan.backend} kernels" if plan.backend else "no kernels"
    host = " ".join(filter(None, [plan.launch.host, plan.launch.version]))
    place = f"mlafuse {__version__} in {host} on {plan.gpu.architecture}, {kernels}"
    lines = [f"{place}. {verdict_on(plan).summary}"]
    if plan.backend == Backend.TRITON:
        lost = "Triton's kernels are slower, and the fusions that have none are off."
        lines.append(f"  {lost} {rebuilding(plan.gpu)}")
    lines += [f"  the {op} op runs its {name} kernels" for op, name in plan.fallbacks.items()]
    for fusion in plan.relevant:
        verdicts = Counter(layer.fusions[fusion] for layer in plan.layers)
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


def level(plan: Plan) -> int:
    """For the summary: a plugin that does nothing is a warning."""
    return logging.INFO if plan.fuses_anything else logging.WARNING


@dataclass(frozen=True)
class Explanation:
    """A plan, and what an operator needs beside it."""

    architecture: str
    method: str | None
    attention_backend: str | None
    plan: Plan
    command: str
    notes: tuple[str, ...]
    switch: str = ""  # what turns the plugin on in this host
    ignored_flags: tuple[str, ...] = ()
    refusal: str | None = None  # why the launch is not supported, whatever the plan says

    @property
    def verdict(self) -> Verdict:
        """What opens the explanation, and the host's log."""
        return verdict_on(self.plan, self.refusal)

    def as_json(self) -> dict[str, Any]:
        """The verdict and the plan's data, with the rest beside them."""
        names = [field.name for field in fields(self) if field.name not in ("plan", "refusal")]
        data = {"verdict": asdict(self.verdict)} | self.plan.as_json()
        if not self.plan.layers:
            data["kv_cache"]["reason"] = "no layer is known"
        return data | {name: getattr(self, name) for name in names}


def save(explanation: Explanation, name: str, stage: int, log: logging.Logger) -> None:
    """Write what `explain --json` prints. Pipeline stages after the first add their number."""
    path = Path(os.path.expanduser(f"{name}.{stage}" if stage else name))
    try:
        path.write_text(json.dumps(explanation.as_json(), indent=2) + "\n")
    except OSError as error:  # No reason to lose a server that has loaded its model.
        log.warning("mlafuse: MLAFUSE_PLAN_FILE: the plan was not saved: %s", error)
