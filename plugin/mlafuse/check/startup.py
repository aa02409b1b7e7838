"""Before serving: finds the first back end whose kernels pass their trials on every rank."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from mlafuse.check import trials
from mlafuse.errors import StartupError
from mlafuse.ops import backends, library
from mlafuse.plan import Launch, Layer, MoeChoice, Plan, decide
from mlafuse.plan.guards import backend_refusal, candidates
from mlafuse.plan.summary import summary
from mlafuse.settings import Backend, Settings

# Of every model in this process: they share a back end, so one that takes over must serve them all.
_asked: dict[trials.Trial, None] = {}


class _Objection(NamedTuple):
    is_fault: bool  # rather than a back end that was never installed for this GPU
    reason: str


def proven_plan(
    layers: Sequence[Layer],
    launch: Launch,
    settings: Settings,
    device: torch.device,
    moe: MoeChoice | None,
    log: logging.Logger,
    group: Any = None,
) -> Plan:
    """The plan for `device`, whose ops from now on go to the back end that it names.

    Every rank of the process group `group` must call this, and all get the same back end.
    """
    gpu = library.gpu_of(device)
    planner = partial(decide, layers, gpu, launch, settings, moe=moe)
    for backend in () if settings.backend == Backend.REFERENCE else candidates(settings.backend):
        kernels = backends.installed_kernels()
        if against := backend_refusal(gpu, backend, kernels):
            broken = backend == Backend.NATIVE and against == library.load_failure()
            own: _Objection | None = _Objection(broken, against)
        else:
            miss = first_miss(planner(kernels), device)
            own = _Objection(True, miss) if miss else None
        if not (objection := _of_any_rank(own, group)):
            break
        if objection.is_fault and settings.strict:
            raise StartupError(f"MLAFUSE_STRICT=1, and {objection.reason}")
        if not against:
            backends.rule_out(backend, objection.reason)
        successor = planner(backends.installed_kernels()).backend
        outcome = f"moves on to its {successor} kernels" if successor else "stands down"
        level = logging.WARNING if objection.is_fault else logging.INFO
        if successor or objection.is_fault:  # otherwise the plan says why
            log.log(level, "mlafuse %s: %s", outcome, objection.reason)
    plan = planner(backends.installed_kernels())
    if settings.strict and not plan.fuses_anything:
        raise StartupError(f"MLAFUSE_STRICT=1, and nothing is fused.\n{summary(plan)}")
    if plan.backend and _asked:
        backends.use(plan.backend, device)
    return plan


def first_miss(plan: Plan, device: torch.device) -> str | None:
    """Which kernel of the plan's back end disagrees with the reference, and by how much."""
    assert plan.backend
    _asked.update(dict.fromkeys(trials.of_plan(plan)))
    for trial in _asked:
        if miss := trial.miss(plan.backend, device):
            return f"the start-up check of {trial} in the {plan.backend} back end {miss}"
    return None


def _of_any_rank(own: _Objection | None, group: Any) -> _Objection | None:
    """The weightiest objection of any rank. Fused and unfused ones might differ in a collective."""
    if group is None or group.size() == 1:
        return own
    everyone: list[Any] = [None] * group.size()
    torch.distributed.all_gather_object(everyone, own, group)
    objections = [
        each._replace(reason=f"on rank {rank}, {each.reason}")
        for rank, each in enumerate(everyone)
        if each
    ]
    if len(set(everyone)) == 1:
        return own
    return max(objections, key=lambda each: each.is_fault, default=None)
