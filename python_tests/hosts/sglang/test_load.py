"""An engine under load, with a pool so small that it retracts. Run with -s for the figures."""

import contextlib
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

import load
from models import MOE, VOCABULARY, write_checkpoint
from sglang_engines import OTHER_KERNELS, PLUGIN, SglangEngine
from sglang_forcing import under_load
from startup_log import assert_fused

pytestmark = [pytest.mark.gpu, pytest.mark.sglang]

LAYERS, REQUESTS, CLIENTS, LONGEST = 4, 3000, 64, 1024
ENGINE = {"kv_cache_dtype": "fp8_e4m3", "attention_backend": "fa3", "max_total_tokens": 32768}
CRAMPED = {"max_total_tokens": 4096, "schedule_conservativeness": 0.1}


def stock_scores(model, name, sample, arguments):
    engine = SglangEngine(model, model / f"{name}.log", {}, **ENGINE | arguments)
    with contextlib.closing(engine):
        scores, *_ = engine.call(under_load, list(sample.values()), CLIENTS)
    return dict(zip(sample, scores, strict=True))


def test_thousands_of_mixed_requests(tmp_path):
    model = write_checkpoint(tmp_path, "deepseek", "block", LAYERS, **MOE)
    requests = load.traffic(REQUESTS, LONGEST, VOCABULARY)
    log, memory_log = model / "mlafuse.log", model / "memory"
    environment = PLUGIN | {"MEMORY_LOG": str(memory_log)}
    with ThreadPoolExecutor() as pool:
        variants, sample = {"stock": {}, "other": OTHER_KERNELS}, load.sample(requests)
        peers = [pool.submit(stock_scores, model, it, sample, variants[it]) for it in variants]
        engine = SglangEngine(model, log, environment, load.watch_memory, **ENGINE | CRAMPED)
        with contextlib.closing(engine):
            found = engine.call(under_load, requests, CLIENTS, memory_log)
        load.assert_sound(requests, *found, *(peer.result() for peer in peers))
    everywhere = dict.fromkeys(("projections", "gather_kv", "decode_attention", "o_proj"), LAYERS)
    assert_fused(log.read_text(), dense_mlp=1, moe_block=LAYERS - 1, **everywhere)
    assert not re.search("ERROR|Traceback", log.read_text())
