"""An SGLang engine. Its scheduler is another process, which records when its steps end."""

import json
import signal
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from whole_step import sglang_scheduler
from whole_step.driver import Decoded, Driver, Job, Prompt
from whole_step.traces import Kernel, read_trace

# The prefill gives a token, and the last step has no other to overlap with.
_UNTIMED_TOKENS = 2
_TRACED_TOKENS = 5
_WINDOWED = {
    # DeepSeek-V4's windows have a pool of their own, in which a token takes 32 kB. This share holds
    # the end of every cached prompt, a page for each running request, and all the timed prefills.
    "swa_full_tokens_ratio": 0.3,
    "cuda_graph_bs_prefill": None,  # By default, SGLang has no such graphs for this model.
    "disable_flashinfer_autotune": False,  # Its experts are FlashInfer's.
}


def engine_arguments(job: Job) -> dict[str, Any]:
    """The arguments of sglang.Engine."""
    rank = job.rank
    draft = {
        "speculative_algorithm": "EAGLE",
        "speculative_num_steps": rank.draft_tokens,
        "speculative_eagle_topk": 1,
        "speculative_num_draft_tokens": rank.draft_tokens + 1,
    }
    graphed = sorted({rank.prefill_tokens, *(case.tokens for case in rank.prefills)})
    return {
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "grammar_backend": "none",
        "sampling_backend": "pytorch",
        "log_level": "info",
        # The engines share a GPU, so the cache's size is given and not left to the free memory.
        "mem_fraction_static": 0.95,
        "max_total_tokens": rank.cache_tokens,
        "max_running_requests": 80,
        "context_length": rank.longest_request,
        "chunked_prefill_size": rank.prefill_tokens,
        "cuda_graph_bs_decode": list(rank.batch_sizes),
        "cuda_graph_bs_prefill": graphed,
        "disable_flashinfer_autotune": True,
        "stream_interval": 1000,
        "sleep_on_idle": True,  # or a waiting engine would keep a core busy
        "watchdog_timeout": 900,  # a first forward pass may compile kernels for minutes
        **(draft if rank.draft_tokens else {}),
        **(_WINDOWED if rank.windowed else {}),
        **job.launch.arguments,
    }


def _run_no_detokenizer(*args: Any, **kwargs: Any) -> None:
    """Without a tokenizer it has no work, and importing it is a quarter of the start."""
    signal.pause()


class SglangDriver(Driver):
    """Steps are driven by requests, and timed where they run."""

    activity = "GPU"
    scheduler = staticmethod(sglang_scheduler.run)

    def __init__(self, job: Job, folder: Path) -> None:
        super().__init__(job, folder)
        from sglang.srt.entrypoints.engine import Engine

        Engine.run_scheduler_process_func = staticmethod(self.scheduler)
        Engine.run_detokenizer_process_func = staticmethod(_run_no_detokenizer)
        self._engine = Engine(model_path=str(folder), **engine_arguments(job))

    def prefill(self, prompts: list[Prompt]) -> int:
        replies = self._generate(prompts, new_tokens=1)
        return sum(reply["meta_info"]["cached_tokens"] for reply in replies)

    def leave_in_cache(self, prompts: list[Prompt]) -> None:
        """Only for a request that outlives its prefill does SGLang free what left the window.

        Whole prompts would fill the windows' pool, and evict the ends of the earlier ones.
        """
        self._generate(prompts, new_tokens=2 if self.rank.windowed else 1)

    def decode(self, prompts: list[Prompt], *, steps: int) -> Decoded:
        replies = self._generate(prompts, new_tokens=steps + _UNTIMED_TOKENS)
        recorded = self._ask_scheduler(sglang_scheduler.STEPS)
        return Decoded(
            step_ends=[end for end, requests in recorded if requests == len(prompts)],
            tokens=[token for reply in replies for token in reply["output_ids"]],
        )

    def trace_decode(self, prompts: list[Prompt]) -> list[Kernel]:
        return self._trace(lambda: self._generate(prompts, new_tokens=_TRACED_TOKENS))

    def trace_prefills(self, prompts: list[Prompt]) -> list[Kernel]:
        def prefill_each() -> None:
            for prompt in prompts:
                self.prefill([prompt])
                self._ask_scheduler(sglang_scheduler.MARK)

        return self._trace(prefill_each)

    def memory_at_rest(self) -> dict[str, float]:
        return self._ask_scheduler(sglang_scheduler.MEMORY)

    def release_memory(self) -> None:
        self._ask_scheduler(sglang_scheduler.RELEASE)

    def _ask_scheduler(self, method: str) -> Any:
        file = self.folder / "answer.json"
        self._engine.collective_rpc(method, file=str(file))
        return json.loads(file.read_text())

    def _generate(self, prompts: list[Prompt], *, new_tokens: int) -> list[dict[str, Any]]:
        sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
        return self._engine.generate(input_ids=prompts, sampling_params=sampling)

    def _trace(self, work: Callable[[], object]) -> list[Kernel]:
        with tempfile.TemporaryDirectory(dir=self.folder) as folder:
            self._engine.start_profile(
                output_dir=folder, activities=[self.activity], with_stack=False
            )
            try:
                work()
            finally:
                self._engine.stop_profile()
            [file] = Path(folder).glob("*.trace.json.gz")
            return read_trace(file, categories=self.trace_categories)
