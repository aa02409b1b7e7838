"""A stock and a fused `vllm serve` on one GPU, with the built-in prompts."""

import contextlib
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from compare.test_real_servers import write_tokenizer
from engines import ENVIRONMENT, LAZY
from models import MOE, write_checkpoint
from serving import listening
from startup_log import assert_fused

pytestmark = [pytest.mark.gpu, pytest.mark.vllm]

LAYERS = 3
FLAGS = """--max-model-len 12288 --max-num-batched-tokens 2048 --max-num-seqs 64
    --moe-backend triton --kv-cache-dtype fp8 --kv-cache-memory-bytes 268435456
    --gpu-memory-utilization 0.02"""
GRAPHS = {
    "decode_cudagraph_capture_request_sizes": [1, 4, 16, 64],
    "prefill_cudagraph_capture_token_sizes": [64, 128],
}


def test_a_fused_server_agrees_with_stock(tmp_path, run, capsys):
    model = write_checkpoint(tmp_path / "model", "sparse", "block", LAYERS, **MOE, vocab_size=256)
    write_tokenizer(model)
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, *FLAGS.split()]
    command += ["--kernel-config", json.dumps(LAZY["kernel_config"])]
    command += ["--compilation-config", json.dumps(GRAPHS)]
    starts = [
        listening(command, tmp_path / f"{name}.log", ENVIRONMENT | {"MLAFUSE_ENABLE": switch})
        for name, switch in (("stock", "0"), ("fused", "1"))
    ]
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:
        status, out, error = run(*pool.map(stack.enter_context, starts))
    with capsys.disabled():
        print(out)
    assert (status, error) == (0, "")
    everywhere = dict.fromkeys(("projections", "decode_attention", "sparse_attention"), LAYERS)
    assert_fused((tmp_path / "fused.log").read_text(), moe_block=LAYERS - 1, **everywhere)
    assert "mlafuse 0" not in (tmp_path / "stock.log").read_text()
