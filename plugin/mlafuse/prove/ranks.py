"""What the ranks of an engine tell each other at start-up, so that all reach the same plan."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, TypeVar

import torch

_Finding = TypeVar("_Finding", bound=Hashable)


def gather(own: Iterable[_Finding], groups: Sequence[Any]) -> dict[_Finding, str]:
    """Every rank's findings, each with words that say where it arose, unless that is everywhere.

    `groups` are CPU process groups along the engine's axes, such as tensor and then pipeline
    parallelism. Every rank must call this, and all get the same result.
    """
    several = [group for group in groups if group.size() > 1]
    if not several:
        return dict.fromkeys(own, "")
    by_rank = {torch.distributed.get_rank(): list(own)}
    for group in several:
        parts: list[Any] = [None] * group.size()
        torch.distributed.all_gather_object(parts, by_rank, group)
        by_rank = {rank: found for part in parts for rank, found in part.items()}
    places: dict[_Finding, str] = {}
    for rank, found in sorted(by_rank.items()):
        for finding in found:
            everywhere = all(finding in findings for findings in by_rank.values())
            places.setdefault(finding, "" if everywhere else f"on rank {rank}, ")
    return places
