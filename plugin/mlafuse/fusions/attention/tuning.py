"""How a batch is split over the GPU. benchmarks/splits.py times other splits."""

from typing import NamedTuple

from mlafuse.formats import CacheLayout
from mlafuse.fusions.attention.limits import MAX_HEADS

# Widening FP8 keeps a block busy, so two share an SM where they fit, and one computes while the
# other is at a barrier. That doubles the partial results, which only a large batch can hide.
_PAIRED_COLUMNS, _PAIRED_FROM_TOKENS = 16, 8


class Split(NamedTuple):
    """csrc's Split. A tile is 32 rows of the cache."""

    blocks: int
    span: int
    min_tiles: int = 2  # A second tile costs less than another partial result.
    start_cost: int = 3  # A unit begins with dependent loads, and ends with its partial results.


def split(*, tokens: int, requests: int, heads: int, layout: CacheLayout, sms: int) -> Split:
    """For a batch whose lengths only the device knows."""
    span = min(MAX_HEADS // heads, -(-tokens // requests))
    paired = layout != CacheLayout.PLAIN and span * heads <= _PAIRED_COLUMNS
    return Split(blocks=sms * (2 if paired and tokens >= _PAIRED_FROM_TOKENS else 1), span=span)
