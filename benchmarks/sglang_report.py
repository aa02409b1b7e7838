"""Tables of what sglang_engine.py measures."""

import re
import statistics
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

BF16_CACHE = "stock with a BF16 cache"
_Trace = list[tuple[str, float, float]]
_ACTIVATION = re.compile("silu|act_and_mul")
_NORM = re.compile("RMSNorm|norm_quant")
_ATTENTION = re.compile("FlashAttnFwd|flash_fwd|BatchMLA|PrefillWithKVCache|sparse_attn")


def spans(trace: _Trace) -> dict[str, float]:
    """Median microseconds from the input norm to attention's start and end, gaps included.

    SGLang runs kernels on two streams, so like layers are found by their kernels in any order. A
    kernel that starts early, to wait for the one before it, counts from that one's end.
    """
    cuts = [i for i, (name, _, _) in enumerate(trace) if _ACTIVATION.search(name)]
    runs = defaultdict(list)
    for begin, end in pairwise(cuts):
        runs[tuple(sorted(name for name, _, _ in trace[begin:end]))].append(trace[begin:end])
    samples = []
    for layer in max(runs.values(), key=len):
        norm = next(i for i, (name, _, _) in enumerate(layer) if _NORM.search(name))
        attention = [i for i, (name, _, _) in enumerate(layer) if _ATTENTION.search(name)]
        origin, start = (
            max(layer[i][1], *(end for _, _, end in layer[:i])) for i in (norm, attention[0])
        )
        samples.append((start - origin, layer[attention[-1]][2] - origin))
    prologue, whole = map(statistics.median, zip(*samples, strict=True))
    return {"prologue": prologue, "to the end of attention": whole}


def _figures(run: dict[str, Any]) -> Iterator[tuple[tuple[str, str], float]]:
    for case, trace in run["traces"].items():
        yield from (((name, case), time) for name, time in spans(trace).items())
        if run["steps"]:
            yield ("whole step", case), statistics.median(each[case] for each in run["steps"])


def render(results: dict[str, Any]) -> str:
    """Markdown tables. Times are microseconds; the ratio is stock over mlafuse."""
    lines = [results["machine"]]
    for backend, runs in results["runs"].items():
        if missing := {"stock", "mlafuse"} - runs.keys():
            lines += ["", f"{backend}: not measured: {', '.join(sorted(missing))}"]
            continue
        columns = {variant: dict(_figures(run)) for variant, run in runs.items()}
        lines += [
            "",
            f"| {backend} | | {' | '.join(runs)} | ratio |",
            "|---" * (len(runs) + 3) + "|",
        ]
        for row in sorted(columns["stock"]):
            cells = [*row, *(f"{each[row]:.1f}" for each in columns.values())]
            ratio = columns["stock"][row] / columns["mlafuse"][row]
            lines.append(f"| {' | '.join(cells)} | {ratio:.2f} |")
    return "\n".join(lines)
