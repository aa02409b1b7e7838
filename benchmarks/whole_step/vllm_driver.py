"""A vLLM engine in this process, stepped by hand."""

import functools
import importlib
import itertools
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from whole_step import caches, gpu, vllm_norms, weights
from whole_step.driver import Decoded, Driver, Job, Prompt
from whole_step.ranks import SPARE_TOKENS, Rank
from whole_step.traces import Kernel, read_trace

_TRACED_STEPS = 4
# Enough for the largest batch to gather even if none of its prompts is cached.
_GATHERING_STEPS = 150
# By default vLLM has CUDA graphs for the prefills of up to this many tokens.
_MOST_GRAPHED_TOKENS = 512
# A block of DeepSeek-V4-Flash has 1 MB. The compressors' states for two chunks of a prompt fill
# 3,300 of them, and the rest keep every case's prompts from being evicted.
_WINDOWED_CACHE_BYTES = 9 << 30


def _cache_bytes(rank: Rank) -> int:
    """What the tokens would take in a 16-bit cache whose layers did not overlap."""
    if rank.windowed:
        return _WINDOWED_CACHE_BYTES
    config = rank.published
    row_bytes = 2 * (config["kv_lora_rank"] + config["qk_rope_head_dim"])
    if rank.sparse:
        row_bytes += config["index_head_dim"] + 4  # an FP8 key and its scale
    return rank.cache_tokens * row_bytes * (rank.layers + bool(rank.draft_tokens))


def engine_arguments(job: Job) -> dict[str, Any]:
    """The arguments of vllm.LLM."""
    rank, launch = job.rank, job.launch
    graphed = [case.tokens for case in rank.prefills if case.tokens <= _MOST_GRAPHED_TOKENS]
    compilation: dict[str, Any] = {
        "decode_cudagraph_capture_request_sizes": list(rank.batch_sizes),
        "prefill_cudagraph_capture_token_sizes": [64, *graphed],
    }
    arguments: dict[str, Any] = {
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "gpu_memory_utilization": 0.02,  # only compared with the free memory at the start
        "kv_cache_memory_bytes": _cache_bytes(rank),
        "max_model_len": rank.longest_request,
        "max_num_batched_tokens": rank.prefill_tokens,
        "max_num_seqs": 64,
        # Only the kernels that the cases use are compiled.
        "kernel_config": {
            "enable_jit_warmup": False,
            "enable_flashinfer_autotune": False,
            "enable_cutedsl_warmup": False,
        },
    }
    if rank.draft_tokens:
        draft = {"method": "mtp", "num_speculative_tokens": rank.draft_tokens}
        # The draft model has a graph for every batch size up to this.
        arguments |= {"speculative_config": draft, "max_num_seqs": max(rank.batch_sizes)}
    if rank.windowed:
        arguments |= {"block_size": 256, "kv_cache_dtype": "fp8"}  # the only ones that it has
    if launch.plugin:
        arguments["additional_config"] = {"mlafuse": True}
        if not rank.windowed:
            compilation["compile_ranges_endpoints"] = [vllm_norms.most_tokens(rank)]
    compilation |= launch.arguments.get("compilation_config", {})
    return {**arguments, **launch.arguments, "compilation_config": compilation}


def overlap_caches(allocator: Any) -> None:
    """Change the function with which a module of vLLM allocates the layers' caches."""
    original = allocator.allocate_kv_cache

    def allocate_kv_cache(config: Any, device: torch.device, *args: Any, **kwargs: Any) -> Any:
        models = original(config, torch.device("meta"), *args, **kwargs)
        overlapping = caches.overlapping(list(models.values()), device=device)
        return dict(zip(models, overlapping, strict=True))

    allocator.allocate_kv_cache = allocate_kv_cache


def _synchronise() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


class VllmDriver(Driver):
    """Requests stay in the batch while it is timed, so every step is a pure decode."""

    activity = ProfilerActivity.CUDA
    allocator = "vllm.v1.worker.gpu.attn_utils"

    def __init__(self, job: Job, folder: Path) -> None:
        super().__init__(job, folder)
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        # Engines that compile at the same time must not write to one cache.
        os.environ["VLLM_CACHE_ROOT"] = str(folder / "cache")
        from vllm import LLM, SamplingParams
        from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

        # By the time that it loads weights, vLLM has imported what is changed here.
        @functools.cache
        def adapt() -> None:
            # DeepSeek-V4's kinds of cache already share memory, and no all-reduce takes its norms.
            if job.rank.windowed:
                return
            overlap_caches(importlib.import_module(self.allocator))
            if job.launch.plugin:
                vllm_norms.leave_to_the_host(job.rank)

        def load_weights(loader: Any, model: torch.nn.Module, model_config: Any) -> None:
            adapt()
            weights.randomise(model)

        DummyModelLoader.load_weights = load_weights
        weights.share_experts()
        # The cases are greedy, and Triton takes a minute to compile the top-k and top-p filter.
        SamplingParams.for_sampler_warmup = staticmethod(lambda: SamplingParams(temperature=0))
        self._llm = LLM(model=str(folder), **engine_arguments(job))
        self._engine = self._llm.llm_engine
        self._request_ids = map(str, itertools.count())
        torch.cuda.empty_cache()

    def prefill(self, prompts: list[Prompt]) -> int:
        for prompt in prompts:
            self._add(prompt, new_tokens=1)
        return sum(reply.num_cached_tokens for reply in self._finish())

    def decode(self, prompts: list[Prompt], *, steps: int) -> Decoded:
        """A step returns once its tokens have left the GPU, so nothing is synchronised here.

        That would drain the queue in which vLLM prepares a step while the one before it runs.
        """
        step_ends = []
        with self._decoding(prompts) as replies:
            for _ in range(steps):
                # A call that only fills that queue has no output.
                if outputs := self._engine.step():
                    step_ends.append(time.perf_counter())
                    replies = outputs
                    if len(outputs) != len(prompts):
                        raise RuntimeError(f"a step had {len(outputs)} of {len(prompts)} requests")
        tokens = [token for reply in replies for token in reply.outputs[0].token_ids]
        return Decoded(step_ends=step_ends, tokens=tokens)

    def trace_decode(self, prompts: list[Prompt]) -> list[Kernel]:
        with self._decoding(prompts):
            return self._trace(lambda: [self._engine.step() for _ in range(_TRACED_STEPS)])

    def trace_prefills(self, prompts: list[Prompt]) -> list[Kernel]:
        def prefill_each() -> None:
            for prompt in prompts:
                self.prefill([prompt])
                gpu.mark()

        return self._trace(prefill_each)

    def memory_at_rest(self) -> dict[str, float]:
        return gpu.memory_at_rest()

    def release_memory(self) -> None:
        gpu.release_memory()

    def _add(self, prompt: Prompt, *, new_tokens: int) -> str:
        from vllm import SamplingParams

        request_id = next(self._request_ids)
        self._engine.add_request(
            request_id=request_id,
            prompt={"prompt_token_ids": prompt},
            params=SamplingParams(
                temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False
            ),
        )
        return request_id

    def _finish(self) -> list[Any]:
        """The last output of each request."""
        replies = []
        while self._engine.has_unfinished_requests():
            replies += [reply for reply in self._engine.step() if reply.finished]
        _synchronise()
        return replies

    @contextmanager
    def _decoding(self, prompts: list[Prompt]) -> Iterator[list[Any]]:
        """Keeps the prompts decoding. Yields the outputs of the first step that has them all."""
        running = [self._add(prompt, new_tokens=SPARE_TOKENS // 2) for prompt in prompts]
        try:
            # A request has an output in every step from the end of its prefill.
            steps = (self._engine.step() for _ in range(_GATHERING_STEPS))
            if not (replies := next((step for step in steps if len(step) == len(prompts)), None)):
                raise RuntimeError(f"{len(prompts)} requests never decoded together")
            yield replies
        finally:
            self._engine.abort_request(running)
            self._engine.step()  # collects the step that was in flight
            self._finish()

    def _trace(self, work: Callable[[], object]) -> list[Kernel]:
        _synchronise()
        with profile(activities=[self.activity]) as profiler:
            work()
            _synchronise()
        file = self.folder / "trace.json"
        profiler.export_chrome_trace(str(file))
        return read_trace(file, categories=self.trace_categories)
