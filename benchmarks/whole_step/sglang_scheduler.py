"""SGLang's scheduler process, with the benchmark's weights and caches, and a clock on its steps."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from whole_step import caches, gpu, sglang_heads, weights

# The methods that `Engine.collective_rpc` gains. Each writes JSON to the given `file`.
STEPS, MEMORY = "whole_step_steps", "whole_step_memory"
RELEASE, MARK = "whole_step_release", "whole_step_mark"
_AMPLE_BYTES = 64 << 30


def run(*args: Any, **kwargs: Any) -> None:
    """Stands in for `run_scheduler_process`."""
    from sglang.srt.managers.scheduler import Scheduler, run_scheduler_process
    from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
    from sglang.srt.mem_cache.memory_pool import MLATokenToKVPool
    from sglang.srt.model_loader import loader

    loader.initialize_dummy_weights = load_weights
    weights.share_experts()
    MLATokenToKVPool._create_buffers = _create_overlapping_buffers
    # On a crowded GPU, SGLang would shrink the cache to what fits if its layers did not overlap.
    KVCacheConfigurator._profile_available_bytes = lambda self, free_before_loading: _AMPLE_BYTES
    steps = _record_steps(Scheduler)
    methods = {MEMORY: gpu.memory_at_rest, RELEASE: gpu.release_memory, MARK: gpu.mark}
    _answer_calls(Scheduler, {STEPS: steps.copy, **methods})
    run_scheduler_process(*args, **kwargs)


def load_weights(model: Any) -> None:
    """Stands in for SGLang's dummy weights, and makes a DeepSeek-V4 model work as a rank does."""
    if type(model).__name__ == "DeepseekV4ForCausalLM":
        sglang_heads.pad_as_a_rank()
    weights.randomise(model)


def _create_overlapping_buffers(pool: Any) -> None:
    """The indexer's keys stay apart: padding is written to their first slot, and may be NaN."""
    models = [
        torch.empty(rows, 1, pool.kv_cache_dim, dtype=pool.store_dtype, device="meta")
        for rows in map(pool.layer_buffer_rows, range(pool.layer_num))
    ]
    pool.kv_buffer = caches.overlapping(models, device=pool.device, page_length=pool.page_size)


def _record_steps(scheduler: Any) -> list[tuple[float, int]]:
    """A list that always has the end and the batch size of each decode step since a prefill."""
    steps: list[tuple[float, int]] = []
    original = scheduler.process_batch_result

    def process_batch_result(self: Any, batch: Any, result: Any) -> None:
        decodes, requests = batch.forward_mode.is_decode(), len(batch.reqs)
        original(self, batch, result)  # waits for the step's tokens to leave the GPU
        if decodes:
            steps.append((time.perf_counter(), requests))
        else:
            steps.clear()

    scheduler.process_batch_result = process_batch_result
    return steps


def _answer_calls(scheduler: Any, methods: dict[str, Callable[[], object]]) -> None:
    from sglang.srt.managers.io_struct import RpcReqOutput

    def handle_rpc_request(self: Any, request: Any) -> Any:
        Path(request.parameters["file"]).write_text(json.dumps(methods[request.method]()))
        return RpcReqOutput(success=True, message="")

    scheduler.handle_rpc_request = handle_rpc_request
