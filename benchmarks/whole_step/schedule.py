"""Starts engines side by side, measures them one at a time, and saves each figure as it comes."""

import datetime
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from whole_step import evidence, results
from whole_step.driver import Job
from whole_step.launches import Host
from whole_step.process import EngineError, EngineProcess
from whole_step.results import Row, Run, Workload

_POLL_S = 0.2


@dataclass(frozen=True)
class Limits:
    """How many engines share the GPU, and how many seconds things may take."""

    at_once: int = 7
    deadline_s: float = 3600.0
    # How long an engine may still take to start once half of those beside it are ready.
    patience_s: float = 90.0
    # An engine that takes longer than this over one measurement has hung.
    answer_s: float = 40.0
    # What an engine's measurements usually take. This much is kept for each before the deadline.
    turn_s: float = 15.0


class Schedule:
    """One run. More engines than fit the GPU go in groups, in the order given."""

    def __init__(
        self, *, host: Host, jobs: Sequence[Job], limits: Limits, out: Path, scratch: Path
    ) -> None:
        self._host, self._jobs, self._limits = host, jobs, limits
        self._out, self._scratch = out, scratch
        self._began = time.monotonic()
        self._engines: list[EngineProcess] = []
        self._rows = {job.name: _empty_row(job) for job in jobs}
        self._run = Run(
            host=host.title,
            date=datetime.date.today().isoformat(),
            models={job.model_name: _workload(job) for job in jobs},
            rows=list(self._rows.values()),
        )

    def run(self) -> Run:
        """Measure what the deadline allows."""
        self._out.parent.mkdir(parents=True, exist_ok=True)
        results.save_timings(self._run, self._out)
        for first in range(0, len(self._jobs), self._limits.at_once):
            jobs = self._jobs[first : first + self._limits.at_once]
            # A later group finds kernels compiled, but does not start twice as fast for that.
            fastest = min((row.ready_s for row in self._run.rows if row.ready_s), default=0.0)
            if self._left_s() < fastest / 2 + self._limits.turn_s:
                for job in jobs:
                    self._fail(job, stage="start", reason="not started before the deadline")
                continue
            try:
                self._measure(self._start(jobs))
            finally:
                for engine in self._engines:
                    engine.close()
                self._save_logs()
        return self._run

    def _left_s(self) -> float:
        return self._began + self._limits.deadline_s - time.monotonic()

    def _start(self, jobs: Sequence[Job]) -> list[EngineProcess]:
        """The engines that became ready. No other is left running."""
        starting = []
        for job in jobs:
            folder = self._scratch / str(len(self._engines))
            starting.append(EngineProcess(job, driver=self._host.driver, folder=folder))
            self._engines.append(starting[-1])
        ready: list[EngineProcess] = []
        give_up_at = float("inf")
        while starting and time.monotonic() < give_up_at:
            if self._left_s() < self._limits.turn_s * (len(ready) + 1):
                break
            starting[0].has_answered(timeout=_POLL_S)
            for engine in [engine for engine in starting if engine.has_answered()]:
                starting.remove(engine)
                if self._admit(engine):
                    ready.append(engine)
            if len(ready) >= len(starting):
                give_up_at = min(give_up_at, time.monotonic() + self._limits.patience_s)
        for engine in starting:
            engine.close()
            waited = time.monotonic() - engine.started_at
            self._fail(engine.job, stage="start", reason=f"not ready after {waited:.0f} s")
        self._save_logs()
        return sorted(ready, key=self._engines.index)

    def _admit(self, engine: EngineProcess) -> bool:
        """Record how an engine's start ended, and say whether it can be measured."""
        job, row = engine.job, self._rows[engine.job.name]
        if job.launch.plugin:
            log = engine.log()
            row.plugin_log, row.checks_s = evidence.plugin_lines(log), evidence.checks_s(log)
        machine = self._answer(engine, stage="start", timeout=0.0)
        if machine is None:
            engine.close()
            return False
        row.ready_s = round(time.monotonic() - engine.started_at, 1)
        self._run.host_version = machine["host_version"]
        self._run.torch_version = machine["torch_version"]
        self._run.gpu = machine["gpu"]
        if job.launch.plugin:
            try:
                row.fused_layers = evidence.fused_layers(engine.plan_file)
            except (OSError, ValueError, LookupError, TypeError) as error:
                self._fail(job, stage="plan", reason=f"no plan shows the plugin on: {error}")
        self._note(job, "ready")
        return True

    def _measure(self, engines: list[EngineProcess]) -> None:
        # The wall clock comes first, because a profiler that has once run slows every launch.
        for engine in engines:
            if samples := self._call(engine, stage="decode", method="time_decode"):
                self._rows[engine.job.name].decode_ms = {
                    str(size): [round(sample, 4) for sample in case_samples]
                    for size, case_samples in samples.items()
                }
                self._note(engine.job, "decode timed")
        self._load_profilers([engine for engine in engines if not engine.closed])
        for engine in engines:
            if busy_ms := self._call(engine, stage="prefill", method="time_prefill"):
                self._rows[engine.job.name].prefill_busy_ms = round(busy_ms, 3)
                self._note(engine.job, "prefill timed")
            if kernels := self._call(engine, stage="kernels", method="decode_kernels"):
                self._run.kernels[engine.job.name] = kernels
                results.save_kernels(self._run, self._out)

    def _load_profilers(self, engines: list[EngineProcess]) -> None:
        until = time.monotonic() + min(self._limits.answer_s, self._left_s())
        for engine in engines:
            engine.ask("load_profiler")
        for engine in engines:
            self._answer(engine, stage="profiler", timeout=until - time.monotonic())

    def _call(self, engine: EngineProcess, *, stage: str, method: str) -> Any:
        """The result of a driver's method, or None with the reason recorded."""
        if engine.closed:
            return None
        if self._left_s() <= 0:
            self._fail(engine.job, stage=stage, reason="not measured before the deadline")
            return None
        engine.ask(method)
        return self._answer(engine, stage=stage, timeout=min(self._limits.answer_s, self._left_s()))

    def _answer(self, engine: EngineProcess, *, stage: str, timeout: float) -> Any:
        try:
            return engine.answer(timeout=timeout)
        except EngineError as error:
            self._fail(engine.job, stage=stage, reason=str(error))
            return None

    def _fail(self, job: Job, *, stage: str, reason: str) -> None:
        self._rows[job.name].errors[stage] = evidence.without_paths(reason)
        self._note(job, f"{stage} failed: {reason[:1000]}")

    def _note(self, job: Job, event: str) -> None:
        """Save the figures so far, and print what has changed."""
        results.save_timings(self._run, self._out)
        print(f"{time.monotonic() - self._began:4.0f} s  {job.name}: {event}", flush=True)

    def _save_logs(self) -> None:
        files = {}
        for engine in self._engines:
            files[f"{engine.job.name}.log"] = engine.log_file
            files[f"{engine.job.name}.plan.json"] = engine.plan_file
        results.save_logs(files, self._out)


def _empty_row(job: Job) -> Row:
    launch = job.launch
    return Row(
        model=job.model_name, launch=job.launch_name, title=launch.title, plugin=launch.plugin
    )


def _workload(job: Job) -> Workload:
    rank = job.rank
    return Workload(
        title=rank.title,
        layers=rank.layers,
        sparse=rank.sparse,
        world_size=rank.world_size,
        context_tokens=rank.context_tokens,
        batch_sizes=list(rank.batch_sizes),
        prefill_tokens=rank.prefill_tokens,
    )
