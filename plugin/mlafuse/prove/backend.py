"""Before serving: gives each op the first back end whose kernels pass its trials on every rank."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from mlafuse.errors import StartupError
from mlafuse.model.obstacles import Obstacle
from mlafuse.plan import Plan
from mlafuse.plan.backends import backend_for, backend_refusal, candidates
from mlafuse.prove import ranks, trials
from mlafuse.runtime import backends, library
from mlafuse.runtime.op import Op
from mlafuse.runtime.trial import Trial
from mlafuse.settings import Backend, Settings

# Of every model in this process. They share an op's back end, so a successor must serve them all.
_asked: dict[Trial, None] = {}


class _Absence(NamedTuple):
    is_fault: bool  # rather than a back end that was never installed for this GPU
    reason: str


class _Miss(NamedTuple):
    op: str
    backend: Backend
    reason: str


@dataclass(frozen=True)
class Selection:
    """The choice of back ends for one model. Every rank of `groups` makes it together."""

    settings: Settings
    device: torch.device
    log: logging.Logger
    groups: Sequence[Any]

    def settle(self, planner: Callable[[Sequence[Obstacle]], Plan]) -> list[Obstacle]:
        """Try and choose. Returns an obstacle to each fusion that has an op without a back end."""
        if self.settings.backend == Backend.REFERENCE:
            return []
        self._pass_over_absent_backends()
        obstacles: list[Obstacle] = []
        passed: set[tuple[Trial, Backend]] = set()
        while True:
            wanted = trials.of_plan(planner(obstacles))
            _asked.update(dict.fromkeys(wanted))
            stranded = [
                Obstacle(self._refusal(trial.op), frozenset(fusions))
                for trial, fusions in wanted.items()
                if not self._backend(trial.op)
            ]
            if not (found := ranks.gather([*stranded, *self._misses(passed)], self.groups)):
                break
            obstacles += [finding for finding in found if isinstance(finding, Obstacle)]
            misses = {
                (finding.op, finding.backend): (finding, found[finding])
                for finding in found
                if isinstance(finding, _Miss)
            }
            for miss, place in misses.values():
                self._rule_out(miss, place)
        for op, backend in self.chosen().items():
            backends.use(backend, op, self.device)
        return obstacles

    def chosen(self) -> dict[str, Backend]:
        """The back end of each op that has been tried and still has one."""
        ops = {trial.op.name: self._backend(trial.op) for trial in _asked}
        return {name: backend for name, backend in ops.items() if backend}

    def _backend(self, op: Op) -> Backend | None:
        gpu, kernels = library.gpu_of(self.device), backends.installed_kernels(op.name)
        backend = backend_for(gpu, self.settings.backend, kernels)
        return None if backend == Backend.TRITON and not op.triton else backend

    def _refusal(self, op: Op) -> str:
        gpu, kernels = library.gpu_of(self.device), backends.installed_kernels(op.name)
        return (
            backend_refusal(gpu, self.settings.backend, kernels)
            or f"{backend_refusal(gpu, Backend.NATIVE, kernels)}; {op.name} has no Triton kernel"
        )

    def _misses(self, passed: set[tuple[Trial, Backend]]) -> list[_Miss]:
        """The first trial that each op fails. The others are added to `passed`."""
        misses: dict[str, _Miss] = {}
        for trial in _asked:
            name, backend = trial.op.name, self._backend(trial.op)
            if not backend or name in misses or (trial, backend) in passed:
                continue
            if fault := trial.miss(backend, self.device):
                reason = f"the start-up check of {trial} in the {backend} back end {fault}"
                misses[name] = _Miss(name, backend, reason)
            else:
                passed.add((trial, backend))
        return list(misses.values())

    def _rule_out(self, miss: _Miss, place: str) -> None:
        reason = place + miss.reason
        if self.settings.strict:
            raise StartupError(f"MLAFUSE_STRICT=1, and {reason}")
        backends.rule_out(miss.backend, reason, op=miss.op)
        self.log.warning("mlafuse drops the %s kernels of %s: %s", miss.backend, miss.op, reason)

    def _pass_over_absent_backends(self) -> None:
        """A back end that one rank lacks, or cannot load, is out on all of them."""
        gpu, asked = library.gpu_of(self.device), self.settings.backend
        for backend in candidates(asked):
            against = backend_refusal(gpu, backend, backends.installed_kernels())
            broken = backend == Backend.NATIVE and against == library.load_failure()
            own = [_Absence(is_fault=broken, reason=against)] if against else []
            if not (absences := ranks.gather(own, self.groups)):
                return
            worst = max(absences, key=lambda absence: absence.is_fault)
            reason = absences[worst] + worst.reason
            if worst.is_fault and self.settings.strict:
                raise StartupError(f"MLAFUSE_STRICT=1, and {reason}")
            if worst.is_fault or not against:
                backends.rule_out(backend, against or reason)
            successor = backend_for(gpu, asked, backends.installed_kernels())
            outcome = f"moves on to its {successor} kernels" if successor else "stands down"
            if successor or worst.is_fault:  # Otherwise the plan says why.
                level = logging.WARNING if worst.is_fault else logging.INFO
                self.log.log(level, "mlafuse %s: %s", outcome, reason)
