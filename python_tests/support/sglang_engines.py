"""SGLang engines in processes of their own, so that several can start side by side."""

import contextlib
import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest.mock import patch

from engines import Engine, preloading
from posing import ISOLATION

PLUGIN = {"MLAFUSE_ENABLE": "1", "MLAFUSE_STRICT": "1"}
# Each step verifies four tokens a request.
MTP = {
    "speculative_algorithm": "EAGLE",
    "speculative_num_steps": 3,
    "speculative_eagle_topk": 1,
    "speculative_num_draft_tokens": 4,
}
# How far a stock engine with these lies from one without is the measure of a fair difference.
OTHER_KERNELS = {
    "cuda_graph_bs_decode": None,
    "cuda_graph_bs_prefill": None,
    "disable_decode_cuda_graph": True,
    "disable_prefill_cuda_graph": True,
    "fp8_gemm_runner_backend": "triton",
}
_ENVIRONMENT = {
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "DO_NOT_TRACK": "1",
    "OMP_NUM_THREADS": "1",
    "SGLANG_JIT_DEEPGEMM_PRECOMPILE": "0",
}
# The engines share a GPU, so each must be given `max_total_tokens`.
_ARGUMENTS = {
    "skip_tokenizer_init": True,
    "grammar_backend": "none",
    "sampling_backend": "pytorch",
    "mem_fraction_static": 0.95,
    "disable_flashinfer_autotune": True,
    "sleep_on_idle": True,
    "log_level": "info",
    "context_length": 10240,
    "max_running_requests": 80,
    "chunked_prefill_size": 4096,
    # A prefill replays a graph only if it fills at least half of one.
    "cuda_graph_bs_decode": [1, 8, 64],
    "cuda_graph_bs_prefill": [256, 4096],
}


# Unbound, SGLang wants a NUMA node for each rank.
ON_THE_CPU = ISOLATION | {"TRITON_INTERPRET": "1", "SGLANG_CPU_OMP_THREADS_BIND": "0|0"}


class SglangEngine(Engine):
    """An sglang.Engine. `in_scheduler`, which must be importable, runs before the model loads."""

    def __init__(
        self,
        model: Path,
        log: Path,
        environment: Mapping[str, str],
        in_scheduler: Callable[[], None] | None = None,
        **arguments: Any,
    ) -> None:
        context = self._context()
        self._log, (self._pipe, far_end) = log, context.Pipe()
        arguments = _ARGUMENTS | arguments | {"model_path": str(model)}
        given = far_end, log, _ENVIRONMENT | dict(environment), in_scheduler, arguments
        self._process = context.Process(target=_serve, args=given)
        self._process.start()
        far_end.close()

    def _context(self) -> Any:
        return multiprocessing.get_context("spawn")

    def close(self) -> None:
        """End the process and its children."""
        assert self._process.pid
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        super().close()


class SglangCpuEngine(SglangEngine):
    """Without CUDA, an engine can be forked from a process that has imported SGLang."""

    def _context(self) -> Any:
        with patch.dict(os.environ, _ENVIRONMENT | ON_THE_CPU):
            return preloading("sglang_cpu_preload")


def _schedule(prepare: Callable[[], None] | None, *args: Any, **kwargs: Any) -> None:
    if prepare:
        prepare()
    from sglang.srt.managers.scheduler import run_scheduler_process

    run_scheduler_process(*args, **kwargs)


def _idle(*_: Any) -> None:
    signal.pause()


def _serve(
    pipe: Connection,
    log: Path,
    environment: dict[str, str],
    in_scheduler: Callable[[], None] | None,
    arguments: dict[str, Any],
) -> None:
    os.setpgid(0, 0)
    os.environ.update(environment)
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    try:
        from sglang.srt.entrypoints.engine import Engine as Host

        Host.run_scheduler_process_func = staticmethod(partial(_schedule, in_scheduler))
        # Without a tokenizer it has no work, and importing it takes a quarter of the start.
        Host.run_detokenizer_process_func = staticmethod(_idle)
        engine = Host(**arguments)
        while True:
            function, parameters = pipe.recv()
            pipe.send(function(engine, *parameters))
    except BaseException:
        traceback.print_exc()
        os.killpg(0, signal.SIGKILL)  # the children would keep running
