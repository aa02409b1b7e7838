"""From a description of a loaded model to that model with its proven hooks in place."""

import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from mlafuse.errors import StartupError
from mlafuse.fusions import Fusion
from mlafuse.model.layer import Layer
from mlafuse.model.obstacles import Obstacle
from mlafuse.plan import Launch, MoeChoice, Plan, decide
from mlafuse.plan.report import summary
from mlafuse.prove import proof, ranks
from mlafuse.prove.backend import Selection
from mlafuse.runtime import backends, library
from mlafuse.settings import Settings


def fuse(
    layers: Sequence[Layer],
    launch: Launch,
    hooks: proof.Hooks,
    *,
    changed: Sequence[Obstacle],
    moe: MoeChoice | None,
    settings: Settings,
    device: torch.device,
    log: logging.Logger,
    groups: Sequence[Any],
    may_fuse_nothing: bool = False,
) -> Plan:
    """Decide, prove and apply. `changed` has the host's seams that differ from their fingerprints.

    Every rank of the process groups `groups` must call this, and all stand the same fusions down.
    """
    started, gpu = time.perf_counter(), library.gpu_of(device)

    def decided(obstacles: Sequence[Obstacle]) -> Plan:
        impeded = replace(launch, obstacles=(*launch.obstacles, *obstacles))
        return decide(layers, gpu, impeded, settings, backends.installed_kernels(), moe)

    possible = decided(()).enabled
    unknown = []
    for seam, place in ranks.gather(
        (seam for seam in changed if seam.fusions & possible), groups
    ).items():
        if settings.strict:
            raise StartupError(f"MLAFUSE_STRICT=1, and {place}{seam.reason}")
        names = ", ".join(fusion for fusion in Fusion if fusion in seam.fusions & possible)
        log.warning("mlafuse stands %s down: %s%s", names or "fusions", place, seam.reason)
        unknown.append(Obstacle(place + seam.reason, seam.fusions))
    selection = Selection(settings, device, log, groups)
    stranded = selection.settle(lambda more: decided([*unknown, *more]))
    plan = proof.prove_and_apply(
        lambda misses: decided([*unknown, *stranded, *misses]),
        hooks,
        device,
        strict=settings.strict,
        log=log,
        groups=groups,
    )
    others = {op: backend for op, backend in selection.chosen().items() if backend != plan.backend}
    plan = replace(plan, fallbacks=others)
    asked_for_nothing = may_fuse_nothing or settings.disable >= frozenset(Fusion)
    if settings.strict and not (plan.fuses_anything or asked_for_nothing):
        raise StartupError(f"MLAFUSE_STRICT=1, and nothing is fused.\n{summary(plan)}")
    if plan.enabled:
        log.info("mlafuse: the start-up checks took %.1f s", time.perf_counter() - started)
    return plan
