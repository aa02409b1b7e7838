"""Real engines on a GPU: with the plugin, teacher-forced log-probabilities stay within twice the
distance between two stock variants on the same back end. Run with -s to see the figures."""

import contextlib
import os
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import pytest

import sglang_forcing as forcing
from mlafuse.fusions import AFTER_ATTENTION
from mlafuse.hardware import GPUS
from models import MOE, MTP, WEIGHTS, write_checkpoint
from sglang_engines import MTP as SPECULATING
from sglang_engines import OTHER_KERNELS, PLUGIN, SglangEngine
from sglang_faults import after_the_proof, load_key_scales
from startup_log import fused_layers

pytestmark = [pytest.mark.gpu, pytest.mark.sglang]

LAYERS = 4
FP8 = {"kv_cache_dtype": "fp8_e4m3"}
FA3, FLASHINFER, FLASHMLA, TRITON = (
    {"attention_backend": name} for name in ("fa3", "flashinfer", "flashmla", "triton")
)
NORMS = {"input_norm_quant", "q_norm_quant"}
ALL = NORMS | {"rope_store", "decode_query", "concat_k", "store_kv", "gather_kv", "projections"}
ALL |= {"decode_attention", "o_proj"}
UNABSORBED = {"decode_query", "projections", "decode_attention"}
STREAMING = {"projections", "decode_attention", "o_proj"}
INTERLEAVED = ALL - {"gather_kv"} | {"index_projections", "sparse_attention"}
SPARSE = INTERLEAVED | {"indexer"}
EXPERTS = MOE | MTP | {"first_k_dense_replace": 2}


def ignoring(*names):
    """Per-token FP8 but for these projections of layer 1. Elsewhere W_UK stays FP8."""
    ignore = ["lm_head", *(f"model.layers.1.self_attn.{name}" for name in names)]
    return {"weights": "token", "quantization_config": WEIGHTS["token"] | {"ignore": ignore}}


CHECKPOINTS = {
    "block": {},
    "retrained": {"seed": 1},
    "experts": EXPERTS,
    "sparse": {"shape": "sparse"} | EXPERTS,
    # As GLM-5 has it: SGLang fuses the indexer, and some layers reuse a selection.
    "sharing": {"shape": "sparse", "indexer_rope_interleave": True}
    | {"indexer_types": ["full", "shared"] * 2},
    "interleaved": {"shape": "sparse", "indexer_rope_interleave": True} | EXPERTS,
    "token": ignoring("kv_b_proj"),
    "q_proj": ignoring("kv_b_proj", "kv_a_proj_with_mqa")
    | {"q_lora_rank": None, "hidden_size": 2048, "rope_scaling": None},
    "scaling": {"llama_4_scaling": {"original_max_position_embeddings": 16, "beta": 0.2}},
}


@dataclass(frozen=True)
class Launch:
    checkpoint: str
    arguments: dict
    fused: set  # in every layer
    like: str | None = None  # a launch whose stock engines must give the same answers
    script: object = forcing.log_probabilities
    starts_from: str | None = None  # a checkpoint that the script replaces
    in_scheduler: object = None
    mlps: bool = True  # whether each layer has `moe_block` or `dense_mlp`


LAUNCHES = {
    "fa3": Launch("block", FP8 | FA3, ALL - {"concat_k"}),
    "sparse": Launch("sparse", FP8, SPARSE),
    "flashmla": Launch("block", FP8 | FLASHMLA, ALL),
    "flashinfer": Launch("block", FP8 | FLASHINFER, ALL - {"decode_attention"}),
    "fa3-bf16": Launch("experts", FA3, ALL - {"gather_kv", "store_kv"}),
    "interleaved": Launch("interleaved", FP8, INTERLEAVED),
}


def variation(like, arguments=(), **changes):
    launch = LAUNCHES[like]
    return replace(launch, like=like, arguments=launch.arguments | dict(arguments), **changes)


def speculating(checkpoint, arguments, fused):
    return Launch(checkpoint, arguments | SPECULATING, fused, in_scheduler=forcing.steer_drafts)


HICACHE = {"enable_hierarchical_cache": True, "hicache_ratio": 8, "max_total_tokens": 10240}
EVICTING = partial(forcing.log_probabilities, evict=12288)
LAUNCHES |= {
    "mtp-fa3": speculating("experts", FP8 | FA3, ALL - {"concat_k"}),
    "mtp-sparse": speculating("sparse", FP8, SPARSE),
    "mtp-interleaved": speculating("interleaved", FP8, INTERLEAVED),
    "hicache-interleaved": variation("interleaved", HICACHE, script=EVICTING),
    "reload": variation("fa3", script=forcing.after_a_reload, starts_from="retrained"),
    "sleep": variation(
        "fa3", {"enable_memory_saver": True}, script=forcing.after_a_sleep, starts_from="retrained"
    ),
    "hicache": variation("fa3", HICACHE, script=EVICTING),
    "hicache-sparse": variation("sparse", HICACHE, script=EVICTING),
    "offload": variation(
        "fa3", {"cpu_offload_gb": 1}, fused=ALL - STREAMING - {"concat_k"}, mlps=False
    ),
    # Its stock engines have no k_scale, with which they would be wrong.
    "k-scale": variation("flashmla", in_scheduler=partial(load_key_scales, 0.25)),
    "mtp-flashmla": speculating("experts", FP8 | FLASHMLA, ALL),
    "mtp-flashinfer": speculating(
        "experts", FP8 | FLASHINFER, ALL - {"gather_kv", "decode_attention"}
    ),
    "sparse-sharing": Launch("sharing", {}, INTERLEAVED - {"index_projections", "store_kv"}),
    "fa3-pages": Launch(
        "token", FP8 | FA3 | {"page_size": 16}, ALL - UNABSORBED - {"concat_k"}, mlps=False
    ),
    "flashmla-bf16": Launch(
        "q_proj", FLASHMLA, ALL - UNABSORBED - {"q_norm_quant", "gather_kv", "store_kv"}, mlps=False
    ),
    # What SM120 and, without AITER, ROCm default to.
    "triton": Launch(
        "scaling",
        FP8 | TRITON | {"fp8_gemm_runner_backend": "triton"},
        ALL - {"gather_kv", "decode_attention"},
    ),
}


def unseen(like, plant, *arguments):
    """A fault that comes after the start-up proof, which would have caught it."""
    return variation(like, in_scheduler=partial(after_the_proof, partial(plant, *arguments)))


FAULTS = {
    "wrong-rope": unseen("fa3", forcing.break_rope, "rope_store"),
    "wrong-scale": unseen("fa3", forcing.break_a_scale),
    "wrong-projections": unseen("fa3", forcing.break_rope, "decode_prologue"),
    "wrong-indexer": unseen("sparse", forcing.break_rope, "indexer"),
    "wrong-index-projections": unseen("interleaved", forcing.break_the_projected_indexer),
}
DETERMINISTIC = Launch(
    "block",
    FP8 | FA3 | {"enable_deterministic_inference": True},
    {"store_kv", "gather_kv"},
    mlps=False,
)
EVERY = LAUNCHES | FAULTS | {"deterministic": DETERMINISTIC}


class Run(NamedTuple):
    answers: dict
    log: str
    drafts: dict | None


def checkpoint(folder, name):
    given = {"shape": "deepseek", "weights": "block", "moe_layer_freq": 1} | CHECKPOINTS[name]
    return write_checkpoint(folder / name, layers=LAYERS, **given)


def run_engine(models, name, variant):
    launch = EVERY[name]
    arguments, folder = {"max_total_tokens": 32768} | launch.arguments, models[launch.checkpoint]
    log, drafts = (folder.result() / f"{name}-{variant}.{kind}" for kind in ("log", "drafts"))
    environment = {"DRAFTS": str(drafts)} | (PLUGIN if variant == "mlafuse" else {})
    if variant == "other":
        chosen = (
            {"fp8_gemm_runner_backend": "auto"} if "fp8_gemm_runner_backend" in arguments else {}
        )
        arguments |= OTHER_KERNELS | chosen
        environment["USE_TRITON_W8A8_FP8_KERNEL"] = "1"
    first = models[launch.starts_from or launch.checkpoint].result()
    engine = SglangEngine(first, log, environment, launch.in_scheduler, **arguments)
    with contextlib.closing(engine):
        answers = engine.call(launch.script, *[folder.result()] * bool(launch.starts_from))
    return Run(answers, log.read_text(), forcing.read_drafts(drafts) if drafts.exists() else None)


def engines_of(name):
    stock = EVERY[name].like or name
    return [(name, "mlafuse"), (stock, "stock"), (stock, "other")][: 3 - (name == "deterministic")]


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    """A launch's folder and runs. The engines of all selected tests start side by side."""
    items = [item for item in request.session.items if item.module is request.module]
    names = [item.callspec.params["name"] for item in items]
    wanted = dict.fromkeys(key for name in names for key in engines_of(name))
    kinds = [it for name in names for it in (EVERY[name].checkpoint, EVERY[name].starts_from) if it]
    folder = tmp_path_factory.mktemp("models")
    with ThreadPoolExecutor() as writers, ThreadPoolExecutor(os.cpu_count()) as starters:
        models = {kind: writers.submit(checkpoint, folder, kind) for kind in dict.fromkeys(kinds)}
        started = {key: starters.submit(run_engine, models, *key) for key in wanted}
        yield lambda name: (
            models[EVERY[name].checkpoint].result(),
            *(started[key].result() for key in engines_of(name)),
        )


def ratios(name, ours, stock, other):
    noise = forcing.distances(stock.answers, other.answers)
    found = forcing.distances(ours.answers, stock.answers)
    if stock.drafts:
        noise |= dict(enumerate(forcing.disagreement(stock.drafts, other.drafts)))
        found |= dict(enumerate(forcing.disagreement(stock.drafts, ours.drafts)))
    print(f"\n{name}:", *(f"{found[key]:.3f}/{noise[key]:.3f}" for key in found))
    return [found[key] / noise[key] for key in found]


def assert_planned(name, folder, log):
    launch, fused = EVERY[name], fused_layers(log)
    layers = LAYERS + ("speculative_algorithm" in launch.arguments)
    assert {fusion for fusion in fused if fused[fusion] == layers} - AFTER_ATTENTION == launch.fused
    assert fused["moe_block"] + fused["dense_mlp"] == layers * launch.mlps
    if launch.mlps:
        assert fused["moe_norm_quant"] == fused["moe_block"]
    assert bool(fused["index_projections"]) == (
        launch.checkpoint in ("sparse", "sharing", "interleaved")
    )
    assert fused == forcing.predicted_layers(folder, GPUS["sm90"], launch.arguments)


@pytest.mark.parametrize("name", LAUNCHES)
def test_same_answers(runs, name):
    folder, ours, stock, other = runs(name)
    assert all(ratio <= 2 for ratio in ratios(name, ours, stock, other))
    assert_planned(name, folder, ours.log)
    assert "mlafuse 0" not in stock.log
    assert set(re.findall(r"Prefill batch.*cuda graph: (\w+)", ours.log)) == {"True", "False"}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(runs, name):
    assert max(ratios(name, *runs(name)[1:])) > 2


@pytest.mark.parametrize("name", ["deterministic"])
def test_deterministic_mode_gives_the_same_bits(runs, name):
    folder, ours, stock = runs(name)
    assert set(forcing.distances(ours.answers, stock.answers).values()) == {0}
    assert_planned(name, folder, ours.log)
