"""Finds a layer's prologue among the GPU kernels of a trace."""

import re
import statistics
from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

_ACTIVATION = re.compile("silu|act_and_mul")
# Inductor names its kernels after the ops around them, and FlashInfer's quantiser after its GEMM.
_GEMM = re.compile("^(?!triton_|.*scale_1x128).*(gemm|nvjet|splitKreduce|cutlass::device_kernel)")
_ATTENTION = re.compile("flash_fwd|flash::|FlashAttn|flash_mla|sparse_attn_fwd")


class Kernel(NamedTuple):
    """Microseconds that a kernel adds to a layer. `wait` is the idle time before it."""

    name: str
    wait: float
    length: float


def typical_layer(trace: list[tuple[str, float, float]]) -> list[Kernel]:
    """Medians for the commonest run of kernels from an input norm up to attention.

    A kernel that starts early, to wait for the one before it, counts from that one's end.
    """
    kernels, clock = [], 0.0
    for name, start, end in trace:
        kernels.append(Kernel(name, max(start - clock, 0), max(end - max(start, clock), 0)))
        clock = max(clock, end)
    cuts = [i for i, each in enumerate(kernels) if _ACTIVATION.search(each.name)]
    runs = defaultdict(list)
    for begin, end in pairwise(cuts):
        runs[tuple(each.name for each in kernels[begin:end])].append(kernels[begin:end])
    names, samples = max(runs.items(), key=lambda item: len(item[1]))
    # The input norm follows the previous layer's down projection.
    first = _find(names, _GEMM, 1)
    while _GEMM.search(names[first]):
        first += 1
    return [
        Kernel(
            names[i],
            statistics.median(sample[i].wait for sample in samples),
            statistics.median(sample[i].length for sample in samples),
        )
        for i in range(first, _find(names, _ATTENTION, first) + 1)
    ]


def _find(names: tuple[str, ...], kind: re.Pattern[str], start: int) -> int:
    return next(i for i in range(start, len(names)) if kind.search(names[i]))


def spans(layer: list[Kernel], with_waits: bool) -> dict[str, float]:
    """Microseconds up to attention, the same after the first kernel, and up to the first GEMM.

    Outside CUDA graphs the waits are the CPU's, so they are left out.
    """

    def span(begin: int, end: int) -> float:
        waits = sum(each.wait for each in layer[begin + 1 : end + 1]) if with_waits else 0
        return waits + sum(each.length for each in layer[begin:end])

    attention = len(layer) - 1
    projection = next((i for i, each in enumerate(layer) if _GEMM.search(each.name)), attention)
    return {
        "prologue": span(0, attention),
        "after the norm": span(1, attention),
        "norm + quant": span(0, projection),
    }
