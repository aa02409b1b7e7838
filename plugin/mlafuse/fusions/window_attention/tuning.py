"""How a batch is split over the GPU. No other choices have been timed."""

from typing import NamedTuple

_TILE_HEADS = 8
# A block has an SM to itself, and a cluster's SMs lie in one GPC. Those have 16 or 18 SMs, or fewer
# where some are disabled, so large clusters leave some idle. This is the share of the SMs that
# clusters of each size can count on.
_USABLE_SMS = {8: 0.85, 4: 0.9, 2: 1.0}


class Split(NamedTuple):
    """csrc's window::Split: the tiles of 8 heads that a cluster takes, and its blocks."""

    head_tiles: int
    blocks: int


def split(*, tokens: int, heads: int, sms: int) -> Split:
    """The widest spread that runs in one wave, for a batch whose lengths only the device knows.

    Widening FP8 is most of a block's work, and does not grow with its heads. So more blocks to a
    cluster come before fewer heads to it.
    """
    most_tiles = 1 if heads <= _TILE_HEADS else 2
    for blocks, usable in _USABLE_SMS.items():
        for head_tiles in range(1, most_tiles + 1):
            if tokens * -(-heads // (head_tiles * _TILE_HEADS)) * blocks <= usable * sms:
                return Split(head_tiles=head_tiles, blocks=blocks)
    return Split(head_tiles=most_tiles, blocks=min(_USABLE_SMS))
