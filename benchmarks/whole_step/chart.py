"""The headline ratios as an SVG: bars that rise or fall from the best stock launch."""

from html import escape

from whole_step import ratios
from whole_step.results import Run

# Sizes are in pixels.
_BAR_PITCH, _BAR_WIDTH, _GROUP_GAP, _MARGIN = 40, 34, 28, 20
_PLOT_TOP, _PLOT_HEIGHT = 76, 150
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


def draw(runs: list[Run]) -> str:
    """The same results always give the same text."""
    groups = ratios.headlines(runs)
    cases = ratios.cases(*(group.run.models[group.model] for group in groups))
    colours = {case: _COLOURS[index % len(_COLOURS)] for index, case in enumerate(cases)}
    values = [ratio for group in groups for ratio in group.ratios.values()]
    highest, lowest = max([1.1, *values]), min([1.0, *values])

    def y_of(ratio: float) -> float:
        return _PLOT_TOP + _PLOT_HEIGHT * (highest - ratio) / (highest - lowest)

    shapes, x, foot = [], _MARGIN, _PLOT_TOP + _PLOT_HEIGHT
    for run, model, found in groups:
        left, shown = x, ratios.cases(run.models[model])
        padding = max(0, _LEAST_BARS - len(shown)) * _BAR_PITCH // 2
        x += padding
        for case in shown:
            if ratio := found.get(case):
                top, bottom = sorted((y_of(ratio), y_of(1.0)))
                shapes += [
                    _box(x=x, y=top, width=_BAR_WIDTH, height=bottom - top, colour=colours[case]),
                    _text(
                        f"{ratio:.2f}x",
                        x=x + _BAR_WIDTH / 2,
                        y=top - 4 if ratio >= 1 else bottom + 13,
                    ),
                ]
            x += _BAR_PITCH
        x += padding
        middle = (left + x - _BAR_PITCH + _BAR_WIDTH) / 2
        shapes += [
            _text(run.models[model].title, x=middle, y=foot + 34, size=13),
            _text(f"{run.host} {run.host_version}, {run.gpu}", x=middle, y=foot + 50, size=11),
        ]
        x += _GROUP_GAP
    for index, case in enumerate(cases):
        left = _MARGIN + index * _LEGEND_PITCH
        shapes += [
            _box(x=left, y=foot + 68, width=12, height=12, colour=colours[case]),
            _text(case, x=left + 17, y=foot + 78, anchor="start"),
        ]
    width, height = max(x - _GROUP_GAP + _MARGIN, _LEAST_WIDTH), foot + 96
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
            _box(x=_MARGIN / 2, y=y_of(1.0), width=width - _MARGIN, height=1, colour="black"),
            "</svg>\n",
        ]
    )
