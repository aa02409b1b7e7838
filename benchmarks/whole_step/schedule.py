"""Has engines prepare side by side, and measures them one at a time with the others stopped.

An engine's usual decode cases and its prefills are timed as soon as it is ready. Its other figures
wait until no engine is preparing, or until only the time that is needed is left. Long contexts and
a layer's kernels are given up whenever they would take time that any engine needs for the rest.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from whole_step import gpu
from whole_step.cases import Case
from whole_step.driver import Job
from whole_step.launches import Host
from whole_step.process import EngineError, EngineProcess
from whole_step.recorder import Recorder
from whole_step.results import Run
from whole_step.tasks import Stage, Task, tasks_of, with_preparations

_TOO_LATE = "not done before the deadline"
_POLL_S = 0.1
_DRAIN_S = 4.0
_MOST_RESTARTS = 2
_MOST_FAR_PREFILLS = 4  # at once, as their scratch memory must fit beside all the engines
_MARGIN = 1.2  # on the time that is kept before the deadline


@dataclass(frozen=True)
class Limits:
    """How many engines share the GPU, when they may be measured, and how long things may take."""

    at_once: int = 12
    deadline_s: float = 3600.0
    # An engine that takes longer to start, or over one measurement, has hung.
    start_s: float = 900.0
    answer_s: float = 40.0
    wait_for: Path | None = None  # Nothing is measured until this file exists.
    without: frozenset[Stage] = frozenset()


@dataclass(eq=False)
class _Engine:
    """A job and what is left of it. If it is `preparing`, its first task is under way."""

    job: Job
    tasks: list[Task]
    process: EngineProcess | None = None
    preparing: bool = False
    restarts: int = 0
    timed_prefills: list[Task] = field(default_factory=list)

    @property
    def live(self) -> bool:
        return self.process is not None and not self.process.closed

    @property
    def running(self) -> EngineProcess:
        assert self.process
        return self.process


class Schedule:
    """One run. Engines start in the order given, as places on the GPU come free."""

    def __init__(
        self, *, host: Host, jobs: Sequence[Job], limits: Limits, out: Path, scratch: Path
    ) -> None:
        self._host, self._limits, self._scratch = host, limits, scratch
        self._ends_at = time.monotonic() + limits.deadline_s
        self._engines = [
            _Engine(job=job, tasks=tasks_of(job.rank, without=limits.without)) for job in jobs
        ]
        self._recorder = Recorder(host_title=host.title, jobs=jobs, out=out)
        self._quiet = False

    def run(self) -> Run:
        """Measure what the deadline allows."""
        try:
            self._launch()
            gpu.wait_until_idle(timeout=0.0)  # Its first call is slow, and now delays nothing.
            while self._left_s() > 0 and any(engine.tasks for engine in self._engines):
                self._collect()
                self._keep_time()
                if due := self._due():
                    self._measure(due)
                else:
                    self._prepare()
            self._record_the_rest()
        finally:
            processes = [engine.process for engine in self._engines if engine.process]
            for process in processes:
                process.kill()
            self._recorder.finish(processes)
            for process in processes:
                process.close()
        return self._recorder.run

    def _left_s(self) -> float:
        return self._ends_at - time.monotonic()

    def _unfinished(self) -> list[_Engine]:
        return [engine for engine in self._engines if engine.live and engine.tasks]

    def _queued(self) -> list[_Engine]:
        return [engine for engine in self._engines if not engine.live and engine.tasks]

    def _spare_s(self) -> float:
        """The time that is left beyond what all engines need for their indispensable tasks."""
        tasks = [task for engine in self._engines for task in engine.tasks]
        work_s = sum(task.allowance_s for task in tasks if not task.stage.dispensable)
        start_s = max(row.ready_s or 0.0 for row in self._recorder.run.rows)
        rounds = math.ceil(len(self._queued()) / self._limits.at_once)
        return self._left_s() - _MARGIN * work_s - rounds * start_s

    def _keep_time(self) -> None:
        """Give up the dispensable tasks whose turn has come, if there is no time to spare."""
        for engine in self._unfinished():
            while not engine.preparing and engine.tasks and engine.tasks[0].stage.dispensable:
                if self._spare_s() > engine.tasks[0].allowance_s:
                    break
                self._record_missing(engine, self._give_up(engine), reason=_TOO_LATE)

    def _launch(self) -> None:
        for engine in self._engines:
            if engine.live or not engine.tasks or self._left_s() <= 0:
                continue
            for finished in self._engines:
                if finished.live and not finished.tasks:
                    finished.running.close()
            if len(self._unfinished()) < self._limits.at_once:
                engine.process = EngineProcess(
                    engine.job,
                    driver=self._host.driver,
                    folder=self._scratch / engine.job.host / engine.job.name,
                    keep_log=engine.restarts > 0,
                )
                engine.preparing = True

    def _prepare(self) -> None:
        """Let every engine go on with the work that needs no quiet GPU, for a moment."""
        self._quiet = False
        self._launch()
        unfinished = self._unfinished()
        for engine in unfinished:
            engine.running.resume()
            stage = engine.tasks[0].stage
            far = sum(other.preparing and other.tasks[0].stage.prefills_far for other in unfinished)
            has_room = not stage.prefills_far or far < _MOST_FAR_PREFILLS
            if stage.prepares and has_room and not engine.preparing:
                self._ask(engine)
                engine.preparing = True
        time.sleep(_POLL_S)

    def _collect(self) -> None:
        """Take the answers of the engines that have finished preparing, or have hung."""
        for engine in self._unfinished():
            hung = time.monotonic() > engine.running.asked_at + self._limits.start_s
            if engine.preparing and (hung or engine.running.has_answered()):
                engine.preparing = False
                engine.running.resume()  # It may have answered just before it was stopped.
                self._take_answer(engine, timeout=0.0)

    def _due(self) -> list[_Engine]:
        """The engine to measure now, or those that load their profilers together."""
        unfinished = self._unfinished()
        ready = [engine for engine in unfinished if not engine.tasks[0].stage.prepares]
        if not ready or (self._limits.wait_for and not self._limits.wait_for.exists()):
            return []
        stage = min(engine.tasks[0].stage for engine in ready)
        # An engine that holds a place which another is waiting for does not wait for slow ones.
        patient = stage > Stage.CACHED_PREFILL and not self._queued() and self._spare_s() > 0
        if patient and len(ready) < len(unfinished):
            return []
        due = [engine for engine in ready if engine.tasks[0].stage == stage]
        return due if stage == Stage.PROFILER else due[:1]

    def _measure(self, engines: list[_Engine]) -> None:
        if not self._quiet:
            for engine in self._unfinished():
                if engine.preparing:
                    engine.running.pause()
            if not gpu.wait_until_idle(timeout=_DRAIN_S):
                print("The GPU seems to be busy, so the next figures may be too slow.", flush=True)
            self._quiet = True
        until = time.monotonic() + min(self._limits.answer_s, self._left_s())
        for engine in engines:
            self._ask(engine)
        for engine in engines:
            self._take_answer(engine, timeout=until - time.monotonic())

    def _ask(self, engine: _Engine) -> None:
        task = engine.tasks[0]
        if task.stage == Stage.BUSY_TIME:
            engine.running.ask(task.method, [timed.case for timed in engine.timed_prefills])
        else:
            engine.running.ask(task.method, *([task.case] if task.case else []))

    def _take_answer(self, engine: _Engine, *, timeout: float) -> None:
        task = engine.tasks[0]
        try:
            result = engine.running.answer(timeout=timeout)
        except EngineError as error:
            if self._left_s() > 0:
                self._recorder.failed(engine.job, what=task.title, reason=str(error))
                self._recover(engine)
        else:
            self._recorder.done(engine.running, engine.tasks.pop(0), result)
            if task.stage in (Stage.PREFILL, Stage.CACHED_PREFILL):
                engine.timed_prefills.append(task)

    def _give_up(self, engine: _Engine) -> list[Task]:
        """Remove and return an engine's first task, and those for which it is the rehearsal."""
        first = engine.tasks[0]
        lost = [task for task in engine.tasks if first in (task, task.rehearsal)]
        engine.tasks = [task for task in engine.tasks if task not in lost]
        return lost

    def _recover(self, engine: _Engine) -> None:
        """Give up an engine's first task. If that has broken it, start it again for the rest."""
        failed, *_ = self._give_up(engine)
        self._quiet = False
        if failed.stage == Stage.START:
            engine.running.close()
            engine.tasks.clear()
            return
        if not engine.tasks or self._still_decodes(engine):
            return
        engine.running.close()
        if engine.restarts == _MOST_RESTARTS:
            self._record_missing(engine, engine.tasks, reason="the engine broke again and again")
            engine.tasks.clear()
        else:
            engine.restarts += 1
            engine.tasks = with_preparations(engine.tasks, timed_prefills=engine.timed_prefills)

    def _still_decodes(self, engine: _Engine) -> bool:
        if not engine.live:
            return False
        engine.running.ask("rehearse", Case(requests=1))
        try:
            engine.running.answer(timeout=min(self._limits.answer_s, self._left_s()))
        except EngineError:
            return False
        return True

    def _record_the_rest(self) -> None:
        for engine in self._engines:
            if engine.tasks[:1] == [Task(Stage.START)] and not engine.restarts:
                self._recorder.failed(engine.job, what=Stage.START.title, reason=_TOO_LATE)
            else:
                self._record_missing(engine, engine.tasks, reason=_TOO_LATE)

    def _record_missing(self, engine: _Engine, tasks: list[Task], *, reason: str) -> None:
        for stage in dict.fromkeys(task.stage for task in tasks if task.measures):
            self._recorder.failed(engine.job, what=stage.title, reason=reason)
