"""The results as Markdown."""

import math
import textwrap
from collections.abc import Iterable, Sequence

from whole_step import ratios
from whole_step.cases import Case
from whole_step.launches import HEADLINE, HEADLINE_FP8
from whole_step.parts import Part
from whole_step.ratios import Figure
from whole_step.results import Row, Run
from whole_step.split import Cost, Split, split_model

NO_RESULTS = "No whole step has been recorded."
_NO_ALL_REDUCE = (
    "**There is no all-reduce in these steps.** Under tensor parallelism every launch pays for two "
    "a layer, which brings the ratios closer to 1."
)

# DeepSeek-V4 has no W_UV, and its hyper-connections do the norms.
_WINDOWED_TITLES = {Part.OUTPUT: "Output projections", Part.EXPERTS: "Router, experts"}


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(cells) + " |" for cells in (header, *rows)]
    lines.insert(1, "|---" * len(header) + "|")
    return "\n".join(lines)


def _paragraph(text: str, *, indent: str = "") -> str:
    return textwrap.fill(
        text, width=100, subsequent_indent=indent, break_on_hyphens=False, break_long_words=False
    )


def _bullets(items: Iterable[str]) -> str:
    return "\n".join(_paragraph(f"- {item}", indent="  ") for item in items)


def _join(blocks: Iterable[str]) -> str:
    return "\n\n".join(block for block in blocks if block)


def headline(runs: list[Run], *, chart: str) -> str:
    """The plugin with default flags in every run. `chart` is the link to the picture."""
    lines = ratios.headlines(runs)
    if not lines:
        return NO_RESULTS
    cases = ratios.cases(*(line.run.models[line.model] for line in lines))
    rows, gaps = [], []
    for line in lines:
        run, model, found = line
        title = run.models[model].title
        cells = [f"{found[case]:.2f}x" if case in found else "" for case in cases]
        rows.append([f"{run.host} {run.host_version}", title, run.gpu, *cells])
        if stock := ratios.incomplete_stock(line):
            names = "; ".join(row.title for row in stock)
            gaps.append(f"{run.host}, {title}: these stock launches are missing figures: {names}.")
    caption = (
        "A whole step's speed with mlafuse and default flags, as a ratio to the fastest stock "
        "launch of the same run in each case; under 1 is a loss. The model is one tensor-parallel "
        "rank at full depth, with random weights. Decode is by requests, and prefill by tokens. "
        "An empty cell was not measured."
    )
    return _join(
        [
            f"![Whole steps with mlafuse, against the best stock launch]({chart})",
            _table(["Host", "Model", "GPU", *cases], rows),
            _paragraph(f"{caption} {_NO_ALL_REDUCE}"),
            _bullets(gaps),
        ]
    )


def _ratio(figure: Figure | None) -> str:
    return f"{figure.ratio:.2f}x" if figure and figure.ratio else "-"


def prefill_headline(runs: list[Run]) -> str:
    """Every prefill of the plugin with default flags, with each cache."""
    caches = {HEADLINE: "16-bit", HEADLINE_FP8: "FP8"}
    workloads = [workload for run in runs for workload in run.models.values()]
    cases = list(dict.fromkeys(case.title for model in workloads for case in model.prefills))
    rows = []
    for run in runs:
        for row in (row for model in run.models for row in run.rows_of(model)):
            if row.launch not in caches or "plan" in row.errors:
                continue
            kinds = ratios.figures, ratios.wall_clocks, ratios.wall_clocks_with_the_same_flags
            found = [kind(run, row) for kind in kinds]
            triples = [[_ratio(kind.get(case)) for kind in found] for case in cases]
            cells = ["" if set(triple) == {"-"} else " / ".join(triple) for triple in triples]
            if any(cells):
                workload = run.models[row.model]
                cache = "FP8" if workload.windowed else caches[row.launch]
                host = f"{run.host} {run.host_version}"
                rows.append([host, workload.title, run.gpu, cache, *cells])
    caption = (
        "A cell has three ratios. The first is in the GPU's busy time and the second by the wall "
        "clock, each to the fastest stock launch with either cache. The third is by the wall "
        "clock, to stock with the same flags. A dash was not measured."
    )
    table = _table(["Host", "Model", "GPU", "Cache", *cases], rows)
    return _join([table, _paragraph(caption)]) if rows else NO_RESULTS


def _figure(figure: Figure | None) -> str:
    if figure is None:
        return ""
    time = f"{figure.time_ms:.2f} ms"
    return f"{figure.ratio:.2f}x, {time}" if figure.ratio else time


def _fusions(row: Row, layers: int) -> list[str]:
    return [
        f"`{fusion}`" + ("" if count == layers else f" ({count} layers)")
        for fusion, count in row.fused_layers.items()
        if count
    ]


def _plans(rows: Sequence[Row], layers: int) -> list[str]:
    """What the first launch with the plugin fused, and how the others differ from it."""
    planned = [row for row in rows if row.fused_layers]
    if not planned:
        return []
    first, *others = planned
    usual = _fusions(first, layers)
    checks = "" if first.checks_s is None else f" Its start-up checks took {first.checks_s:.1f} s."
    notes = [f"{first.title} fused {', '.join(usual) or 'nothing'}.{checks}"]
    for row in others:
        fused = _fusions(row, layers)
        changes = {
            "also fused": [fusion for fusion in fused if fusion not in usual],
            "did not fuse": [fusion for fusion in usual if fusion not in fused],
        }
        if said := [f"{verb} {', '.join(names)}" for verb, names in changes.items() if names]:
            notes.append(f"{row.title} {', and '.join(said)}.")
    return notes


def _gaps(rows: Sequence[Row]) -> list[str]:
    launches: dict[str, list[str]] = {}
    for row in rows:
        for reason in dict.fromkeys(row.errors.values()):
            tasks = ", ".join(task for task, why in row.errors.items() if why == reason)
            launches.setdefault(f"{tasks}: {reason}", []).append(row.title)
    return [f"{'; '.join(titles)}, {gap}" for gap, titles in launches.items()]


def _memory(row: Row) -> str:
    return "{allocated:.2f} ({reserved:.2f})".format(**row.memory_gib) if row.memory_gib else ""


def steps(run: Run, model: str) -> str:
    """Every launch of a model, with what was fused and what went wrong."""
    workload, rows = run.models[model], run.rows_of(model)
    cases = ratios.cases(workload, long=True)
    header, table = ["Launch", *cases, "GiB at rest (reserved)"], []
    for row in rows:
        found = ratios.figures(run, row)
        table.append([row.title, *(_figure(found.get(case)) for case in cases), _memory(row)])
    if gains := ratios.fp8_cache_gains(run, model):
        cells = [f"{gains[case]:.2f}x" if case in gains else "" for case in cases]
        table.append(["mlafuse: FP8 against 16-bit cache", *cells, ""])
    if not any(row.memory_gib for row in rows):
        header, *table = (cells[:-1] for cells in (header, *table))
    notes = [*_plans(rows, workload.layers), *_gaps(rows)]
    return _join([_table(header, table), _bullets(notes)])


def prefills(run: Run, model: str) -> str:
    """Every launch's prefills by both measures, if any was timed by the clock."""
    cases, table = [case.title for case in run.models[model].prefills], []
    for row in run.rows_of(model):
        if row.prefill_wall_ms:
            kinds = ratios.figures(run, row), ratios.wall_clocks(run, row)
            table.append(
                [row.title, *(_figure(kind.get(case)) for case in cases for kind in kinds)]
            )
    header = [title for case in cases for title in (f"{case}: GPU", "Wall clock")]
    return _table(["Launch", *header], table) if table else ""


def _cost(cost: Cost | None) -> str:
    return f"{cost.time_us:.1f} ({cost.launches})" if cost else ""


def _compared(
    run: Run, model: str, splits: dict[str, Split]
) -> list[tuple[Row, Split, float | None]]:
    """The stock launch with the fastest layer, and the plugin's with a 16-bit cache.

    The last of each is the least time of any stock launch's MoE block, divided by its own.
    """
    traced = [(row, splits[row.name]) for row in run.rows_of(model) if row.name in splits]
    blocks = {
        row.name: split.parts[Part.EXPERTS].time_us
        for row, split in traced
        if Part.EXPERTS in split.parts
    }
    stock = [(row, split) for row, split in traced if not row.plugin]
    best = min((blocks[row.name] for row, _ in stock if row.name in blocks), default=None)
    stock.sort(key=lambda pair: pair[1].layer.time_us if pair[1].layer else math.inf)
    ours = [(row, split) for row, split in traced if row.plugin and row.launch != HEADLINE_FP8]
    return [
        (row, split, best / blocks[row.name] if best and row.name in blocks else None)
        for row, split in (*stock[:1], *ours)
    ]


def layer(run: Run, model: str) -> str:
    """The way through a MoE layer at each traced batch size."""
    workload = run.models[model]
    optional = {Part.SCORING: workload.sparse, Part.HYPER_CONNECTIONS: workload.windowed}
    parts = [part for part in Part if optional.get(part, True)]
    table, notes = [], []
    kinds = [
        (size, kind, splits)
        for size in workload.batch_sizes
        for kind, splits in split_model(run, model, Case(size)).items()
    ]
    for size, kind, splits in kinds:
        for row, split, gain in _compared(run, model, splits):
            costs = map(_cost, [*map(split.parts.get, parts), split.layer])
            title = f"{row.title}: {kind}" if kind else row.title
            table.append([str(size), title, *costs, f"{gain:.2f}x" if gain else ""])
            if split.refusal:
                notes.append(f"{row.title} is not split at {size}: {split.refusal}.")
            elif Part.OUTPUT not in split.parts:
                notes.append(f"{row.title}: attention's kernels also do W_UV and o_proj.")
    titles = [_WINDOWED_TITLES.get(part, part) if workload.windowed else part for part in parts]
    header = ["Requests", "A layer, µs (launches)", *titles, "Layer", "MoE block"]
    return _join([_table(header, table), _bullets(dict.fromkeys(notes))]) if table else ""


def details(runs: list[Run]) -> str:
    """A section for each model of each run."""
    blocks = []
    for run in runs:
        for model, workload in run.models.items():
            setting = (
                f"{run.gpu}, torch {run.torch_version}, {run.date}. One of {workload.world_size} "
                f"ranks, without all-reduces: {workload.layers} layers, and "
                f"{workload.context_tokens:,} tokens of context."
            )
            if workload.windowed:
                setting += " The cache is FP8."
            if workload.draft_tokens:
                setting += (
                    f" A step drafts {workload.draft_tokens} tokens a request and verifies them."
                )
            blocks += [
                f"### {workload.title} in {run.host} {run.host_version}",
                _paragraph(setting),
                steps(run, model),
                prefills(run, model),
                layer(run, model),
            ]
    return _join(blocks) or NO_RESULTS


def kernels(run: Run) -> str:
    """One layer of each engine: every kernel's part, and the microseconds that it adds."""
    lines = []
    cases = [(model, size) for model in run.models for size in run.models[model].batch_sizes]
    for model, size in cases:
        for kind, splits in split_model(run, model, Case(size)).items():
            for name, split in splits.items():
                about = filter(None, [run.host, name, str(size), kind, split.refusal])
                lines.append(f"\n{', '.join(about)}")
                lines += [
                    f"{part or '?':22}{share.added_us:7.1f}  {share.name[:110]}"
                    for part, share in split.example
                ]
    return "\n".join(lines)
