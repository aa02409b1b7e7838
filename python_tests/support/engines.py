"""vLLM engines in processes of their own, so that several can start side by side."""

import multiprocessing
import os
import sys
import traceback
from collections.abc import Callable
from multiprocessing import forkserver
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest.mock import patch

_OPT_IN = ("fuse_norm_quant", "fuse_act_quant", "fuse_attn_quant", "fuse_rope_kvcache_cat_mla")
_PLUGIN = {"additional_config": {"mlafuse": True}}
VARIANTS: dict[str, dict[str, Any]] = {
    "stock": {},
    "opt-in": {
        "compilation_config": {
            "pass_config": dict.fromkeys(_OPT_IN, True),
            "use_inductor_graph_partition": True,
            "custom_ops": ["+quant_fp8"],
        }
    },
    "mlafuse": _PLUGIN,
    "stock-eager": {"enforce_eager": True},
    "mlafuse-eager": _PLUGIN | {"enforce_eager": True},
}
# Kernels are compiled when they are first needed.
LAZY = {
    "kernel_config": {
        "enable_jit_warmup": False,
        "enable_flashinfer_autotune": False,
        "enable_cutedsl_warmup": False,
    }
}
# The engine stays in our process, where the profiler sees it, and on this machine.
ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "MLAFUSE_STRICT": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "OMP_NUM_THREADS": "1",
}


def variant_arguments(weights: str, variant: str) -> dict[str, Any]:
    """Arguments of vllm.LLM."""
    # Hopper's default block GEMM hides its quantiser from the host's own fusions.
    exposed = (weights, variant) == ("block", "opt-in")
    return VARIANTS[variant] | ({"linear_backend": "deep_gemm"} if exposed else {})


def needed_by(request: Any) -> list[tuple[str, str]]:
    """For a module's selected tests: each model `name` in two stock variants, and in `ours`."""
    wanted = (
        (item.callspec.params["name"], variant)
        for item in request.session.items
        if item.module is request.module
        for variant in ("stock", "stock-eager", item.callspec.params["ours"])
    )
    return list(dict.fromkeys(wanted))


def preloading(module: str) -> Any:
    """A context that forks from a server. The first call starts it, and it imports our `module`."""
    forkserver.set_forkserver_preload([module])
    # Python 3.11's server does not search its parent's sys.path for it.
    with patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
        forkserver.ensure_running()
    return multiprocessing.get_context("forkserver")


class Engine:
    """A vllm.LLM that starts at once, in the background, and writes its output to `log`."""

    def __init__(self, model: Path, log: Path, **arguments: Any) -> None:
        os.environ.update(ENVIRONMENT)
        context = self._context()
        self._log, (self._pipe, far_end) = log, context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end, model, log, arguments))
        self._process.start()
        far_end.close()

    def _context(self) -> Any:
        multiprocessing.set_forkserver_preload(
            ["vllm.entrypoints.llm", "torch._inductor.compile_fx"]
        )
        return multiprocessing.get_context("forkserver")

    def submit(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Queue `function(llm, *arguments)`. It must be importable."""
        self._pipe.send((function, arguments))

    def result(self) -> Any:
        """Wait for the oldest queued call."""
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            raise RuntimeError(f"{self._log}:\n{self._log.read_text()[-4000:]}") from None

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`submit`, then `result`."""
        self.submit(function, *arguments)
        return self.result()

    def close(self) -> None:
        """End the process."""
        self._process.kill()
        self._process.join()


def _serve(pipe: Connection, model: Path, log: Path, arguments: dict[str, Any]) -> None:
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ.update(arguments.pop("environment", {}))
    try:
        from vllm import LLM

        llm = LLM(str(model), skip_tokenizer_init=True, gpu_memory_utilization=0.02, **arguments)
        while True:
            function, parameters = pipe.recv()
            pipe.send(function(llm, *parameters))
    except BaseException:
        traceback.print_exc()
        os._exit(1)  # vLLM's threads would keep the process, and so the pipe, alive
