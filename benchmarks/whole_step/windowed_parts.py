"""Finds DeepSeek-V4's layers and their parts by landmarks, as its layers differ in kind.

A hyper-connection opens each half of a layer. The first half is the prologue, scoring and
selection if the layer has an indexer, attention and the output projections. The second is the
experts. A hyper-connection's own kernels may also end inside a half, on another stream.
"""

from collections.abc import Sequence
from itertools import groupby, pairwise

from whole_step.parts import Part
from whole_step.periods import Share, SplitError
from whole_step.roles import Role, role_of

_EXPERTS = (Role.EXPERTS, Role.EXPERTS_AND_NORM)


def split_layers(step: Sequence[Share]) -> list[list[tuple[Part, Share]]]:
    """Each whole layer of a step, with the part of each kernel. Raises SplitError."""
    roles = [role_of(share.name, stock_names=()) for share in step]
    # A half ends at the first hyper-connection after its last landmark.
    ends = [
        (is_experts, _next_opening(roles, after=last))
        for is_experts, last in _last_landmarks(roles)
    ]
    layers = []
    for (_, begin), (is_experts, middle), (_, end) in zip(ends, ends[1:], ends[2:], strict=False):
        if not is_experts and begin < middle < end < len(step):
            parts = _first_half(roles[begin:middle]) + [Part.EXPERTS] * (end - middle)
            layers.append(
                [
                    (Part.HYPER_CONNECTIONS if role == Role.HYPER_CONNECTION else part, share)
                    for role, part, share in zip(
                        roles[begin:end], parts, step[begin:end], strict=True
                    )
                ]
            )
    if 2 * sum(map(len, layers)) <= len(step):
        raise SplitError("hyper-connections, attention and experts do not take turns")
    return layers


def _last_landmarks(roles: Sequence[Role]) -> list[tuple[bool, int]]:
    """For each half in turn, whether it is the experts, and where its last landmark is."""
    landmarks = [at for at, role in enumerate(roles) if role in (Role.ATTENTION, *_EXPERTS)]
    halves = groupby(landmarks, key=lambda at: roles[at] in _EXPERTS)
    return [(is_experts, max(half)) for is_experts, half in halves]


def _next_opening(roles: Sequence[Role], *, after: int) -> int:
    later = range(after, len(roles))
    return next((at for at in later if roles[at] == Role.HYPER_CONNECTION), len(roles))


def _first_half(roles: Sequence[Role]) -> list[Part]:
    attention = [at for at, role in enumerate(roles) if role == Role.ATTENTION]
    if not attention:
        raise SplitError("no hyper-connection lies between the experts and attention")
    scoring = roles.index(Role.SCORING) if Role.SCORING in roles[: attention[0]] else attention[0]
    borders = 0, scoring, attention[0], attention[-1] + 1, len(roles)
    parts = Part.PROLOGUE, Part.SCORING, Part.ATTENTION, Part.OUTPUT
    # SGLang scores on a stream of its own, so kernels of the prologue may end during selection.
    return [
        Part.PROLOGUE if part == Part.SCORING and roles[at] == Role.PROLOGUE else part
        for part, span in zip(parts, pairwise(borders), strict=True)
        for at in range(*span)
    ]
