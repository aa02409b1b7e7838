"""A driver in a process group of its own, so that its crash or hang touches no other engine."""

import contextlib
import json
import multiprocessing
import os
import pkgutil
import signal
import time
import traceback
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from whole_step.driver import Job

_ENVIRONMENT = {
    # The hosts would otherwise probe outside addresses and send usage data.
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    # The engines share the CPU while they start, and compile only the GEMMs that they use.
    "OMP_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "VLLM_DEEP_GEMM_WARMUP": "skip",
    "SGLANG_JIT_DEEPGEMM_PRECOMPILE": "0",
    "PYTHONUNBUFFERED": "1",
}


class EngineError(Exception):
    """An engine raised an exception, exited, or did not answer in time."""


class EngineProcess:
    """Starts at once. Its first answer is that of `Driver.describe`.

    `folder` may be that of an earlier start, whose compiled graphs the engine then finds.
    """

    def __init__(self, job: Job, *, driver: str, folder: Path, keep_log: bool) -> None:
        self.job, self.log_file, self.plan_file = job, folder / "log", folder / "plan"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(job.rank.config()))
        self.plan_file.unlink(missing_ok=True)
        if not keep_log:
            self.log_file.write_text("")
        environment = {**_ENVIRONMENT, **job.launch.environment, "MLAFUSE_ENABLE": "0"}
        if job.launch.plugin:
            environment |= {
                "MLAFUSE_ENABLE": "1",
                "MLAFUSE_STRICT": "1",
                "MLAFUSE_PLAN_FILE": str(self.plan_file),
            }
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(
            target=_serve,
            kwargs={
                "pipe": far_end,
                "job": job,
                "driver_name": driver,
                "folder": folder,
                "log_file": self.log_file,
                "environment": environment,
            },
        )
        self.asked_at = time.monotonic()
        self._process.start()
        far_end.close()
        self.closed = self._paused = False

    def has_answered(self, *, timeout: float = 0.0) -> bool:
        """Whether `answer` would return or raise at once."""
        return bool(wait([self._pipe, self._process.sentinel], timeout=max(0.0, timeout)))

    def ask(self, method: str, *arguments: Any) -> None:
        """Have the driver call one of its methods."""
        self.asked_at = time.monotonic()
        with contextlib.suppress(ConnectionError):  # `answer` reports an engine that has exited
            self._pipe.send((method, arguments))

    def answer(self, *, timeout: float) -> Any:
        """The method's result. An engine that hangs is killed, so that it leaves the GPU."""
        if not self.has_answered(timeout=timeout):
            waited = time.monotonic() - self.asked_at
            self.close()
            raise EngineError(f"no answer within {waited:.0f} s")
        with contextlib.suppress(EOFError, ConnectionError):
            if self._pipe.poll():
                error, result = self._pipe.recv()
                if error:
                    raise EngineError(error)
                return result
        self.close()
        errors = [line for line in self.log().splitlines() if "Error" in line]
        raise EngineError(": ".join([f"exited with status {self._process.exitcode}", *errors[-1:]]))

    def log(self) -> str:
        """Everything that the engine has printed."""
        return self.log_file.read_text(errors="replace")

    def pause(self) -> None:
        """Stop the engine and its children. What they have queued on the GPU still runs."""
        self._paused = True
        self._signal(signal.SIGSTOP)

    def resume(self) -> None:
        """Undo `pause`."""
        if self._paused:
            self._paused = False
            self._signal(signal.SIGCONT)

    def kill(self) -> None:
        """Kill the engine and its children."""
        self._signal(signal.SIGKILL)
        self.closed = True

    def close(self) -> None:
        """Kill the engine, and wait for it to go."""
        self.kill()
        self._process.join(timeout=5)

    def _signal(self, number: signal.Signals) -> None:
        if not self.closed and self._process.pid:
            # The process comes first, in case it has not yet made its group.
            with contextlib.suppress(ProcessLookupError):
                if self._process.is_alive():
                    os.kill(self._process.pid, number)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)


def _serve(
    *,
    pipe: Connection,
    job: Job,
    driver_name: str,
    folder: Path,
    log_file: Path,
    environment: dict[str, str],
) -> None:
    os.setpgid(0, 0)
    os.environ.update(environment)
    with log_file.open("a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    driver, method, arguments = None, "describe", ()
    answer: tuple[str | None, Any]
    try:
        while True:
            try:
                driver = driver or pkgutil.resolve_name(driver_name)(job, folder)
                answer = None, getattr(driver, method)(*arguments)
            except (Exception, SystemExit) as error:
                traceback.print_exc()
                answer = f"{type(error).__name__}: {error}", None
            pipe.send(answer)
            method, arguments = pipe.recv()
    finally:
        # The benchmark has gone, and the host's threads and children would outlive it.
        os.killpg(0, signal.SIGKILL)
