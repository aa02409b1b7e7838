"""Real engines with sparse models on a GPU. vLLM does not compile these, so its own noise is the
distance between its default and an eager engine whose norms are its PyTorch ones. The plugin must
stay within twice that. Run with -s to see the figures."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from mlafuse.fusions import ATTENTION
from sparse_forcing import LONGEST, PYTORCH_NORMS, results, with_sparse_fault
from startup_log import assert_fused, fused_layers
from teacher_forcing import ARGUMENTS, distance

pytestmark = [pytest.mark.gpu, pytest.mark.vllm]

LAYERS = 3
SHARED = {"indexer_types": ["full", "shared", "full"]}
GLM = {"num_attention_heads": 32, "num_key_value_heads": 32}
# Name: shape, weights, changes to the config, cache dtype, and how many fusions are on somewhere.
# FlashMLA takes one path below 32 heads and another from there. A 16-bit cache has its own.
MODELS = {
    "deepseek": ("sparse", "block", {}, "fp8", 12),
    "glm": ("glm", "token", GLM | SHARED, "fp8", 10),
    "bf16": ("sparse", "bf16", SHARED, "auto", 9),
}
CONTESTS = [*((name, "mlafuse") for name in MODELS), ("deepseek", "mlafuse-eager")]
FAULTS = ("rope", "activation scale", "indexer rope", "indexer scale", "projected indexer")
PHASES = ("prefill", "decode", "small", "selection", "decode selection")
# Whole chunks of a prompt run outside the graphs, and shorter ones inside.
GRAPHS = {
    "decode_cudagraph_capture_request_sizes": [1, 8, 24, 64],
    "prefill_cudagraph_capture_token_sizes": [64, 128],
}


def checkpoint(folder, name):
    from models import write_checkpoint

    shape, weights, changes, *_ = MODELS[name]
    return write_checkpoint(folder / name, shape, weights, LAYERS, **changes)


def engine_arguments(name, variant):
    from engines import LAZY, VARIANTS

    arguments = LAZY | VARIANTS[variant] | (PYTORCH_NORMS if variant == "stock-eager" else {})
    if "eager" not in variant:
        arguments["compilation_config"] = dict(GRAPHS)
    sizes = {"max_model_len": LONGEST + 192, "max_num_batched_tokens": 256, "max_num_seqs": 64}
    cache = {"kv_cache_dtype": MODELS[name][3], "kv_cache_memory_bytes": 1 << 28}
    return arguments | sizes | cache | ARGUMENTS


def run_engine(model, name, variant):
    from engines import Engine

    folder = model.result()
    log = folder / f"{variant}.log"
    with contextlib.closing(Engine(folder, log, **engine_arguments(name, variant))) as engine:
        found = engine.call(results)
        if variant == "mlafuse-eager":
            found |= {fault: engine.call(with_sparse_fault, fault) for fault in FAULTS}
    return found | {"log": log.read_text()}


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    """Every engine that a selected test needs, started side by side."""
    from engines import needed_by

    wanted = needed_by(request)
    folder, names = tmp_path_factory.mktemp("models"), dict.fromkeys(name for name, _ in wanted)
    with ThreadPoolExecutor(len(names) + len(wanted)) as pool:
        models = {name: pool.submit(checkpoint, folder, name) for name in names}
        yield {key: pool.submit(run_engine, models[key[0]], *key) for key in wanted}


def ratios(runs, name, label, got):
    """Distances from stock, in units of its own noise."""
    stock, other = (runs[name, variant].result() for variant in ("stock", "stock-eager"))
    assert "mlafuse 0" not in stock["log"] + other["log"]
    noise = {phase: distance(stock, other, phase) for phase in PHASES if phase in got}
    found = {phase: distance(got, stock, phase) / noise[phase] for phase in noise}
    print(f"\n{name}, {label}:", *(f"{k} {found[k]:.2f} x {noise[k]:.4f}" for k in noise), sep="  ")
    return found


@pytest.mark.parametrize(("name", "ours"), CONTESTS)
def test_same_answers(runs, name, ours):
    got = runs[name, ours].result()
    _, weights, changes, _, count = MODELS[name]
    assert len(fused_layers(got["log"])) == count
    assert_fused(
        got["log"],
        index_projections=LAYERS - changes.get("indexer_types", []).count("shared"),
        dense_mlp=LAYERS * (weights == "block"),
        o_proj=LAYERS * (name != "glm"),  # With 32 of GLM's heads, it is too wide.
        **dict.fromkeys(("rope_store", "projections", *ATTENTION), LAYERS),
    )
    assert all(ratio <= 2 for ratio in ratios(runs, name, ours, got).values())


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(("name", "ours"), [("deepseek", "mlafuse-eager")])
def test_a_planted_fault_is_caught(runs, name, ours, fault):
    got = runs[name, ours].result()[fault]
    assert max(ratios(runs, name, fault, got).values()) > 2
