"""Real engines on a GPU with a rank of DeepSeek-V4-Flash, in three layers, with MTP and without.

The experts are FlashInfer's, as by default, or in one launch Marlin's.

The plugin must stay within twice stock's own noise, which is the distance between a stock engine's
answers before and after its embedding is nudged. Run with -s to see the figures.

SGLang pads a rank's 16 heads to FlashMLA's 64 only under tensor parallelism, and one GPU stands for
a rank here. So the engines are made to pad them as that rank would.
"""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import fmean

import pytest

import sglang_changes as changes
import sglang_forcing as forcing
import v4_checkpoint
from mlafuse.hosts.sglang.rules.windowed import FP8_WO_A
from sglang_engines import MTP, SglangEngine
from sglang_faults import in_turn
from startup_log import assert_fused
from whole_step.sglang_heads import pad_as_a_rank

pytestmark = [pytest.mark.gpu, pytest.mark.sglang]

# Decoding after prompts of these lengths crosses the first row of C4, the window and the first
# row of C128, the end of a page, the 512 rows of C4 that are selected, and a row of C128 far on.
EDGES = (2, 116, 244, 2040, 4212)
# By launch and name: how many requests decode together, and after prompts of which lengths. A
# rounding flips a route now and then, so no figure rests on the steps of a single request.
BATCHES = {
    "plain": {
        "one request": (1, EDGES * 2),
        "padded graphs": (5, EDGES),
        "no graphs": (24, (116,)),
        "too many for the projections": (48, (116,)),
        "too many for any of ours": (72, (14,)),
    },
    # Eight requests of four tokens are the largest batch that is all ours.
    "mtp": {
        "one request": (1, EDGES * 2),
        "padded graphs": (5, EDGES),
        "too many for the projections": (16, (116,)),
    },
    "marlin": {"padded graphs": (5, EDGES), "no graphs": (24, (116,))},
}
FAULT = "softmax scale"
COMMON = {
    "max_total_tokens": 32768,
    "swa_full_tokens_ratio": 1.0,
    "context_length": 4608,
    "chunked_prefill_size": 1024,
    "cuda_graph_bs_prefill": None,
}
ARGUMENTS = {
    "plain": COMMON | {"cuda_graph_bs_decode": [1, 8]},
    "mtp": COMMON | MTP | {"cuda_graph_bs_decode": [1, 8, 16], "max_running_requests": 16},
    "marlin": COMMON | {"cuda_graph_bs_decode": [1, 8], "moe_runner_backend": "marlin"},
}
# Not strict: if a fusion stands down, one test fails, and the others still try the rest.
ENVIRONMENTS = {"stock": {}, "mlafuse": {"MLAFUSE_ENABLE": "1"}}
FUSIONS = (
    *("hyper_connection", "input_norm_quant", "window_projections", "q_norm_quant"),
    *("window_attention", "grouped_output", "mxfp4_moe_block"),
)


def measured(engine, batches, drafts):
    """The log-probabilities, and what a draft model proposed on the way."""
    cases = {
        (name, turn): (requests, 0, length)
        for name, (requests, lengths) in batches.items()
        for turn, length in enumerate(lengths)
    }
    drafts.write_text("")
    return engine.call(forcing.log_probabilities, cases), forcing.read_drafts(drafts)


def run_engine(model, launch, variant):
    log, drafts = (model / f"{launch}-{variant}.{kind}" for kind in ("log", "drafts"))
    environment = ENVIRONMENTS[variant] | {FP8_WO_A: "1", "DRAFTS": str(drafts)}
    prepare = partial(in_turn, pad_as_a_rank, changes.accept, forcing.steer_drafts)
    engine = SglangEngine(model, log, environment, prepare, **ARGUMENTS[launch])
    with contextlib.closing(engine):
        found = {"answers": measured(engine, BATCHES[launch], drafts)}
        if variant == "stock":
            engine.call(changes.make, changes.NUDGE)
            found["nudged"] = measured(engine, BATCHES[launch], drafts)
        elif launch == "plain":
            engine.call(changes.make, FAULT)
            found["faulty"] = measured(engine, BATCHES[launch], drafts)
    return found | {"log": log.read_text()}


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    """Every engine that a selected test needs, started side by side."""
    items = [item for item in request.session.items if item.module is request.module]
    launches = dict.fromkeys(item.callspec.params["launch"] for item in items)
    wanted = [(launch, variant) for launch in launches for variant in ENVIRONMENTS]
    model = v4_checkpoint.write(tmp_path_factory.mktemp("models") / "v4")
    with ThreadPoolExecutor(len(wanted)) as pool:
        yield {key: pool.submit(run_engine, model, *key) for key in wanted}


def distances(launch, got, want):
    """The mean distance in each batch and phase, and for each draft how often it differs."""
    found = forcing.distances(got[0], want[0])
    means = {
        (name, phase): fmean(found[(name, turn), phase] for turn in range(len(lengths)))
        for name, (_, lengths) in BATCHES[launch].items()
        for phase in forcing.PHASES
    }
    differing = forcing.disagreement(want[1], got[1]) if launch == "mtp" else []
    return means | {("draft", place): share for place, share in enumerate(differing)}


def ratios(runs, launch, which):
    stock, ours = (runs[launch, variant].result() for variant in ENVIRONMENTS)
    assert "mlafuse 0" not in stock["log"]
    found, noise = (
        distances(launch, it, stock["answers"]) for it in (ours[which], stock["nudged"])
    )
    print(*(f"\n{launch}, {which}, {key}: {found[key]:.4f}/{noise[key]:.4f}" for key in found))
    return {key: found[key] / noise[key] for key in found}


@pytest.mark.parametrize("launch", ARGUMENTS)
def test_same_answers(runs, launch):
    assert all(ratio <= 2 for ratio in ratios(runs, launch, "answers").values())


@pytest.mark.parametrize("launch", ["plain"])
def test_a_planted_fault_is_caught(runs, launch):
    assert ratios(runs, launch, "faulty")["no graphs", "decode"] > 2


@pytest.mark.parametrize("launch", ARGUMENTS)
def test_it_is_fused(runs, launch):
    layers = v4_checkpoint.LAYERS + (launch == "mtp")
    assert_fused(runs[launch, "mlafuse"].result()["log"], **dict.fromkeys(FUSIONS, layers))
