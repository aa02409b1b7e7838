"""Before serving: finds the first back end whose kernels pass their trials on every rank."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from mlafuse.errors import StartupError
from mlafuse.ops import backends, library
from mlafuse.plan import Kernels, Plan
from mlafuse.plan.backends import backend_refusal, candidates
from mlafuse.prove import ranks, trials
from mlafuse.settings import Backend, Settings

# Of every model in this process: they share a back end, so one that takes over must serve them all.
_asked: dict[trials.Trial, None] = {}


class _Objection(NamedTuple):
    is_fault: bool  # rather than a back end that was never installed for this GPU
    reason: str


def choose_backend(
    planner: Callable[[Kernels], Plan],
    settings: Settings,
    device: torch.device,
    log: logging.Logger,
    groups: Sequence[Any],
) -> None:
    """Rule out the back ends that fail on any rank, and send the ops on `device` to the next."""
    gpu = library.gpu_of(device)
    for backend in () if settings.backend == Backend.REFERENCE else candidates(settings.backend):
        kernels = backends.installed_kernels()
        if against := backend_refusal(gpu, backend, kernels):
            broken = backend == Backend.NATIVE and against == library.load_failure()
            own = [_Objection(broken, against)]
        else:
            miss = first_miss(planner(kernels), device)
            own = [_Objection(True, miss)] if miss else []
        if not (objections := ranks.gather(own, groups)):
            break
        weightiest = max(objections, key=lambda each: each.is_fault)
        reason = objections[weightiest] + weightiest.reason
        if weightiest.is_fault and settings.strict:
            raise StartupError(f"MLAFUSE_STRICT=1, and {reason}")
        if not against:
            backends.rule_out(backend, reason)
        successor = planner(backends.installed_kernels()).backend
        outcome = f"moves on to its {successor} kernels" if successor else "stands down"
        level = logging.WARNING if weightiest.is_fault else logging.INFO
        if successor or weightiest.is_fault:  # otherwise the plan says why
            log.log(level, "mlafuse %s: %s", outcome, reason)
    if (chosen := planner(backends.installed_kernels()).backend) and _asked:
        backends.use(chosen, device)


def first_miss(plan: Plan, device: torch.device) -> str | None:
    """Which kernel of the plan's back end disagrees with the reference, and by how much."""
    assert plan.backend
    _asked.update(dict.fromkeys(trials.of_plan(plan)))
    for trial in _asked:
        if miss := trial.miss(plan.backend, device):
            return f"the start-up check of {trial} in the {plan.backend} back end {miss}"
    return None
