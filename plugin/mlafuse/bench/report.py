"""The measurements as a table and as a chart."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

OURS = "mlafuse"
_PANELS_A_LINE = 4


def verdict(times: dict[str, Any]) -> tuple[float | None, bool]:
    """The best peer's time over ours, and whether we lose by more than the two spreads."""
    ours = times[OURS]
    timed = [time for name, time in times.items() if name != OURS and "median" in time]
    if not timed:
        return None, False
    best = min(timed, key=lambda time: time["median"])
    loses = ours["median"] - best["median"] > ours["spread"] + best["spread"]
    return best["median"] / ours["median"], loses


def table(report: dict[str, Any]) -> str:
    """What the command prints."""
    return "\n".join(_lines(report))


def _lines(report: dict[str, Any]) -> Iterator[str]:
    rows = report["results"]
    yield f"mlafuse {report['version']}, {report['backend']} kernels, on {report['gpu']}"
    yield ", ".join(f"{name} {value}" for name, value in report["layer"].items())
    yield f"A copy moves {report['copy_gb_per_s']:.0f} GB/s. Times are µs: median ± spread."
    yield "The ratio is the best peer's time over ours. The prologue is not a whole model.\n"
    yield (
        f"{'op':<18}{'tokens':>7}" + "".join(f"{name:>17}" for name in rows[0]["times"]) + "  ratio"
    )
    gaps = {}
    for row in rows:
        line = f"{row['op']:<18}{row['tokens']:>7}"
        for name, time in row["times"].items():
            if "missing" in time:
                gaps[f"{name}, {row['op']}"] = time["missing"]
            cell = "-" if "missing" in time else f"{time['median']:.2f} ±{time['spread']:.2f}"
            line += f"{cell:>17}"
        ratio, loses = verdict(row["times"])
        yield line + (f"{ratio:>7.2f}" if ratio else f"{'-':>7}") + "  LOSS" * loses
    yield ""
    for name, reason in (report["missing"] | gaps).items():
        yield f"missing: {name}: {reason}"


def plot(report: dict[str, Any], path: Path) -> None:
    """One panel an op: microseconds against tokens, for each contender."""
    from matplotlib.figure import Figure

    ops = {op: list(rows) for op, rows in groupby(report["results"], lambda row: row["op"])}
    lines = -(-len(ops) // _PANELS_A_LINE)
    figure = Figure(figsize=(3 * _PANELS_A_LINE, 3 * lines), layout="constrained")
    panels = list(figure.subplots(lines, _PANELS_A_LINE, sharex=True).flat)
    for panel, (op, rows) in zip(panels, ops.items(), strict=False):
        for colour, name in enumerate(rows[0]["times"]):
            timed = [row for row in rows if "median" in row["times"][name]]
            medians = [row["times"][name]["median"] for row in timed]
            panel.loglog([row["tokens"] for row in timed], medians, f"C{colour}.-", label=name)
        panel.set(title=op, xlabel="tokens", ylabel="µs")
    for panel in panels[len(ops) :]:
        panel.set_visible(False)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    figure.suptitle(f"{report['gpu']}: lower is better")
    figure.savefig(path)
