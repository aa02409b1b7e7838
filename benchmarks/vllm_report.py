"""Tables of what vllm_engine.py measures."""

import statistics
from collections.abc import Iterator
from typing import Any

from timeline import spans, typical_layer

# Ours, and the peers of which the better counts.
_CONTESTS = {
    "mlafuse": ("stock", "opt-in"),
    "mlafuse-normed": ("stock",),
    "mlafuse-eager": ("stock-eager",),
}


def _figures(run: dict[str, Any], span: str) -> Iterator[tuple[tuple[str, str], float, str]]:
    for case in run["steps"][0]:
        if "traces" in run:
            times = spans(typical_layer(run["traces"][case]), not case.startswith("prefill"))
            yield (span, case), times[span], ""
        steps = [each[case] for each in run["steps"]]
        spread = (max(steps) - min(steps)) / 2 / statistics.median(steps)
        yield ("whole step", case), statistics.median(steps), f" ±{spread:.0%}"
    for name in ("resting", "peak"):
        yield ("memory, MiB", name), run[name], ""


def render(results: dict[str, Any]) -> str:
    """Markdown tables. Times are microseconds; a ratio above 1 favours mlafuse."""
    lines, machine = [], ""
    for weights, runs in results.items():
        for ours, peers in _CONTESTS.items():
            names = [name for name in (*peers, ours) if name in runs]
            if ours not in runs or len(names) < 2:
                continue
            machine = runs[ours]["machine"]
            lines += [
                "",
                f"| {weights} | | {' | '.join(names)} | ratio |",
                "|---" * (len(names) + 3) + "|",
            ]
            span = "after the norm" if ours == "mlafuse-normed" else "prologue"
            span = "norm + quant" if weights.startswith("llama") else span
            columns = [sorted(_figures(runs[name], span)) for name in names]
            for row in zip(*columns, strict=True):
                *theirs, mine = (figure for _, figure, _ in row)
                # Memory depends on how the graph is split, so it is held to the same settings.
                peer = theirs[0] if row[0][0][0].startswith("memory") else min(theirs)
                cells = [*row[0][0], *(f"{figure:.1f}{spread}" for _, figure, spread in row)]
                lines.append(f"| {' | '.join(cells)} | {peer / mine:.2f} |")
    return "\n".join([machine, *lines])
