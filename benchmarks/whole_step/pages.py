"""The parts of the manual that are made from the raw results."""

from pathlib import Path

from whole_step import chart, ratios, results, tables
from whole_step.results import Run

_CHART = "whole-step.svg"


def recorded_runs(root: Path) -> list[Run]:
    """The runs that the repository at `root` keeps: by host, and then by their files' names."""
    files = sorted((root / "benchmarks/results").glob("*.json"))
    return sorted(map(results.load, files), key=lambda run: run.host, reverse=True)


def _rewrite(page: Path, regions: dict[str, str]) -> str:
    text = page.read_text()
    for region, content in regions.items():
        opening, closing = f"<!-- {region}: begin -->", f"<!-- {region}: end -->"
        before, _, rest = text.partition(opening)
        _, found, after = rest.partition(closing)
        if not found:
            raise ValueError(f"{page.name} needs a line {opening} and then a line {closing}")
        text = f"{before}{opening}\n\n{content}\n\n{closing}{after}"
    return text


def render(root: Path) -> dict[Path, str]:
    """What each file should hold, given the recorded runs."""
    runs = recorded_runs(root)
    regions = {
        root / "README.md": {"whole-step headline": tables.headline(runs, chart=f"docs/{_CHART}")},
        root / "docs/benchmarks.md": {
            "whole-step headline": tables.headline(runs, chart=_CHART),
            "whole-step prefill": tables.prefill_headline(runs),
            "whole-step details": tables.details(runs),
        },
    }
    files = {page: _rewrite(page, contents) for page, contents in regions.items()}
    if ratios.headlines(runs):
        files[root / "docs" / _CHART] = chart.draw(runs)
    return files
