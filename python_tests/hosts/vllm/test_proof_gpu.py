"""Faults planted in real engines on a GPU, each of which must be caught before the first request.
Run with -s to see the log."""

import contextlib
import io
import logging
import re
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest

from changed_hosts import with_changed_method
from hosts.vllm.test_proof import doubled, doubled_unseen, scales_by_row
from posing import run_in_subprocess

pytestmark = [pytest.mark.gpu, pytest.mark.vllm]

FORWARD = "vllm.model_executor.layers.mla:MultiHeadLatentAttentionWrapper.forward"
# Name: what plants it in a loaded model, and what the log must say.
FAULTS = {
    "scale layout": (scales_by_row, r"stands input_norm_quant down: .*layer 0"),
    "wrapped linear": (doubled, r"projections: not fused in 1 of 2 layers: .* has hooked"),
    "wrapper that hides": (doubled_unseen, r"stands projections down: in layer 1 .* is off by"),
    "changed function": (contextlib.nullcontext, r"stands .*rope_store.* down: .*Wrapper\.forward"),
}


def _start(model, name):
    from vllm import LLM

    from engines import LAZY, VARIANTS
    from mlafuse.hosts.vllm import adapter

    log, prepare = io.StringIO(), adapter.prepare

    def plant_and_prepare(model, *rest):
        # Not earlier, because vLLM drops handlers when it configures its logging.
        logging.getLogger("vllm.mlafuse").addHandler(logging.StreamHandler(log))
        planted.enter_context(FAULTS[name][0](model))
        return prepare(model, *rest)

    sizes = {"max_model_len": 256, "max_num_batched_tokens": 256, "max_num_seqs": 4}
    memory = {"gpu_memory_utilization": 0.02, "kv_cache_memory_bytes": 1 << 24}
    arguments = LAZY | VARIANTS["mlafuse-eager"] | sizes | memory
    with contextlib.ExitStack() as planted, patch.object(adapter, "prepare", plant_and_prepare):
        # CUTLASS takes a bare pointer to the scales. DeepGEMM would put their layout right.
        LLM(model, skip_tokenizer_init=True, linear_backend="cutlass", **arguments)
    return log.getvalue()


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    from engines import ENVIRONMENT
    from models import write_checkpoint

    folder = tmp_path_factory.mktemp("faults")
    model = write_checkpoint(folder / "model", "deepseek", "block", 2)
    common = ENVIRONMENT | {"MLAFUSE_STRICT": "0", "CUDA_VISIBLE_DEVICES": "0"}
    own = {"changed function": with_changed_method(folder, FORWARD, "positions = positions * 3")}
    with ThreadPoolExecutor(len(FAULTS)) as pool:
        yield {
            name: pool.submit(
                run_in_subprocess, _start, model, name, env=common | own.get(name, {})
            )
            for name in FAULTS
        }


@pytest.mark.parametrize("name", FAULTS)
def test_it_is_caught_at_start_up(logs, name):
    log = logs[name].result()
    print(f"\n{name}:\n{log}")
    assert re.search(FAULTS[name][1], log)
    assert "concat_k: fused in 2 of 2 layers" in log
