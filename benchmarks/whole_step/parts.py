"""Gives each kernel of a layer to one of its parts, by the order in which the parts must run.

The prologue opens with the input norm. Scoring and selection lie inside it. Attention follows,
then W_UV and o_proj, and the experts open with the next norm. Most kernels are placed by lying
between such landmarks. Where that leaves a doubt, nothing is split.
"""

from collections.abc import Collection, Sequence
from enum import StrEnum
from itertools import groupby

from whole_step.periods import SplitError
from whole_step.roles import Role, role_of


class Part(StrEnum):
    HYPER_CONNECTIONS = "Hyper-connections"
    PROLOGUE = "Prologue"
    SCORING = "Scoring, selection"
    ATTENTION = "Attention"
    OUTPUT = "W_UV, o_proj"
    EXPERTS = "Norm, router, experts"


_EXPERTS = (Role.EXPERTS, Role.EXPERTS_AND_NORM)
_DECLARED = {
    Role.PROLOGUE: Part.PROLOGUE,
    Role.SCORING: Part.SCORING,
    Role.ATTENTION: Part.ATTENTION,
    Role.OUTPUT: Part.OUTPUT,
    Role.EXPERTS: Part.EXPERTS,
    Role.EXPERTS_AND_NORM: Part.EXPERTS,
}


def assign(
    names: Sequence[str],
    *,
    sparse: bool,
    stock_names: Collection[str],
    stock_output_launches: Collection[int],
) -> list[Part]:
    """The part of each kernel in a layer's cycle. Raises SplitError, with the reason.

    The last two arguments describe the same model's layer without the plugin.
    """
    roles = [role_of(name, stock_names=stock_names) for name in names]
    inferred = _name_the_replaced_part(roles, sparse=sparse)
    first = _first_of_attention(roles)
    names, roles = [*names[first:], *names[:first]], roles[first:] + roles[:first]
    parts = _in_order(roles)
    _check(names, roles, parts)
    # New kernels that were placed by elimination may also do work of their neighbour. That is
    # ruled out if it has stock's launches, and is plain to see if attention has left it none.
    output_launches = parts.count(Part.OUTPUT)
    absorbed = inferred == Role.ATTENTION and not output_launches
    if inferred and not absorbed and output_launches not in stock_output_launches:
        raise SplitError(f"new kernels replace the {inferred.name.lower()}, and perhaps more")
    return parts[len(parts) - first :] + parts[: len(parts) - first]


def _where(roles: Sequence[Role], *wanted: Role) -> list[int]:
    return [position for position, role in enumerate(roles) if role in wanted]


def _name_the_replaced_part(roles: list[Role], *, sparse: bool) -> Role | None:
    """If one part has no landmark and the new kernels run in one stretch, they are that part."""
    needed = [(Role.ATTENTION,), _EXPERTS, *([(Role.SCORING,)] if sparse else [])]
    missing = [kinds[0] for kinds in needed if not _where(roles, *kinds)]
    if not missing:
        return None
    new = _where(roles, Role.NEW)
    stretches = sum(roles[position - 1] != Role.NEW for position in new)
    if len(missing) > 1 or stretches != 1:
        lost = " or the ".join(role.name.lower() for role in missing)
        raise SplitError(f"no kernel can be identified as the {lost}")
    for position in new:
        roles[position] = missing[0]
    return missing[0]


def _first_of_attention(roles: Sequence[Role]) -> int:
    experts = _where(roles, *_EXPERTS)[0]
    return min(_where(roles, Role.ATTENTION), key=lambda at: (at - experts) % len(roles))


def _in_order(roles: Sequence[Role]) -> list[Part]:
    """The parts of a cycle that starts with attention."""
    experts = _where(roles, *_EXPERTS)
    output_start = _where(roles[: experts[0]], Role.ATTENTION)[-1] + 1

    norms = _where(roles[: experts[0]], Role.NORM)
    if norms and (norms[0] < output_start or norms[-1] - norms[0] >= len(norms)):
        raise SplitError("several norms lie between attention and the experts")
    experts_start = norms[0] if norms else experts[0]

    if roles[experts[-1]] == Role.EXPERTS_AND_NORM and experts[-1] != experts_start:
        prologue_start = experts[-1] + 1
    elif openers := [at for at in _where(roles, Role.NORM, Role.PROLOGUE) if at > experts[-1]]:
        prologue_start = openers[0]
    else:
        raise SplitError("no input norm follows the experts")

    parts = [Part.ATTENTION] * output_start
    parts += [Part.OUTPUT] * (experts_start - output_start)
    parts += [Part.EXPERTS] * (prologue_start - experts_start)
    parts += [Part.PROLOGUE] * (len(roles) - prologue_start)
    scoring = [at for at in _where(roles, Role.SCORING) if at >= prologue_start]
    if scoring:
        # The prologue's kernels may run among these on another stream, and keep their part.
        last = _where(roles, Role.SCORING, Role.TOP_K)[-1]
        for at in range(scoring[0], last + 1):
            if roles[at] not in (Role.PROLOGUE, Role.NORM):
                parts[at] = Part.SCORING
    return parts


def _check(names: Sequence[str], roles: Sequence[Role], parts: Sequence[Part]) -> None:
    for name, role, part in zip(names, roles, parts, strict=True):
        if _DECLARED.get(role, part) != part:
            raise SplitError(f"{name[:60]} runs outside its part")
    if Part.PROLOGUE not in parts:
        raise SplitError("no kernel is left for the prologue")
    # A new kernel at a border could belong to either side, unless a norm opens the next part.
    for _, group in groupby(range(len(parts)), key=parts.__getitem__):
        start = next(group)
        if roles[start] == Role.NORM:
            continue
        for at in (start - 1, start):
            if roles[at] == Role.NEW:
                raise SplitError(f"{names[at][:60]} lies between two parts, and names neither")
