"""Real engines on a GPU with a rank of Kimi-K2.5, in three layers.

The plugin must stay within twice stock's own noise, which is the distance between two stock engines
of which one has a nudged embedding. Run with -s to see the figures.
"""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import fmean

import pytest

import kimi_checkpoint
import sglang_forcing as forcing
from option_faults import plant
from sglang_engines import PLUGIN, SglangEngine
from sglang_faults import after_the_proof
from startup_log import assert_fused

pytestmark = [pytest.mark.gpu, pytest.mark.sglang]

# Name: how often it is repeated, and a case as `sglang_forcing` has them. A rounding flips a route
# now and then, so no figure rests on the steps of a single request.
BATCHES = {
    "one request": (12, (1, 0, 200)),
    "padded graphs": (2, (6, 0, 40)),
    "the largest batch that is ours": (1, (32, 65, 14)),
    "no graphs": (1, (72, 0, 14)),
}
CASES = {(name, turn): case for name, (turns, case) in BATCHES.items() for turn in range(turns)}
ARGUMENTS = {
    "max_total_tokens": 16384,
    "cuda_graph_bs_decode": [1, 8, 32],
    "cuda_graph_bs_prefill": [256],
}
# Name: the environment, and what runs in the scheduler before the model loads.
VARIANTS = {
    "stock": ({}, None),
    "nudged": ({}, None),
    "mlafuse": (PLUGIN, None),
    "routed scale": (PLUGIN, partial(after_the_proof, partial(plant, "routed scale"))),
}


def run_engine(model, variant):
    if variant == "nudged":
        model = kimi_checkpoint.write_nudged(model, model.with_name("nudged"))
    log = model / f"{variant}.log"
    with contextlib.closing(SglangEngine(model, log, *VARIANTS[variant], **ARGUMENTS)) as engine:
        return engine.call(forcing.log_probabilities, CASES), log.read_text()


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    """Every engine that a selected test needs, started side by side."""
    items = [item for item in request.session.items if item.module is request.module]
    wanted = dict.fromkeys(["stock", "nudged", *(item.callspec.params["ours"] for item in items)])
    model = kimi_checkpoint.write(tmp_path_factory.mktemp("models") / "kimi")
    with ThreadPoolExecutor(len(wanted)) as pool:
        yield {variant: pool.submit(run_engine, model, variant) for variant in wanted}


def from_stock(runs, variant):
    """The mean distance in each batch and phase."""
    found = forcing.distances(runs[variant].result()[0], runs["stock"].result()[0])
    return {
        (name, phase): fmean(found[(name, turn), phase] for turn in range(turns))
        for name, (turns, _) in BATCHES.items()
        for phase in forcing.PHASES
    }


def ratios(runs, ours):
    assert "mlafuse 0" not in runs["stock"].result()[1]
    found, noise = from_stock(runs, ours), from_stock(runs, "nudged")
    print(f"\n{ours}:", *(f"{found[key]:.4f}/{noise[key]:.4f}" for key in found))
    return [found[key] / noise[key] for key in found]


@pytest.mark.parametrize("ours", ["mlafuse"])
def test_same_answers(runs, ours):
    assert all(ratio <= 2 for ratio in ratios(runs, ours))


@pytest.mark.parametrize("ours", ["routed scale"])
def test_a_planted_fault_is_caught(runs, ours):
    assert max(ratios(runs, ours)) > 2


@pytest.mark.parametrize("ours", ["mlafuse"])
def test_it_is_fused(runs, ours):
    assert_fused(
        runs[ours].result()[1],
        int4_moe_block=kimi_checkpoint.MOE_LAYERS,
        **dict.fromkeys(("projections", "decode_attention", "o_proj"), kimi_checkpoint.LAYERS),
    )
