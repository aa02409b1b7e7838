"""Puts each figure and each failure into a run as it comes, and saves the run."""

import datetime
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from whole_step import evidence, results
from whole_step.driver import Job
from whole_step.process import EngineProcess
from whole_step.results import Row, Run, Workload
from whole_step.tasks import Stage, Task


class Recorder:
    """A run that is killed keeps everything that had been recorded."""

    def __init__(self, *, host_title: str, jobs: Sequence[Job], out: Path) -> None:
        self._out, self._began = out, time.monotonic()
        self._rows = {job.name: _empty_row(job) for job in jobs}
        self.run = Run(
            host=host_title,
            date=datetime.date.today().isoformat(),
            models={job.model_name: _workload(job) for job in jobs},
            rows=list(self._rows.values()),
        )
        out.parent.mkdir(parents=True, exist_ok=True)
        results.save_timings(self.run, out)

    def done(self, engine: EngineProcess, task: Task, result: Any) -> None:
        """Record what a driver returned."""
        row = self._rows[engine.job.name]
        if task.stage == Stage.START and row.ready_s is None:
            self._started(engine, result)
        elif task.case and task.stage in (Stage.DECODE, Stage.LONG_DECODE):
            row.decode_ms[task.case.key] = _rounded(result)
        elif task.case and task.stage in (Stage.PREFILL, Stage.CACHED_PREFILL):
            row.prefill_wall_ms[task.case.key] = _rounded(result)
        elif task.case and task.stage == Stage.KERNELS:
            self.run.kernels.setdefault(row.name, {})[task.case.key] = result
            results.save_kernels(self.run, self._out, quickly=True)
        elif task.stage == Stage.BUSY_TIME:
            row.prefill_busy_ms = {key: _rounded(samples) for key, samples in result.items()}
        elif task.stage == Stage.MEMORY:
            row.memory_gib = result
        self._note(engine.job, f"{task.title} done")

    def failed(self, job: Job, *, what: str, reason: str) -> None:
        """Record why a figure is missing."""
        self._rows[job.name].errors[what] = evidence.without_paths(reason)
        self._note(job, f"{what} failed: {reason[:1000]}")

    def finish(self, engines: Sequence[EngineProcess]) -> None:
        """Save the engines' logs and plans, and the kernels in the least space."""
        files = {}
        for engine in engines:
            files[f"{engine.job.name}.log"] = engine.log_file
            files[f"{engine.job.name}.plan.json"] = engine.plan_file
        results.save_logs(files, self._out)
        results.save_kernels(self.run, self._out)

    def _started(self, engine: EngineProcess, facts: dict[str, Any]) -> None:
        job, row = engine.job, self._rows[engine.job.name]
        row.ready_s = round(time.monotonic() - engine.asked_at, 1)
        self.run.host_version = facts["host_version"]
        self.run.torch_version = facts["torch_version"]
        self.run.gpu = facts["gpu"]
        if job.launch.plugin:
            log = engine.log()
            row.plugin_log, row.checks_s = evidence.plugin_lines(log), evidence.checks_s(log)
            try:
                row.fused_layers = evidence.fused_layers(engine.plan_file)
            except (OSError, ValueError, LookupError, TypeError) as error:
                self.failed(job, what="plan", reason=f"no plan shows the plugin on: {error}")

    def _note(self, job: Job, event: str) -> None:
        results.save_timings(self.run, self._out)
        print(f"{time.monotonic() - self._began:4.0f} s  {job.name}: {event}", flush=True)


def _rounded(samples_ms: list[float]) -> list[float]:
    return [round(sample, 4) for sample in samples_ms]


def _empty_row(job: Job) -> Row:
    title, plugin = job.launch.title, job.launch.plugin
    return Row(model=job.model_name, launch=job.launch_name, title=title, plugin=plugin)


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
        long_contexts=list(rank.long_contexts),
        draft_tokens=rank.draft_tokens,
        short_prefill_tokens=rank.short_prefill_tokens,
        prefix_tokens=rank.prefix_tokens,
        windowed=rank.windowed,
    )
