"""Finds the layers in a step by their repetition, whatever their kernels are called."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from whole_step.traces import Kernel, added_us


class SplitError(Exception):
    """The trace does not show where the layers or their parts lie."""


class Share(NamedTuple):
    """A kernel, and the time that it adds to its layer."""

    name: str
    added_us: float


def in_order(step: Sequence[Kernel]) -> list[Share]:
    """By programmatic dependent launch a kernel may start parts ahead, but it ends in its own."""
    step = sorted(step, key=lambda kernel: kernel.end_us)
    return list(map(Share, (kernel.name for kernel in step), added_us(step)))


def typical_layers(step: Sequence[Kernel]) -> list[list[Share]]:
    """Every sample of the commonest kind of layer. A sample is a cycle: it may start anywhere.

    The step is cut at each kernel's recurrences in turn. The right cut leaves most of the step in
    pieces that hold the same kernels, in any order, since those of two streams may swap.
    """
    shares = in_order(step)
    # Inductor numbers the copies of a kernel.
    names = [re.sub(r"^(triton_.*)_\d+$", r"\1", share.name) for share in shares]
    positions = defaultdict(list)
    for position, name in enumerate(names):
        positions[name].append(position)
    candidates = defaultdict(list)
    for name, cuts in positions.items():
        for begin, end in pairwise(cuts):
            candidates[name, *sorted(names[begin:end])].append(slice(begin, end))

    def coverage(pieces: list[slice]) -> int:
        return sum(piece.stop - piece.start for piece in pieces) if len(pieces) > 2 else 0

    best = max(candidates.values(), key=coverage, default=[])
    if 2 * coverage(best) <= len(step):
        raise SplitError("no repeated layer makes up most of the step")
    return [shares[piece] for piece in best]
