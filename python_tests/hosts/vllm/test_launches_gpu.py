"""Real engines on a GPU, launched as people do. With the plugin, each stays within twice the
distance between two stock engines. Run with -s to see the figures."""

import contextlib
import os
import re
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from typing import NamedTuple

import pytest

import speculation
from mlafuse.fusions import AROUND_EXPERTS
from sparse_forcing import PYTORCH_NORMS
from speculation import in_small_batches, other_drafts, rescored, speculated
from startup_log import fused_layers
from teacher_forcing import ARGUMENTS, distance, log_probabilities, sleep_and_wake

pytestmark = [pytest.mark.gpu, pytest.mark.vllm]

LAYERS = 3
PHASES = ("prefill", "decode", "small")
# Name: shape, weights, changes to the config, and the longest prompt.
MODELS = {
    "moe": ("deepseek", "block", {}, 700),
    "glm": (
        "glm",
        "token",
        {"indexer_types": ["full", "shared", "full"], "index_share_for_mtp_iteration": True}
        | {"num_attention_heads": 16, "num_key_value_heads": 16},
        5000,
    ),
}
TWO_RANKS = {
    "worker_cls": "one_gpu_worker.Worker",
    "distributed_executor_backend": "mp",
    "disable_custom_all_reduce": True,
    "tensor_parallel_size": 2,
    "enforce_eager": True,
    "attention_config": {"sparse_mla_shard_q_min_tokens": 128},
}
LAUNCHES = {
    "trainer": {"enable_sleep_mode": True},
    "default": {"kv_offloading_size": 0.25},
    "uva offload": {"cpu_offload_gb": 0.15},
    "prefetch offload": {"offload_group_size": 1, "offload_num_in_group": 1},
    "tensor parallel": TWO_RANKS,
    "context parallel": TWO_RANKS | {"decode_context_parallel_size": 2},
    "expert parallel": TWO_RANKS | {"enable_expert_parallel": True},
    "pipeline parallel": TWO_RANKS | {"tensor_parallel_size": 1, "pipeline_parallel_size": 2},
    "no group pattern": {
        "worker_cls": "groupless_worker.Worker",
        "linear_backend": "triton",
        "hf_overrides": {"llama_4_scaling": {"original_max_position_embeddings": 64, "beta": 0.2}},
    },
    "mtp": speculation.MTP,
}
# These change stock's answers too, so they are held to stock engines launched the same way.
OWN_PEERS = ("mtp", "eagle3", "no group pattern")
GRAPHS = {
    "decode_cudagraph_capture_request_sizes": [1, 8, 24, 64],
    "prefill_cudagraph_capture_token_sizes": [64, 128],
}


class Run(NamedTuple):
    model: str
    launch: str
    variant: str = "mlafuse"


def checkpoint(folder, name, seed):
    from models import MOE, MTP, write_checkpoint

    shape, weights, changes, _ = MODELS[name]
    changes = MOE | MTP | changes
    return write_checkpoint(folder / f"{name}-{seed}", shape, weights, LAYERS, seed, **changes)


def engine_arguments(run, folder):
    from engines import LAZY, VARIANTS

    longest = MODELS[run.model][3]
    sizes = {"max_model_len": longest + 192, "max_num_batched_tokens": 256, "max_num_seqs": 64}
    cache = {"kv_cache_dtype": "fp8", "kv_cache_memory_bytes": 1 << 27}
    arguments = LAZY | sizes | cache | {"moe_backend": "triton"} | VARIANTS[run.variant]
    arguments |= speculation.eagle3(folder) if run.launch == "eagle3" else LAUNCHES[run.launch]
    if "speculative_config" not in arguments:
        arguments |= ARGUMENTS
    if not arguments.get("enforce_eager"):
        arguments["compilation_config"] = dict(GRAPHS)
    if (run.model, run.variant) == ("glm", "stock-eager"):
        arguments |= PYTORCH_NORMS
    return arguments


def run_engine(run, checkpoints):
    from engines import Engine

    folder, longest = checkpoints[run.model, 0].result(), MODELS[run.model][3]
    first = checkpoints[run.model, 1].result() if run.launch == "trainer" else folder
    log = folder / f"{run.launch}-{run.variant}.log"
    with contextlib.closing(Engine(first, log, **engine_arguments(run, folder))) as engine:
        if run.launch in ("mtp", "eagle3"):
            small = engine.call(in_small_batches, longest)
            return engine.call(speculated, longest) | {"small": small, "log": log.read_text()}
        found = engine.call(log_probabilities, longest)
        if (run.launch, run.variant) == ("default", "mlafuse"):
            found["restored"] = engine.call(log_probabilities, longest, 40, True)
        if run.launch == "trainer":
            for step, weights in (("woken", None), ("reloaded", folder)):
                engine.call(sleep_and_wake, weights)
                found[step] = engine.call(log_probabilities, longest)
    return found | {"log": log.read_text()}


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    """Every engine that a selected test needs, started side by side."""
    wanted = {}
    for item in request.session.items:
        if item.module is request.module:
            run = Run(item.callspec.params["model"], item.callspec.params["launch"])
            peer = run if run.launch in OWN_PEERS else Run(run.model, "default")
            peers = (
                peer._replace(variant=variant) for variant in ("stock", "stock-eager", "mlafuse")
            )
            wanted |= dict.fromkeys([*peers, run])
    folder = tmp_path_factory.mktemp("models")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        keys = sorted(
            {(run.model, seed) for run in wanted for seed in (0, run.launch == "trainer")}
        )
        checkpoints = {key: pool.submit(checkpoint, folder, key[0], int(key[1])) for key in keys}
        yield {run: pool.submit(run_engine, run, checkpoints) for run in wanted}


def peers(runs, model, launch="default"):
    return [runs[model, launch, variant].result() for variant in ("stock", "stock-eager")]


def assert_close(runs, model, label, got, want=None):
    stock, other = peers(runs, model, label if label in OWN_PEERS else "default")
    noise = {phase: distance(stock, other, phase) for phase in PHASES}
    found = {phase: distance(got, want or stock, phase) / noise[phase] for phase in PHASES}
    print(
        f"\n{model}, {label}:", *(f"{k} {found[k]:.2f} x {noise[k]:.4f}" for k in found), sep="  "
    )
    assert all(ratio <= 2 for ratio in found.values())


def assert_fused(log, layers):
    for fusion in ("rope_store", "concat_k"):
        assert f"{fusion}: fused in {layers} of {layers} layers" in log
    assert re.search(r"input_norm_quant: fused in .*q_norm_quant: fused in", log, re.DOTALL)


@pytest.mark.parametrize(
    ("model", "launch"),
    [*product(MODELS, list(LAUNCHES)[1:6]), *product(["moe"], list(LAUNCHES)[6:-1])],
)
def test_same_answers(runs, model, launch):
    got = runs[model, launch, "mlafuse"].result()
    assert_fused(got["log"], 2 if launch == "pipeline parallel" else LAYERS)
    assert_close(runs, model, launch, got)


@pytest.mark.parametrize("launch", ["default"])
@pytest.mark.parametrize("model", MODELS)
def test_a_prefix_restored_from_the_cpu(runs, model, launch):
    assert_close(runs, model, "restored", runs[model, launch, "mlafuse"].result()["restored"])


@pytest.mark.parametrize("launch", ["trainer"])
@pytest.mark.parametrize("model", MODELS)
def test_sleep_and_other_weights_give_a_fresh_engines_answers(runs, model, launch):
    got, fresh = (runs[model, name, "mlafuse"].result() for name in (launch, "default"))
    assert_fused(got["log"], LAYERS)
    assert distance(got, fresh, "decode") > 0.5
    assert_close(runs, model, "woken against before", got["woken"], got)
    assert_close(runs, model, "reloaded against fresh", got["reloaded"], fresh)


def unquantised_engine(folder, model):
    """Stock, with the same weights in 16 bits and a 16-bit cache."""
    from engines import LAZY, VARIANTS, Engine
    from models import write_widened

    widened = write_widened(checkpoint(folder, model, 0), folder / "widened")
    sizes = {"max_model_len": MODELS[model][3] + 192, "kv_cache_memory_bytes": 1 << 28}
    arguments = LAZY | VARIANTS["stock-eager"] | sizes | {"moe_backend": "triton"}
    return Engine(widened, widened / "log", max_num_batched_tokens=1024, **arguments)


@pytest.mark.parametrize(("model", "launch"), [("moe", "mtp"), ("glm", "mtp"), ("moe", "eagle3")])
def test_small_batches_are_no_further_from_16_bits_than_stock(runs, tmp_path, model, launch):
    """Our kernels for them skip some of stock's FP8 roundings, so stock is no yardstick there."""
    with contextlib.closing(unquantised_engine(tmp_path, model)) as engine:
        ours, stock = (
            engine.call(rescored, runs[model, launch, variant].result()["small"])["verify"]
            for variant in ("mlafuse", "stock")
        )
    print(f"\n{model}, {launch}: small batches {ours / stock:.2f} x {stock:.4f}")
    assert ours <= 1.25 * stock


@pytest.mark.parametrize(("model", "launch"), [("moe", "mtp"), ("glm", "mtp"), ("moe", "eagle3")])
def test_speculation(runs, model, launch):
    got, (stock, other) = runs[model, launch, "mlafuse"].result(), peers(runs, model, launch)
    assert_fused(got["log"], LAYERS + 1)
    if launch == "mtp":  # The draft is the last of these layers.
        fused = fused_layers(got["log"])
        assert fused["projections"] == fused["decode_attention"] == fused["o_proj"] == LAYERS + 1
        expected = {"moe": (1, LAYERS, 0), "glm": (0, 0, LAYERS)}[model]
        assert (fused["dense_mlp"], fused["moe_block"], fused["index_projections"]) == expected
        assert {fused[fusion] for fusion in AROUND_EXPERTS} == {fused["moe_block"]}
    pairs = {
        "prefill": (distance(got, stock, "prefill"), distance(other, stock, "prefill")),
        "verify": (got["verify"], stock["verify"]),
        "draft": (other_drafts(got, stock), other_drafts(other, stock)),
    }
    print(
        f"\n{model}, {launch}:",
        *(f"{k} {a / b:.2f} x {b:.4f}" for k, (a, b) in pairs.items()),
        sep="  ",
    )
    assert all(found <= 2 * noise for found, noise in pairs.values())
