"""An explanation as text for a person."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from mlafuse.plan import Decision, LayerPlan, Plan
from mlafuse.plan.report import Explanation


def printable(text: str) -> str:
    """`text` with each control character spelt out, so that a terminal obeys none of them."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def render(explanation: Explanation) -> str:
    """The whole report."""
    plan = explanation.plan
    method = explanation.method or "an unquantised"
    title = (
        f"{explanation.architecture} ({method} checkpoint) in {plan.launch.host} "
        f"on {plan.gpu.architecture} ({plan.gpu.fp8_dtype})"
    )
    details = [
        *_layers(plan),
        ["FX patterns", *_verdicts(plan.patterns)],
        [*_cache(plan, explanation.attention_backend), *_moe(plan)],
    ]
    ignored = ", ".join(explanation.ignored_flags)
    sections: list[Iterable[str]] = [
        [explanation.verdict.summary],
        [title],
        *(details if plan.layers else ()),
        [f"Note: {note}" for note in explanation.notes],
        [f"These flags change no plan: {ignored}"] if ignored else [],
        _launch(explanation),
    ]
    return "\n\n".join("\n".join(map(printable, lines)) for lines in sections if lines)


def _launch(explanation: Explanation) -> list[str]:
    if explanation.command:
        return ["Launch", f"  {explanation.command}"]
    return ["Add to your launch", f"  {explanation.switch}"] if explanation.switch else []


def _layers(plan: Plan) -> Iterator[list[str]]:
    groups: dict[tuple[str, ...], list[int]] = {}
    for planned in plan.layers:
        kind = "Draft layer" if planned.layer.draft else "Layer"
        decisions = {name: planned.fusions[name] for name in plan.relevant}
        key = (kind, _projections(planned), *_verdicts(decisions))
        groups.setdefault(key, []).append(planned.layer.index)
    last = None
    for (kind, projections, *verdicts), indices in groups.items():
        shown, last = ["  as above"] if verdicts == last else verdicts, verdicts
        yield [
            f"{kind}{'s' * (len(indices) > 1)} {_ranges(sorted(set(indices)))}: {projections}",
            *shown,
        ]


def _projections(plan: LayerPlan) -> str:
    projections = [*plan.layer.inputs, *plan.layer.query_readers[:1]]
    return (
        ", ".join(f"{projection.name} ({projection.quant})" for projection in projections)
        or "linear attention"
    )


def _verdicts(decisions: Mapping[Any, Decision]) -> list[str]:
    """A line for each reason, those of what is on first."""
    groups: dict[tuple[bool, str], list[str]] = {}
    for name, decision in sorted(decisions.items(), key=lambda pair: not pair[1].enabled):
        groups.setdefault((decision.enabled, decision.reason), []).append(name)
    return [
        f"  {', '.join(names) if len(groups) > 1 else 'all':<16}  {'on' if on else 'off':<3}  {why}"
        for (on, why), names in groups.items()
    ]


def _ranges(indices: list[int]) -> str:
    """Ascending numbers as 0-2, 4."""
    grouped = itertools.groupby(enumerate(indices), lambda pair: pair[1] - pair[0])
    runs = [[index for _, index in run] for _, run in grouped]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _cache(plan: Plan, backend: str | None) -> Iterator[str]:
    cache = plan.kv_cache()
    if backend:
        yield f"Attention  {backend}"
    summary = cache["layout"] or "not MLA"
    if size := cache["bytes_per_token"]:
        layers = sum(1 for planned in plan.layers if planned.layer.mla and not planned.layer.draft)
        summary += f", {size:,} bytes per token in a layer, {size * layers:,} in all {layers}"
    yield f"KV cache   {summary} ({cache['reason']})"


def _moe(plan: Plan) -> Iterator[str]:
    if plan.moe is None:
        yield "FP8 MoE    no FP8 experts"
        return
    yield f"FP8 MoE    {plan.moe.selected or 'no back end can run the experts'}"
    for name, reason in plan.moe.rejected.items():
        yield f"  not {name}: {reason}"
