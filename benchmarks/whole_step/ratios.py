"""Each launch against the best stock launch of the same run, case by case."""

import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from whole_step.cases import Case, Prefill
from whole_step.launches import HEADLINE, HEADLINE_FP8, STOCK_TWINS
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


def _decode_cases(*workloads: Workload, long: bool) -> list[Case]:
    sizes = sorted({size for workload in workloads for size in workload.batch_sizes})
    contexts = sorted({tokens for workload in workloads for tokens in workload.long_contexts})
    long_cases = [Case(requests=1, long_context=tokens) for tokens in contexts if long]
    return [*map(Case, sizes), *long_cases]


def cases(*workloads: Workload, long: bool = False) -> list[str]:
    """The names of the cases that any of these models has, in the order of a table's columns.

    A headline leaves out the `long` contexts. Of the prefills, only the usual one is among these.
    """
    decodes = [case.title for case in _decode_cases(*workloads, long=long)]
    prefills = {workload.prefill_tokens for workload in workloads if not workload.draft_tokens}
    return [*decodes, *(Prefill(tokens).title for tokens in sorted(prefills))]


def _medians(samples: dict[str, list[float]], of: Sequence[Case | Prefill]) -> dict[str, float]:
    return {case.title: statistics.median(samples[case.key]) for case in of if case.key in samples}


def _times_ms(row: Row, workload: Workload) -> dict[str, float]:
    decodes = _medians(row.decode_ms, _decode_cases(workload, long=True))
    return decodes | _medians(row.prefill_busy_ms, workload.prefills)


def _wall_clocks_ms(row: Row, workload: Workload) -> dict[str, float]:
    return _medians(row.prefill_wall_ms, workload.prefills)


def _against(
    run: Run, row: Row, *, stock: list[Row], times_of: Callable[[Row, Workload], dict[str, float]]
) -> dict[str, Figure]:
    workload = run.models[row.model]
    stock_times = [times_of(other, workload) for other in stock]
    found = {}
    for case, time_ms in times_of(row, workload).items():
        best = min((times[case] for times in stock_times if case in times), default=None)
        found[case] = Figure(time_ms=time_ms, ratio=best and best / time_ms)
    return found


def _stock(run: Run, model: str) -> list[Row]:
    """With either cache."""
    return [row for row in run.rows_of(model) if not row.plugin]


def figures(run: Run, row: Row) -> dict[str, Figure]:
    """A row's measured cases: decode by the clock, and prefill by the GPU's busy time."""
    return _against(run, row, stock=_stock(run, row.model), times_of=_times_ms)


def wall_clocks(run: Run, row: Row) -> dict[str, Figure]:
    """A row's prefills by the clock."""
    return _against(run, row, stock=_stock(run, row.model), times_of=_wall_clocks_ms)


def wall_clocks_with_the_same_flags(run: Run, row: Row) -> dict[str, Figure]:
    """The prefills of a row with the plugin, against the launch that differs only by lacking it."""
    twin = [other for other in _stock(run, row.model) if other.launch == STOCK_TWINS[row.launch]]
    return _against(run, row, stock=twin, times_of=_wall_clocks_ms)


def headlines(runs: list[Run]) -> list[Headline]:
    """An engine that left no plan may have run without the plugin, and gives no ratio."""
    found = []
    for run in runs:
        for row in run.rows:
            if row.launch == HEADLINE:
                measured = {} if "plan" in row.errors else figures(run, row)
                shown = cases(run.models[row.model])
                ratios = {
                    case: figure.ratio
                    for case, figure in measured.items()
                    if figure.ratio and case in shown
                }
                found.append(Headline(run=run, model=row.model, ratios=ratios))
    return found


def fp8_cache_gains(run: Run, model: str) -> dict[str, float]:
    """With the plugin on, the time with a 16-bit cache over that with an FP8 one, by case."""
    times = {row.launch: _times_ms(row, run.models[model]) for row in run.rows_of(model)}
    wide, narrow = times.get(HEADLINE, {}), times.get(HEADLINE_FP8, {})
    return {case: wide[case] / time_ms for case, time_ms in narrow.items() if case in wide}


def incomplete_stock(line: Headline) -> list[Row]:
    """The stock launches that lack a case which has a ratio. The best one may be among them."""
    stock = _stock(line.run, line.model)
    return [row for row in stock if line.ratios.keys() - figures(line.run, row).keys()]
