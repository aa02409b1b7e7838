"""What the fork server of vLLM's CPU engines imports, so that no engine spends time on it."""

import gc
import multiprocessing
import os

import torch._inductor.compile_fx  # noqa: F401
import vllm.entrypoints.llm
import vllm.model_executor.layers.quantization.online.base
import vllm.model_executor.models.deepseek_v2  # noqa: F401
from vllm.v1.executor import multiproc_executor

import cpu_worker  # noqa: F401
from posing import inspect_models_in_process

inspect_models_in_process()
# Ranks are forked, as on a GPU, unless a launch says otherwise. The CPU platform would spawn them.
multiproc_executor.get_mp_context = lambda: multiprocessing.get_context(
    os.environ.get("RANK_START_METHOD", "fork")
)
gc.freeze()  # An engine collects garbage several times while it starts.
