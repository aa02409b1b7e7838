"""An SGLang engine. Its scheduler is another process, so steps are timed through requests."""

import signal
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from whole_step import weights
from whole_step.driver import SPARE_TOKENS, Driver, Job
from whole_step.traces import Kernel, read_trace

_SAMPLES = 3
# A generation's fixed cost varies by milliseconds. Small batches, whose steps are short, take more
# steps to hide that.
_LEAST_STEPS, _LEAST_TOKENS = 40, 120
_SHORT_TOKENS = 4
_TRACED_TOKENS = 5


def engine_arguments(job: Job) -> dict[str, Any]:
    """The arguments of sglang.Engine."""
    rank = job.rank
    return {
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "grammar_backend": "none",
        "sampling_backend": "pytorch",
        "log_level": "info",
        # The engines share a GPU, so the cache's size is given and not left to the free memory.
        "mem_fraction_static": 0.95,
        "max_total_tokens": 90112,
        "max_running_requests": 80,
        "context_length": rank.prefill_tokens + SPARE_TOKENS,
        "chunked_prefill_size": rank.prefill_tokens,
        "cuda_graph_bs_decode": list(rank.batch_sizes),
        "cuda_graph_bs_prefill": [rank.prefill_tokens],
        "disable_flashinfer_autotune": True,
        "stream_interval": 1000,
        "sleep_on_idle": True,  # or a waiting engine would keep a core busy
        "watchdog_timeout": 900,  # a first forward pass may compile kernels for minutes
        **job.launch.arguments,
    }


def run_scheduler(*args: Any, **kwargs: Any) -> None:
    """SGLang's scheduler, with our weights in place of its dummy ones."""
    from sglang.srt.managers.scheduler import run_scheduler_process
    from sglang.srt.model_loader import loader

    loader.initialize_dummy_weights = weights.randomise
    weights.share_experts()
    run_scheduler_process(*args, **kwargs)


def _run_no_detokenizer(*args: Any, **kwargs: Any) -> None:
    """Without a tokenizer it has no work, and importing it is a quarter of the start."""
    signal.pause()


class SglangDriver(Driver):
    """A step's time is what a long generation takes beyond a short one, for each further token.

    Both start from the same prompts, which the radix cache holds.
    """

    activity = "GPU"
    scheduler = staticmethod(run_scheduler)

    def __init__(self, job: Job, folder: Path) -> None:
        super().__init__(job, folder)
        from sglang.srt.entrypoints.engine import Engine

        Engine.run_scheduler_process_func = staticmethod(self.scheduler)
        Engine.run_detokenizer_process_func = staticmethod(_run_no_detokenizer)
        self._engine = Engine(model_path=str(folder), **engine_arguments(job))
        self._contexts = [
            self.prompt(self.rank.context_tokens) for _ in range(max(self.rank.batch_sizes))
        ]

    def warm_up(self) -> list[int]:
        self._generate([self.prompt(self.rank.prefill_tokens)], new_tokens=1)
        for size in self.rank.batch_sizes:
            # The second pass finds its prompts cached, and so takes other kernels.
            for _ in range(2):
                replies = self._generate(self._contexts[:size], new_tokens=_SHORT_TOKENS)
        return [token for reply in replies for token in reply["output_ids"]]

    def time_decode(self) -> dict[int, list[float]]:
        samples = {}
        for size in self.rank.batch_sizes:
            steps = max(_LEAST_STEPS, _LEAST_TOKENS // size)
            short, long = [], []
            for _ in range(_SAMPLES):
                short.append(self._generation_ms(size, new_tokens=_SHORT_TOKENS))
                long.append(self._generation_ms(size, new_tokens=_SHORT_TOKENS + steps))
            overhead = statistics.median(short)
            samples[size] = [(total - overhead) / steps for total in long]
        return samples

    def trace_decode(self) -> list[Kernel]:
        return self._trace(self._contexts[:1], new_tokens=_TRACED_TOKENS)

    def trace_prefills(self, count: int) -> list[Kernel]:
        prompts = [self.prompt(self.rank.prefill_tokens) for _ in range(count)]
        return self._trace(prompts, new_tokens=1)

    def _generate(self, prompts: list[list[int]], *, new_tokens: int) -> list[dict[str, Any]]:
        sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
        return self._engine.generate(input_ids=prompts, sampling_params=sampling)

    def _generation_ms(self, size: int, *, new_tokens: int) -> float:
        began = time.perf_counter()
        replies = self._generate(self._contexts[:size], new_tokens=new_tokens)
        elapsed = time.perf_counter() - began
        for reply in replies:
            counts = reply["meta_info"]
            if counts["completion_tokens"] != new_tokens:
                raise RuntimeError(f"got {counts['completion_tokens']} of {new_tokens} tokens")
            if 2 * counts["cached_tokens"] < self.rank.context_tokens:
                raise RuntimeError(f"the cache is too small to keep {size} prompts")
        return 1e3 * elapsed

    def _trace(self, prompts: list[list[int]], *, new_tokens: int) -> list[Kernel]:
        """Profile the prompts one after another."""
        with tempfile.TemporaryDirectory(dir=self.folder) as folder:
            self._engine.start_profile(
                output_dir=folder, activities=[self.activity], with_stack=False
            )
            try:
                for prompt in prompts:
                    self._generate([prompt], new_tokens=new_tokens)
            finally:
                self._engine.stop_profile()
            [file] = Path(folder).glob("*.trace.json.gz")
            return read_trace(file, categories=self.trace_categories)
