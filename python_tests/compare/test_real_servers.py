"""A stock and a fused server of each host, on the CPU, over the reference ops."""

import contextlib
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

import serving
from cpu_engines import ENVIRONMENT
from mlafuse.compare import prompts
from models import write_checkpoint
from posing import ISOLATION
from switched_fault import SWITCH_VARIABLE

KEY = "sk-only-for-this-test"
SIZES = {"hidden_size": 256, "intermediate_size": 256, "q_lora_rank": 128, "moe_layer_freq": 1}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4, "vocab_size": 256}
VLLM = """-m vllm.entrypoints.cli.main serve {model} --enforce-eager --max-model-len 96
    --kv-cache-memory-bytes 16777216 --gpu-memory-utilization 0.02 --max-num-batched-tokens 512
    --worker-cls faulty_worker.Worker --distributed-executor-backend uni
    --kernel-config.enable_jit_warmup false"""
SGLANG = """-m sglang_cpu_server --model-path {model} --device cpu --attention-backend fa3
    --context-length 96 --max-total-tokens 1024 --disable-overlap-schedule --sleep-on-idle
    --grammar-backend none --sampling-backend pytorch --skip-server-warmup"""
TOKENS, PROMPTS = 6, 4


def write_tokenizer(folder):
    """A token for each byte."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({name: index for index, name in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="#").save_pretrained(folder)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(VLLM, id="vllm", marks=pytest.mark.vllm),
        pytest.param(SGLANG, id="sglang", marks=pytest.mark.sglang),
    ],
)
def servers(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("servers")
    model = write_checkpoint(folder / "model", "deepseek", "bf16", 2, **SIZES)
    write_tokenizer(model)
    command = [sys.executable, *request.param.format(model=model).split(), "--api-key", KEY]
    path = [str(Path(serving.__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = ENVIRONMENT | ISOLATION | {"PYTHONPATH": os.pathsep.join(path)}
    environment |= {"OMP_NUM_THREADS": "1", "SGLANG_CPU_OMP_THREADS_BIND": "0"}
    environment |= {"SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0"}
    switches = {
        "stock": {SWITCH_VARIABLE: str(folder / "never")},
        "fused": {SWITCH_VARIABLE: str(folder / "fault"), "MLAFUSE_ENABLE": "1"},
    }
    with contextlib.ExitStack() as stack:
        starts = [
            serving.listening(command, folder / f"{name}.log", environment | own)
            for name, own in switches.items()
        ]
        with ThreadPoolExecutor() as pool:
            urls = list(pool.map(stack.enter_context, starts))
        file = folder / "prompts.json"
        file.write_text(json.dumps(prompts.built_in(room=48)[:PROMPTS]))
        flags = "--prompts", file, "--tokens", TOKENS, "--batch-sizes", PROMPTS, "--timeout", 600
        yield SimpleNamespace(urls=urls, flags=flags, folder=folder)


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("MLAFUSE_API_KEY", KEY)


def test_a_fused_server_agrees_with_stock(servers, run):
    log = (servers.folder / "fused.log").read_text()
    assert "reference kernels. Supported: " in log and "rope_store: fused in 2 of 2 layers" in log
    status, out, error = run(*servers.urls, *servers.flags, "--json")
    print(out)
    found = json.loads(out)
    assert (status, found["agree"], error) == (0, True, "")
    assert [batch["size"] for batch in found["batches"]] == [1, PROMPTS]
    assert all(batch["compared_tokens"] > 2 * PROMPTS for batch in found["batches"])


def test_a_fault_in_decode_alone_is_found(servers, run):
    switch = servers.folder / "fault"
    switch.touch()
    try:
        status, out, _ = run(*servers.urls, *servers.flags)
    finally:
        switch.unlink()
    print(out)
    assert (status, out.startswith("THE ANSWERS DIFFER")) == (1, True)


def test_a_wrong_key_is_a_refusal_and_is_not_printed(servers, run, monkeypatch):
    monkeypatch.setenv("MLAFUSE_API_KEY", "sk-wrong")
    status, out, error = run(*servers.urls)
    assert (status, out, "sk-" in error) == (2, "", False)
    assert "HTTP 401 (check MLAFUSE_API_KEY)" in error


def test_a_prompt_that_is_too_long_gives_the_servers_reason(servers, run, tmp_path):
    (tmp_path / "long.txt").write_text("word " * 100)
    status, _, error = run(*servers.urls, "--prompts", tmp_path / "long.txt")
    assert status == 2 and "maximum context length" in error, error
