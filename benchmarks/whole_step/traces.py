"""A profiler's trace as a list of kernels, and what can be read from it without their names."""

import gzip
import json
import statistics
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from whole_step import gpu

_NAME_LENGTH = 200
# More kernels than a step has.
_KEPT_WITHOUT_A_STEP = 6000


class Kernel(NamedTuple):
    """One launch, or one copy, on the GPU."""

    name: str
    start_us: float
    duration_us: float
    stream: int

    @property
    def end_us(self) -> float:
        return self.start_us + self.duration_us


def read_trace(file: Path, *, categories: Collection[str]) -> list[Kernel]:
    """The events of these categories in a Chrome trace, in the order of their starts."""
    data = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
    kernels = [
        Kernel(event["name"][:_NAME_LENGTH], event["ts"], event["dur"], event["tid"])
        for event in json.loads(data.decode(errors="replace"), strict=False)["traceEvents"]
        if event.get("cat") in categories
    ]
    if not kernels:
        raise ValueError("the profiler recorded no kernel")
    return _from_zero(sorted(kernels, key=lambda kernel: kernel.start_us))


def _from_zero(kernels: Sequence[Kernel]) -> list[Kernel]:
    origin = kernels[0].start_us
    return [kernel._replace(start_us=round(kernel.start_us - origin, 3)) for kernel in kernels]


def busy_ms(kernels: Sequence[Kernel]) -> float:
    """The time during which at least one kernel runs."""
    busy = clock = 0.0
    for kernel in kernels:
        busy += max(0.0, kernel.end_us - max(clock, kernel.start_us))
        clock = max(clock, kernel.end_us)
    return busy / 1e3


def before_marks(kernels: Sequence[Kernel]) -> list[Sequence[Kernel]]:
    """For each `gpu.mark`, the kernels since the one before it."""
    marks = [position for position, kernel in enumerate(kernels) if gpu.is_mark(kernel.name)]
    return [kernels[before + 1 : mark] for before, mark in pairwise([-1, *marks])]


def added_us(kernels: Sequence[Kernel]) -> list[float]:
    """How far each kernel moves the clock, the idle time before it included.

    A kernel that overlaps earlier ones, on another stream or by programmatic dependent launch,
    counts only from their end. The figures therefore add up to the time that passes.
    """
    added, clock = [], kernels[0].start_us
    for kernel in kernels:
        added.append(max(0.0, kernel.end_us - clock))
        clock = max(clock, kernel.end_us)
    return added


def last_step(kernels: Sequence[Kernel], *, layers: int) -> list[Kernel]:
    """One step's worth of kernels from the end of a trace of several equal steps.

    A kernel that runs once a step, such as the embedding or the sampler, recurs at a distance far
    greater than a layer's. If there is none, the trace's tail is returned.
    """
    positions = defaultdict(list)
    for position, kernel in enumerate(kernels):
        positions[kernel.name].append(position)
    recurrences = [range(at[-2] + 1, at[-1] + 1) for at in positions.values() if len(at) > 1]
    steps = [span for span in recurrences if len(span) > 4 * layers]
    if not steps:
        return _from_zero(kernels[-_KEPT_WITHOUT_A_STEP:])
    length = statistics.mode(map(len, steps))
    end = max(span.stop for span in steps if len(span) == length)
    return _from_zero(kernels[end - length : end])
