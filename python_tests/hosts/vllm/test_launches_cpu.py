"""Real vLLM engines of an MoE model on the CPU, launched in ways that one GPU cannot show. Each
stays within twice the distance between stock's compiled and eager modes."""

import contextlib
import re
import socket
from pathlib import Path

import pytest

from cpu_engines import (
    ENGINE,
    ENVIRONMENT,
    MODEL,
    PHASES,
    SIZES,
    SPECULATION_SIZES,
    TWO_RANKS,
    WITH_A_DRAFT,
    CpuEngine,
)
from derived_models import in_kimis_wrapper
from engines import VARIANTS
from models import MOE, write_checkpoint
from posing import run_in_subprocess
from speculation import eagle3, other_drafts, speculated
from teacher_forcing import continued, distance, log_probabilities, stay_idle

pytestmark = pytest.mark.vllm

STOCK, OURS = VARIANTS["stock-eager"], VARIANTS["mlafuse-eager"]
EXPERTS = {"enable_expert_parallel": True}
FEW_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 4}
EVERY_HOOK = {"rope_store", "decode_query", "concat_k", "projections"}


def _data_parallel_ranks():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    for rank in range(2):
        group = {"MASTER_IP": "127.0.0.1", "MASTER_PORT": port, "SIZE": 2}
        variables = group | {"RANK": rank, "RANK_LOCAL": rank}
        environment = {f"VLLM_DP_{name}": str(value) for name, value in variables.items()}
        yield OURS | EXPERTS | {"environment": environment}


def _serve_all(folder):
    folder, results = Path(folder), {}
    model = write_checkpoint(folder / "model", "deepseek", "bf16", 3, **MODEL | MOE | FEW_EXPERTS)

    def start(name, launch, model=model):
        return contextlib.closing(CpuEngine(model, folder / f"{name}.log", **ENGINE | launch))

    def serve(name, launch, call=(log_probabilities, *SIZES), model=model):
        with start(name, launch, model) as engine:
            results[name] = engine.call(*call) | {"log": (folder / f"{name}.log").read_text()}

    serve("stock", STOCK)
    serve("compiled", VARIANTS["stock"])
    serve("expert parallel", TWO_RANKS | EXPERTS | {"tensor_parallel_size": 2})
    busy, idle = _data_parallel_ranks()
    with start("idle rank", idle) as engine:
        engine.submit(stay_idle)
        serve("data parallel", busy)

    store = {"kv_connector_extra_config": {"shared_storage_path": str(folder / "keys")}}
    connector = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"} | store
    connected = {"kv_transfer_config": connector, "max_num_batched_tokens": 256}
    for name, variant in ("producer", OURS), ("stock consumer", STOCK), ("consumer", OURS):
        serve(name, variant | connected, [continued])

    kimi, drafted = in_kimis_wrapper(model), (speculated, *SPECULATION_SIZES)
    draft = eagle3(model) | WITH_A_DRAFT | {"language_model_only": True}
    for name, variant in ("stock kimi", STOCK), ("kimi", OURS):
        serve(name, variant | draft, drafted, kimi)
    return results


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("engines")
    caches = {"VLLM_CACHE_ROOT": str(folder / "cache")}
    return run_in_subprocess(_serve_all, folder, env=ENVIRONMENT | caches)


def _limit(results, phase):
    return 2 * distance(results["stock"], results["compiled"], phase)


def _fused_throughout(run):
    return {name for name, _ in re.findall(r"(\w+): fused in (\d) of \2 layers", run["log"])}


@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize("name", ["expert parallel", "data parallel"])
def test_two_ranks_that_share_the_experts_agree_with_one(results, name, phase):
    assert _fused_throughout(results[name]) == EVERY_HOOK
    assert distance(results[name], results["stock"], phase) <= _limit(results, phase)


@pytest.mark.parametrize("name", ["consumer", "stock consumer"])
def test_another_engine_continues_from_the_keys_that_we_saved(results, name):
    producer, consumer = results["producer"], results[name]
    assert _fused_throughout(producer) == _fused_throughout(results["consumer"]) == EVERY_HOOK
    assert producer["cached"] == 0 and consumer["cached"] > 150
    assert distance(consumer, producer, "decode") <= _limit(results, "decode")


def test_kimis_wrapper_with_eagle3(results):
    got, want = results["kimi"], results["stock kimi"]
    assert "rope_store: fused in 4 of 4 layers" in got["log"]
    assert "projections: fused in 3 of 4 layers" in got["log"]
    assert distance(got, want, "prefill") <= _limit(results, "prefill")
    assert got["verify"] <= _limit(results, "decode")
    assert other_drafts(got, want) <= 0.25  # a near tie may flip; a wrong draft flips nearly all
