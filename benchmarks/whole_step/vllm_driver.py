"""A vLLM engine in this process, stepped by hand."""

import itertools
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from whole_step import weights
from whole_step.driver import SPARE_TOKENS, Driver, Job
from whole_step.ranks import Rank
from whole_step.traces import Kernel, read_trace

_SAMPLES, _STEPS_A_SAMPLE = 5, 16
_SETTLING_STEPS = 4
_TRACED_STEPS = 4
# The cache has room for this many generated tokens a request, which is more than any reaches.
_GENERATED_TOKENS = 450


def _cache_bytes(rank: Rank) -> int:
    """The engines share a GPU, so each gets only the 16-bit cache that its largest batch needs."""
    config = rank.published
    row_bytes = 2 * (config["kv_lora_rank"] + config["qk_rope_head_dim"])
    if rank.sparse:
        row_bytes += config["index_head_dim"] + 4  # an FP8 key and its scale
    tokens = max(rank.batch_sizes) * (rank.context_tokens + _GENERATED_TOKENS)
    return tokens * row_bytes * rank.layers


def engine_arguments(job: Job) -> dict[str, Any]:
    """The arguments of vllm.LLM."""
    rank, launch = job.rank, job.launch
    arguments = {
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "gpu_memory_utilization": 0.02,  # only compared with the free memory at the start
        "kv_cache_memory_bytes": _cache_bytes(rank),
        "max_model_len": rank.prefill_tokens + SPARE_TOKENS,
        "max_num_batched_tokens": rank.prefill_tokens,
        "max_num_seqs": 64,
        "enable_prefix_caching": False,
        # Only the kernels that the cases use are compiled.
        "kernel_config": {
            "enable_jit_warmup": False,
            "enable_flashinfer_autotune": False,
            "enable_cutedsl_warmup": False,
        },
        **launch.arguments,
        "compilation_config": {
            "decode_cudagraph_capture_request_sizes": list(rank.batch_sizes),
            "prefill_cudagraph_capture_token_sizes": [64],
            **launch.arguments.get("compilation_config", {}),
        },
    }
    return arguments | ({"additional_config": {"mlafuse": True}} if launch.plugin else {})


def _synchronise() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


class VllmDriver(Driver):
    """Requests stay in the batch while it is timed, so every step is a pure decode."""

    activity = ProfilerActivity.CUDA

    def __init__(self, job: Job, folder: Path) -> None:
        super().__init__(job, folder)
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        # Engines that compile at the same time must not write to one cache.
        os.environ["VLLM_CACHE_ROOT"] = str(folder / "cache")
        from vllm import LLM
        from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

        def load_weights(loader: Any, model: torch.nn.Module, model_config: Any) -> None:
            weights.randomise(model)

        DummyModelLoader.load_weights = load_weights
        weights.share_experts()
        self._llm = LLM(model=str(folder), **engine_arguments(job))
        self._engine = self._llm.llm_engine
        self._request_ids = map(str, itertools.count())
        torch.cuda.empty_cache()

    def warm_up(self) -> list[int]:
        with self._batch() as grow:
            for size in self.rank.batch_sizes:
                grow(size)
            replies = self._engine.step()
        self._prefill()
        torch.cuda.empty_cache()
        return [token for reply in replies for token in reply.outputs[0].token_ids]

    def time_decode(self) -> dict[int, list[float]]:
        samples = {}
        with self._batch() as grow:
            for size in self.rank.batch_sizes:
                grow(size)
                samples[size] = [self._step_ms(size) for _ in range(_SAMPLES)]
        return samples

    def trace_decode(self) -> list[Kernel]:
        with self._batch() as grow:
            grow(1)
            return self._trace(self._engine.step, repeats=_TRACED_STEPS)

    def trace_prefills(self, count: int) -> list[Kernel]:
        return self._trace(self._prefill, repeats=count)

    def _add(self, *, prompt_tokens: int, new_tokens: int) -> str:
        from vllm import SamplingParams

        request_id = next(self._request_ids)
        self._engine.add_request(
            request_id=request_id,
            prompt={"prompt_token_ids": self.prompt(prompt_tokens)},
            params=SamplingParams(
                temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False
            ),
        )
        return request_id

    def _finish(self) -> None:
        while self._engine.has_unfinished_requests():
            self._engine.step()
        _synchronise()

    def _prefill(self) -> None:
        self._add(prompt_tokens=self.rank.prefill_tokens, new_tokens=1)
        self._finish()

    @contextmanager
    def _batch(self) -> Iterator[Callable[[int], None]]:
        """Yields a function that adds requests until a given number are decoding."""
        running: list[str] = []

        def grow(size: int) -> None:
            while len(running) < size:
                context = self.rank.context_tokens
                running.append(self._add(prompt_tokens=context, new_tokens=SPARE_TOKENS - 1))
            # A request has an output in every step from the end of its prefill.
            if not any(len(self._engine.step()) == size for _ in range(_GENERATED_TOKENS)):
                raise RuntimeError(f"{size} requests never decoded together")
            for _ in range(_SETTLING_STEPS):
                self._engine.step()

        try:
            yield grow
        finally:
            self._engine.abort_request(running)
            self._engine.step()  # collects the step that was in flight
            self._finish()

    def _step_ms(self, size: int) -> float:
        """A step returns once its tokens have left the GPU, so nothing is synchronised here.

        That would drain the queue in which vLLM prepares a step while the one before it runs.
        """
        began = time.perf_counter()
        tokens = sum(len(self._engine.step()) for _ in range(_STEPS_A_SAMPLE))
        elapsed = time.perf_counter() - began
        if tokens < size * (_STEPS_A_SAMPLE - 1):  # one output may still be queued
            raise RuntimeError(f"{_STEPS_A_SAMPLE} steps of {size} requests gave {tokens} tokens")
        return 1e3 * elapsed / _STEPS_A_SAMPLE

    def _trace(self, work: Callable[[], object], *, repeats: int) -> list[Kernel]:
        _synchronise()
        with profile(activities=[self.activity]) as profiler:
            for _ in range(repeats):
                work()
            _synchronise()
        file = self.folder / "trace.json"
        profiler.export_chrome_trace(str(file))
        return read_trace(file, categories=self.trace_categories)
