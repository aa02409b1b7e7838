"""`vllm serve` under load, with a cache so small that it preempts. Run with -s for the figures."""

import asyncio
import contextlib
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import load
from engines import ENVIRONMENT, LAZY, VARIANTS, Engine
from mlafuse.fusions import AROUND_EXPERTS
from models import MOE, VOCABULARY, write_checkpoint
from serving import serving
from startup_log import assert_fused
from teacher_forcing import biased_scores

pytestmark = [pytest.mark.gpu, pytest.mark.vllm]

LAYERS, REQUESTS, CLIENTS, LONGEST = 3, 3000, 64, 1024
ENGINE = LAZY | {"max_model_len": LONGEST, "max_num_batched_tokens": 256, "max_num_seqs": CLIENTS}
ENGINE |= {"kv_cache_dtype": "fp8", "kv_cache_memory_bytes": 1 << 27}
SERVER = VARIANTS["mlafuse"] | {
    "gpu_memory_utilization": 0.02,
    "num_gpu_blocks_override": 72,
    "worker_extension_cls": "watched_worker.Extension",
}
COUNTERS = {"preempted": "num_preemptions_total", "cached tokens": "prefix_cache_hits_total"}


async def drive(url, requests, memory_log):
    import aiohttp

    async def send(request):
        body = {"prompt": request.prompt, "max_tokens": request.steps, "temperature": 0}
        body |= {"logit_bias": {request.forced: 100}, "logprobs": 0, "stream": request.cancelled}
        body |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
        async with session.post("/v1/completions", json=body) as reply:
            assert reply.status == 200, await reply.text()
            if request.cancelled:
                found = json.loads((await reply.content.readline()).removeprefix(b"data: "))
                reply.close()
            else:
                found = await reply.json()
        [choice] = found["choices"]
        assert set(choice["token_ids"]) == {request.forced}
        return choice["logprobs"]["token_logprobs"]

    async with aiohttp.ClientSession(url) as session:
        scores, memory = await load.run(send, requests, CLIENTS, memory_log)
        metrics = await (await session.get("/metrics")).text()

    def metric(name):
        return sum(map(float, re.findall(rf"^vllm:{name}{{.*}} (\S+)$", metrics, re.MULTILINE)))

    assert metric("num_requests_running") == metric("kv_cache_usage_perc") == 0
    counts = {label: metric(name) for label, name in COUNTERS.items()}
    # The server counts only the requests that it saw to their end.
    return scores, memory, counts | {"cancelled": len(requests) - metric("request_success_total")}


def stock_scores(model, variant, sample):
    engine = Engine(model, model / f"{variant}.log", **ENGINE | VARIANTS[variant])
    with contextlib.closing(engine):
        return dict(zip(sample, engine.call(biased_scores, list(sample.values())), strict=True))


def test_thousands_of_mixed_requests(tmp_path):
    model = write_checkpoint(tmp_path, "deepseek", "block", LAYERS, **MOE)
    requests = load.traffic(REQUESTS, LONGEST, VOCABULARY)
    log, memory_log = model / "serve.log", model / "memory"
    flags = [
        f"--{name.replace('_', '-')}={value if isinstance(value, str) else json.dumps(value)}"
        for name, value in (ENGINE | SERVER).items()
    ]
    paths = filter(None, [str(Path(load.__file__).parent), os.environ.get("PYTHONPATH")])
    env = ENVIRONMENT | {"MEMORY_LOG": str(memory_log), "PYTHONPATH": os.pathsep.join(paths)}
    with ThreadPoolExecutor() as pool:
        variants, sample = ("stock", "stock-eager"), load.sample(requests)
        peers = [pool.submit(stock_scores, model, variant, sample) for variant in variants]
        with serving(model, log, *flags, env=env) as url:
            start = log.read_text()
            found = asyncio.run(drive(url, requests, memory_log))
        load.assert_sound(requests, *found, *(peer.result() for peer in peers))
    everywhere = dict.fromkeys(("projections", "decode_attention", "o_proj"), LAYERS)
    assert_fused(log.read_text(), dense_mlp=1, moe_block=LAYERS - 1, **everywhere)
    assert_fused(log.read_text(), **dict.fromkeys(AROUND_EXPERTS, LAYERS - 1))
    # Without a tokenizer, stock's start prints tracebacks as warnings.
    assert "ERROR" not in log.read_text() and "Traceback" not in log.read_text()[len(start) :]
