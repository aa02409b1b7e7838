"""Each launch against the best stock launch of the same run, case by case."""

import statistics
from typing import NamedTuple

from whole_step.launches import HEADLINE
from whole_step.results import Row, Run, Workload


class Figure(NamedTuple):
    """A time, and the best stock time divided by it if any stock launch has one."""

    time_ms: float
    ratio: float | None


class Headline(NamedTuple):
    """The ratios of the plugin with default flags, by case, for one model in one run."""

    run: Run
    model: str
    ratios: dict[str, float]


def _decode_case(size: int | str) -> str:
    return f"Decode, {size}"


def _prefill_case(tokens: int) -> str:
    return f"Prefill, {tokens:,}"


def cases(*workloads: Workload) -> list[str]:
    """The names of the cases that any of these models has, in the order of a table's columns."""
    sizes = sorted({size for workload in workloads for size in workload.batch_sizes})
    prefills = sorted({workload.prefill_tokens for workload in workloads})
    return [*map(_decode_case, sizes), *map(_prefill_case, prefills)]


def _times_ms(row: Row, workload: Workload) -> dict[str, float]:
    times = {_decode_case(size): statistics.median(ms) for size, ms in row.decode_ms.items()}
    if row.prefill_busy_ms:
        times[_prefill_case(workload.prefill_tokens)] = row.prefill_busy_ms
    return times


def figures(run: Run, row: Row) -> dict[str, Figure]:
    """A row's measured cases."""
    workload = run.models[row.model]
    stock = [_times_ms(other, workload) for other in run.rows_of(row.model) if not other.plugin]
    found = {}
    for case, time_ms in _times_ms(row, workload).items():
        best = min((times[case] for times in stock if case in times), default=None)
        found[case] = Figure(time_ms=time_ms, ratio=best and best / time_ms)
    return found


def headlines(runs: list[Run]) -> list[Headline]:
    """An engine that left no plan may have run without the plugin, and gives no ratio."""
    found = []
    for run in runs:
        for row in run.rows:
            if row.launch == HEADLINE:
                measured = {} if "plan" in row.errors else figures(run, row)
                ratios = {case: times.ratio for case, times in measured.items() if times.ratio}
                found.append(Headline(run=run, model=row.model, ratios=ratios))
    return found


def incomplete_stock(line: Headline) -> list[Row]:
    """The stock launches that lack a case which has a ratio. The best one may be among them."""
    stock = [row for row in line.run.rows_of(line.model) if not row.plugin]
    return [row for row in stock if line.ratios.keys() - figures(line.run, row).keys()]
