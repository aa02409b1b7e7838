"""Real engines on a GPU: with the plugin, teacher-forced log-probabilities stay within twice the
distance between stock's own eager and compiled modes. Run with -s to see the figures."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from startup_log import assert_fused
from teacher_forcing import ARGUMENTS, distance, launches, log_probabilities, with_fault

pytestmark = [pytest.mark.gpu, pytest.mark.vllm]

PHASES = ("prefill", "decode", "small")
FAULTS = ("rope", "projections", "cache scale", "activation scale")
FP8_CACHE = {"kv_cache_dtype": "fp8"}
SCALED_CACHE = FP8_CACHE | {"worker_cls": "scaled_worker.Worker"}
# Name: shape, weights, engine arguments, and the norms that are ours when compiled and when not.
MODELS = {
    # `dense_mlp` takes its input in 16 bits, so the norm before it stays vLLM's.
    "block": ("deepseek", "block", SCALED_CACHE, (6, 6)),
    "token": ("deepseek", "token", FP8_CACHE, (9, 6)),
    # Its attention back end decodes any chunk of up to 512 tokens.
    "bf16": ("deepseek", "bf16", {"max_num_batched_tokens": 640}, (9, 3)),
    "q_proj": ("deepseek", "token", {"attention_backend": "TRITON_MLA"}, (6, 3)),
    "llama-block": ("llama", "block", {}, (6, 0)),
    "llama-token": ("llama", "token", {}, (6, 0)),
    "llama-static": ("llama", "static", {}, (6, 0)),
}
# Name: the fusions of small batches that are on in every layer. The rest of them are in none.
SMALL_BATCHES = ("projections", "decode_attention", "o_proj", "dense_mlp")
FUSED = {
    "block": SMALL_BATCHES,
    "token": SMALL_BATCHES[:3],
    "bf16": SMALL_BATCHES[:3],
    "q_proj": ("o_proj",),
}
# Model, our variant, and the stock variant that it must agree with.
CONTESTS = [
    *((name, "mlafuse", "stock") for name in MODELS),
    *((name, "mlafuse-eager", "stock-eager") for name in MODELS if "llama" not in name),
    ("block", "mlafuse-opt-in", "stock"),
]
LAYERS = 3


def checkpoint(folder, name):
    from models import WEIGHTS, write_checkpoint

    shape, weights, *_ = MODELS[name]
    changes = {}
    if name == "q_proj":
        # No query latent, plain RoPE, and one layer whose two input projections differ.
        ignore = ["lm_head", "model.layers.1.self_attn.kv_a_proj_with_mqa"]
        changes = {"q_lora_rank": None, "hidden_size": 2048, "rope_scaling": None}
        changes["quantization_config"] = WEIGHTS[weights] | {"ignore": ignore}
    return write_checkpoint(folder / name, shape, weights, LAYERS, **changes)


def run_engine(model, name, variant):
    from engines import LAZY, VARIANTS, Engine, variant_arguments

    _, weights, arguments, _ = MODELS[name]
    if variant == "mlafuse-opt-in":
        arguments = arguments | variant_arguments(weights, "opt-in") | VARIANTS["mlafuse"]
    else:
        arguments = arguments | VARIANTS[variant]
    sizes = {"max_model_len": 1024, "max_num_batched_tokens": 256, "max_num_seqs": 64}
    folder = model.result()
    log = folder / f"{variant}.log"
    engine = Engine(
        folder, log, kv_cache_memory_bytes=1 << 27, **LAZY | sizes | ARGUMENTS | arguments
    )
    with contextlib.closing(engine):
        results = engine.call(log_probabilities)
        if (name, variant) == ("block", "mlafuse-eager"):
            results |= {fault: engine.call(with_fault, fault) for fault in FAULTS}
        results["launches"] = engine.call(launches)
    return results | {"log": log.read_text()}


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    """Every engine that a selected test needs, started side by side."""
    from engines import needed_by

    wanted = needed_by(request)
    folder = tmp_path_factory.mktemp("models")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        names = dict.fromkeys(name for name, _ in wanted)
        models = {name: pool.submit(checkpoint, folder, name) for name in names}
        yield {key: pool.submit(run_engine, models[key[0]], *key) for key in wanted}


def noise(runs, name, phase):
    return distance(runs[name, "stock"].result(), runs[name, "stock-eager"].result(), phase)


@pytest.mark.parametrize(("name", "ours", "stock"), CONTESTS)
def test_same_answers(runs, name, ours, stock):
    got, want = runs[name, ours].result(), runs[name, stock].result()
    shape, _, _, norms = MODELS[name]
    around_attention = LAYERS * (shape == "deepseek")
    assert "mlafuse 0" not in want["log"]
    assert got["cached"]
    assert_fused(got["log"], **{it: LAYERS * (it in FUSED.get(name, ())) for it in SMALL_BATCHES})
    ratios = [distance(got, want, phase) / noise(runs, name, phase) for phase in PHASES]
    print(
        f"\n{name}, {ours}: noise",
        *(f"{noise(runs, name, phase):.4f}" for phase in PHASES),
        "ratios",
        *(f"{ratio:.2f}" for ratio in ratios),
    )
    assert all(0 < ratio <= 2 for ratio in ratios)
    assert got["launches"] == {
        "norm_quant": norms[ours.endswith("eager")],
        "rope_store": around_attention,
        "concat_k": around_attention,
    }


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(("name", "ours"), [("block", "mlafuse-eager")])
def test_a_planted_fault_is_caught(runs, name, ours, fault):
    got, want = runs[name, ours].result()[fault], runs[name, "stock-eager"].result()
    ratios = [distance(got, want, phase) / noise(runs, name, phase) for phase in PHASES]
    print(f"\n{fault}: ratios", *(f"{ratio:.2f}" for ratio in ratios))
    assert max(ratios) > 2
