"""Draw the README's chart from the block-FP8 rows of the manual's first table of figures."""

import argparse
import re
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

_DOCS = Path(__file__).parents[1] / "docs"
_BARS = {"vLLM, default": "0.6", "vLLM, opt-in fusions": "0.8", "mlafuse": "C0"}


def main() -> None:
    """Save the chart."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chart", type=Path, nargs="?", default=_DOCS / "prologue.svg")
    text = (_DOCS / "benchmarks.md").read_text()
    text = text[text.index("| Block FP8 |") : text.index("| Per-token FP8")]
    rows = re.findall(r"\| ((?:Decode|Prefill) [\d,]+) \| (\S+) \| (\S+) \| (\S+) \|", text)
    figure = Figure(figsize=(8, 2.8), layout="constrained")
    for panel, (step, *times) in zip(figure.subplots(1, len(rows)), rows, strict=True):
        bars = panel.bar(list(_BARS), list(map(float, times)), color=list(_BARS.values()))
        panel.bar_label(bars)
        panel.set(xlabel=step, xticks=[], yticks=[])
        panel.margins(y=0.12)
        panel.spines[["left", "top", "right"]].set_visible(False)
    figure.legend(bars, _BARS, loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle("One DeepSeek-V3 layer's prologue on an H100, in µs (block FP8, 1 of 8 shards)")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "mlafuse"}):
        figure.savefig(parser.parse_args().chart, metadata={"Date": None})


if __name__ == "__main__":
    main()
