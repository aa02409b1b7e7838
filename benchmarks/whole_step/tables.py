"""The results as Markdown."""

import textwrap
from collections.abc import Iterable, Sequence

from whole_step import ratios
from whole_step.parts import Part
from whole_step.ratios import Figure
from whole_step.results import Row, Run
from whole_step.split import Cost, split_model

NO_RESULTS = "No whole step has been recorded."
_NO_ALL_REDUCE = (
    "**There is no all-reduce in these steps.** Under tensor parallelism every launch pays for two "
    "a layer, which brings the ratios closer to 1."
)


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


def _figure(figure: Figure | None) -> str:
    if figure is None:
        return ""
    time = f"{figure.time_ms:.2f} ms"
    return f"{figure.ratio:.2f}x, {time}" if figure.ratio else time


def _fusions(row: Row, layers: int) -> str:
    on = [
        f"`{fusion}`" + ("" if count == layers else f" ({count} layers)")
        for fusion, count in row.fused_layers.items()
        if count
    ]
    checks = "" if row.checks_s is None else f" Its start-up checks took {row.checks_s:.1f} s."
    return f"{row.title} fused {', '.join(on) or 'nothing'}.{checks}"


def steps(run: Run, model: str) -> str:
    """Every launch of a model, with what was fused and what went wrong."""
    workload, rows = run.models[model], run.rows_of(model)
    cases = ratios.cases(workload)
    table, notes, gaps = [], [], dict[str, list[str]]()
    for row in rows:
        found = ratios.figures(run, row)
        table.append([row.title, *(_figure(found.get(case)) for case in cases)])
        if row.fused_layers:
            notes.append(_fusions(row, workload.layers))
        for stage, reason in row.errors.items():
            gaps.setdefault(f"{stage}: {reason}", []).append(row.title)
    notes += [f"{'; '.join(titles)}, {gap}" for gap, titles in gaps.items()]
    return _join([_table(["Launch", *cases], table), _bullets(notes)])


def _cost(cost: Cost | None) -> str:
    return f"{cost.time_us:.1f} ({cost.launches})" if cost else ""


def layer(run: Run, model: str) -> str:
    """One token's way through a MoE layer under every launch."""
    splits = split_model(run, model)
    if not splits:
        return ""
    parts = [part for part in Part if part != Part.SCORING or run.models[model].sparse]
    table, notes = [], []
    for row in run.rows_of(model):
        if split := splits.get(row.name):
            cells = [_cost(split.parts.get(part)) for part in parts]
            table.append([row.title, *cells, _cost(split.layer)])
            if split.refusal:
                notes.append(f"{row.title} is not split: {split.refusal}.")
            elif Part.OUTPUT not in split.parts:
                notes.append(f"{row.title}: attention's kernels also do W_UV and o_proj.")
    return _join([_table(["One token, µs (launches)", *parts, "Layer"], table), _bullets(notes)])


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
            blocks += [
                f"### {workload.title} in {run.host} {run.host_version}",
                _paragraph(setting),
                steps(run, model),
                layer(run, model),
            ]
    return _join(blocks) or NO_RESULTS


def kernels(run: Run) -> str:
    """One layer of each engine: every kernel's part, and the microseconds that it adds."""
    lines = []
    for model in run.models:
        for name, split in split_model(run, model).items():
            lines.append(f"\n{run.host}, {name} {split.refusal}")
            lines += [
                f"{part or '?':22}{share.added_us:7.1f}  {share.name[:110]}"
                for part, share in split.example
            ]
    return "\n".join(lines)
