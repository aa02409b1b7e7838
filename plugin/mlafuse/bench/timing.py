"""Times calls in a CUDA graph, with nothing of theirs in the L2 cache."""

import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch

_REPLAYS = 11
_WARM_UPS = 8  # From a graph's seventh launch, overlapping kernels can take 0.3 µs longer each.
_FLUSH_BYTES = 1 << 29  # twice MI300X's last-level cache


class Time(NamedTuple):
    """The median of the replays and half their interquartile range, in microseconds a call."""

    median: float
    spread: float


def time_calls(calls: Sequence[Callable[[], object]]) -> Time:
    """`calls` do the same work on different memory. Each runs once beforehand.

    The first is not timed. It leaves as much in the cache to be written back as the last does.
    """
    for call in calls:
        call()
    flush = torch.empty(_FLUSH_BYTES // 4, device="cuda")
    lead, graph = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(lead):
        calls[0]()
    with torch.cuda.graph(graph):
        results = [call() for call in calls[1:]]  # held, so that no two share their output's memory
    laps = []
    for _ in range(_WARM_UPS + _REPLAYS):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        flush.sum()  # Reading leaves nothing to write back, and lets the CPU get ahead.
        lead.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        laps.append(1e3 * start.elapsed_time(end) / len(results))
    low, median, high = statistics.quantiles(laps[_WARM_UPS:])
    return Time(median, (high - low) / 2)


def copy_bandwidth() -> float:
    """Gigabytes a second, read and written together."""
    source = torch.randn(_FLUSH_BYTES // 4, device="cuda")
    target = torch.empty_like(source)
    # Inside a graph `copy_` goes to the slower copy engines, so a kernel gets its chance too.
    copies = partial(target.copy_, source), partial(torch.neg, source, out=target)
    return 2 * source.nbytes / min(time_calls([copy] * 4).median for copy in copies) / 1e3
