"""Print the results that sglang_engine.py saved."""

import argparse
import json
import lzma
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

from timeline import typical_layer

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


def render(results: dict[str, Any], kernels: bool = False) -> str:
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
        for variant, run in runs.items() if kernels else ():
            for case, trace in run["traces"].items():
                lines += ["", f"{backend}, {variant}, {case}: wait, length, kernel"]
                lines += [
                    f"{k.wait:7.1f}{k.length:8.1f}  {k.name[:90]}" for k in typical_layer(trace)
                ]
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--kernels", action="store_true", help="also list each layer's kernels")
    given = parser.parse_args()
    print(render(json.loads(lzma.decompress(given.results.read_bytes())), given.kernels))
