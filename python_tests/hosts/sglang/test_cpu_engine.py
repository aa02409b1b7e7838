"""Real engines on the CPU, with SGLang's FA3 back end and an FP8 pool, over the reference ops."""

import contextlib
import re

import pytest

import sglang_on_cpu
from mlafuse.hardware import CPU
from mlafuse.settings import Backend
from posing import ISOLATION
from sglang_forcing import distances, fused_layers, log_probabilities, predicted_layers

pytestmark = pytest.mark.sglang

LAYERS, PAGE = 2, 4
SMALL = {"hidden_size": 256, "intermediate_size": 256, "q_lora_rank": 128, "moe_layer_freq": 1}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 2}
ARGUMENTS = {
    "device": "cpu",
    "attention_backend": "fa3",
    "kv_cache_dtype": "fp8_e4m3",
    "page_size": PAGE,
    "context_length": 256,
    "chunked_prefill_size": 64,
    "cuda_graph_bs_decode": None,
    "cuda_graph_bs_prefill": None,
    "disable_overlap_schedule": True,
}
CASES = {"no prefix": (3, 0, 19), "a shared prefix": (3, 32, 17), "chunks": (1, 0, 150)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    from models import write_checkpoint

    return write_checkpoint(tmp_path_factory.mktemp("model"), "deepseek", "bf16", LAYERS, **SMALL)


@pytest.fixture(scope="module")
def runs(folder):
    """Each variant's log-probabilities and log."""
    from sglang_engines import PLUGIN, SglangEngine

    variants = {
        "stock": ({}, ARGUMENTS),
        "16-bit cache": ({}, ARGUMENTS | {"kv_cache_dtype": "auto"}),
        "mlafuse": (PLUGIN | {"MLAFUSE_BACKEND": "reference"}, ARGUMENTS),
    }
    with contextlib.ExitStack() as stack:
        engines = {}
        for name, (environment, arguments) in variants.items():
            environment |= ISOLATION | {"TRITON_INTERPRET": "1"}
            given = folder, folder / name, environment, sglang_on_cpu.install
            engines[name] = stack.enter_context(
                contextlib.closing(SglangEngine(*given, **arguments))
            )
        return {
            name: (engine.call(log_probabilities, CASES), (folder / name).read_text())
            for name, engine in engines.items()
        }


def test_the_plugin_moves_the_answers_less_than_the_fp8_cache_does(runs):
    noise = distances(runs["stock"][0], runs["16-bit cache"][0])
    found = distances(runs["stock"][0], runs["mlafuse"][0])
    print(noise, found)
    assert all(found[key] < noise[key] for key in noise)


def test_the_adapter_decides_what_explain_predicts(runs, folder):
    fused = fused_layers(runs["mlafuse"][1])
    assert fused == dict.fromkeys(["rope_store", "decode_query", "store_kv", "gather_kv"], LAYERS)
    assert fused == predicted_layers(folder, CPU, ARGUMENTS, backend=Backend.REFERENCE)


def test_pool_and_staging_buffer_together_fill_the_hosts_budget(runs):
    stock, ours = (
        int(re.findall(r"max_total_num_tokens=(\d+)", runs[name][1])[0])
        for name in ("stock", "mlafuse")
    )
    pool, staging = 576 * LAYERS, 576 * 2
    assert 0 <= sglang_on_cpu.KV_BUDGET - stock * pool < PAGE * pool
    spare = sglang_on_cpu.KV_BUDGET - ours * pool - (ours + PAGE) * staging
    assert 0 <= spare < PAGE * (pool + staging)
