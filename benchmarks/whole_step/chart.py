"""The headline ratios as an SVG: bars that rise or fall from the best stock launch."""

from collections.abc import Iterable
from html import escape
from itertools import groupby

from whole_step import ratios
from whole_step.ratios import Headline
from whole_step.results import Run

# Sizes are in pixels.
_BAR_PITCH, _BAR_WIDTH, _GROUP_GAP, _MARGIN = 40, 34, 28, 20
_PLOT_TOP, _PLOT_HEIGHT, _ROW_PITCH = 76, 150, 236
_LEGEND_PITCH, _LEAST_WIDTH = 120, 640
# A group is as wide as this many bars at least, for its labels.
_LEAST_BARS = 4
_COLOURS = ("#08519c", "#3182bd", "#6baed6", "#a6cee3", "#e08214", "#8073ac")


def _text(content: str, *, x: float, y: float, anchor: str = "middle", size: int = 12) -> str:
    place = f'x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"'
    return f'<text {place} font-size="{size}">{escape(content)}</text>'


def _box(*, x: float, y: float, width: float, height: float, colour: str) -> str:
    size = f'width="{width:.1f}" height="{height:.1f}"'
    return f'<rect x="{x:.1f}" y="{y:.1f}" {size} fill="{colour}"/>'


def _row(
    groups: Iterable[Headline], *, top: int, span: tuple[float, float], colours: dict[str, str]
) -> tuple[list[str], int]:
    """The shapes of some models side by side, and their width. `span` has the extreme ratios."""
    lowest, highest = span

    def y_of(ratio: float) -> float:
        return top + _PLOT_HEIGHT * (highest - ratio) / (highest - lowest)

    shapes, x, foot = [], _MARGIN, top + _PLOT_HEIGHT
    for run, model, found in groups:
        left, shown = x, ratios.cases(run.models[model])
        padding = max(0, _LEAST_BARS - len(shown)) * _BAR_PITCH // 2
        x += padding
        for case in shown:
            if ratio := found.get(case):
                upper, lower = sorted((y_of(ratio), y_of(1.0)))
                label_y = upper - 4 if ratio >= 1 else lower + 13
                shapes += [
                    _box(
                        x=x, y=upper, width=_BAR_WIDTH, height=lower - upper, colour=colours[case]
                    ),
                    _text(f"{ratio:.2f}x", x=x + _BAR_WIDTH / 2, y=label_y),
                ]
            x += _BAR_PITCH
        x += padding
        middle = (left + x - _BAR_PITCH + _BAR_WIDTH) / 2
        shapes += [
            _text(run.models[model].title, x=middle, y=foot + 34, size=13),
            _text(f"{run.host} {run.host_version}, {run.gpu}", x=middle, y=foot + 50, size=11),
        ]
        x += _GROUP_GAP
    width = x - _GROUP_GAP + _MARGIN
    line = _box(x=_MARGIN / 2, y=y_of(1.0), width=width - _MARGIN, height=1, colour="black")
    return [*shapes, line], width


def draw(runs: list[Run]) -> str:
    """A row for each host. The same results always give the same text."""
    groups = ratios.headlines(runs)
    cases = ratios.cases(*(group.run.models[group.model] for group in groups))
    colours = {case: _COLOURS[index % len(_COLOURS)] for index, case in enumerate(cases)}
    values = [ratio for group in groups for ratio in group.ratios.values()]
    span = min([1.0, *values]), max([1.1, *values])
    shapes: list[str] = []
    width, top = max(_LEAST_WIDTH, _MARGIN + len(cases) * _LEGEND_PITCH), _PLOT_TOP
    for _, of_host in groupby(groups, key=lambda group: group.run.host):
        row, row_width = _row(of_host, top=top, span=span, colours=colours)
        shapes, width, top = shapes + row, max(width, row_width), top + _ROW_PITCH
    foot = top - _ROW_PITCH + _PLOT_HEIGHT
    for index, case in enumerate(cases):
        left = _MARGIN + index * _LEGEND_PITCH
        shapes += [
            _box(x=left, y=foot + 68, width=12, height=12, colour=colours[case]),
            _text(case, x=left + 17, y=foot + 78, anchor="start"),
        ]
    height = foot + 96
    title = "A whole step with mlafuse and default flags, against the best stock launch (the line)"
    limits = "One tensor-parallel rank at full depth, without its all-reduces"
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" font-family="sans-serif">',
            _box(x=0, y=0, width=width, height=height, colour="white"),
            _text(title, x=_MARGIN, y=24, anchor="start", size=14),
            _text(limits, x=_MARGIN, y=42, anchor="start"),
            *shapes,
            "</svg>\n",
        ]
    )
