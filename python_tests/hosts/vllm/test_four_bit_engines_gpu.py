"""Real engines on a GPU with a rank of Kimi-K2.5 or of DeepSeek-V4-Flash, in three layers.

The plugin must stay within twice stock's own noise, which is the distance between a stock engine's
answers before and after its embedding is nudged. Run with -s to see the figures.
"""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest

import kimi_checkpoint
import speculation
import v4_checkpoint
import v4_forcing
from nudging import nudge_vllm
from option_faults import with_fault
from startup_log import assert_fused, fused_layers
from teacher_forcing import ARGUMENTS, distance, log_probabilities

pytestmark = [pytest.mark.gpu, pytest.mark.vllm]

OF_V4 = (
    "hyper_connection",
    "window_projections",
    "window_attention",
    "grouped_output",
    "mxfp4_moe_block",
)
SIZES = {"max_num_batched_tokens": 256, "max_num_seqs": 64, "kv_cache_memory_bytes": 1 << 29}
V4 = {"max_model_len": v4_forcing.LONGEST + 192, "block_size": 256, "kv_cache_dtype": "fp8"}
GRAPHED_REQUESTS = [1, 2, 8, 24, 64]


class Model(NamedTuple):
    write: object
    arguments: dict
    script: object
    faults: tuple = ()
    script_for_faults: object = None


MODELS = {
    "kimi": Model(
        write=kimi_checkpoint.write,
        arguments=ARGUMENTS | {"max_model_len": 1024},
        script=log_probabilities,
        faults=("routed scale",),
        script_for_faults=log_probabilities,
    ),
    "v4": Model(
        write=v4_checkpoint.write,
        arguments=ARGUMENTS | V4,
        script=v4_forcing.results,
        faults=("token ids", "softmax scale"),
        script_for_faults=v4_forcing.edges,
    ),
    # Eight requests of four tokens are the largest batch that is ours.
    "v4-mtp": Model(
        write=v4_checkpoint.write,
        arguments=speculation.MTP | V4 | {"max_num_seqs": 8},
        script=v4_forcing.results_with_mtp,
    ),
}


def engine_arguments(name, variant):
    from engines import LAZY, VARIANTS

    arguments = LAZY | SIZES | MODELS[name].arguments | VARIANTS[variant]
    if "eager" not in variant:
        requests = [size for size in GRAPHED_REQUESTS if size <= arguments["max_num_seqs"]]
        arguments["compilation_config"] = {
            "decode_cudagraph_capture_request_sizes": requests,
            "prefill_cudagraph_capture_token_sizes": [64, 128],
        }
    return arguments


def run_engine(checkpoint, name, variant):
    """The eager engine is for the faults, as a graph would replay the op without them."""
    from engines import Engine

    model, folder = MODELS[name], checkpoint.result()
    log = folder / f"{name}-{variant}.log"
    environment = {"VLLM_DEEP_GEMM_WARMUP": "skip"}
    engine = Engine(folder, log, environment=environment, **engine_arguments(name, variant))
    with contextlib.closing(engine):
        if variant == "mlafuse-eager":
            script = model.script_for_faults
            found = {fault: engine.call(with_fault, fault, script) for fault in model.faults}
            found["answers"] = engine.call(script)
        else:
            found = {"answers": engine.call(model.script)}
        if variant == "stock":
            engine.call(nudge_vllm)
            found["nudged"] = engine.call(model.script)
    return found | {"log": log.read_text()}


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    """Every engine that a selected test needs, started side by side."""
    given = [
        item.callspec.params for item in request.session.items if item.module is request.module
    ]
    wanted = dict.fromkeys((it["name"], kind) for it in given for kind in ("stock", it["ours"]))
    writers = dict.fromkeys(MODELS[name].write for name, _ in wanted)
    with ThreadPoolExecutor(len(writers) + len(wanted)) as pool:
        written = {write: pool.submit(write, tmp_path_factory.mktemp("model")) for write in writers}
        yield {key: pool.submit(run_engine, written[MODELS[key[0]].write], *key) for key in wanted}


def ratios(label, pairs):
    """Each distance from stock, in units of the noise that is paired with it."""
    figures = (f"{key} {found / noise:.2f} x {noise:.4f}" for key, (found, noise) in pairs.items())
    print(f"\n{label}:", *figures, sep="  ")
    return [found / noise for found, noise in pairs.values()]


def by_phase(got, stock):
    assert "mlafuse 0" not in stock["log"]
    answers, nudged = stock["answers"], stock["nudged"]
    return {
        phase: (distance(got, answers, phase), distance(nudged, answers, phase))
        for phase in got
        if phase != "cached"
    }


@pytest.mark.parametrize("ours", ["mlafuse", "mlafuse-eager"])
@pytest.mark.parametrize("name", ["kimi", "v4"])
def test_same_answers(runs, name, ours):
    pairs = by_phase(runs[name, ours].result()["answers"], runs[name, "stock"].result())
    assert all(ratio <= 2 for ratio in ratios(f"{name}, {ours}", pairs))


@pytest.mark.parametrize(("name", "ours"), [("v4-mtp", "mlafuse")])
def test_speculation(runs, name, ours):
    """Verify steps are held to their own engine's prefill, and that to stock's."""
    run, pairs = runs[name, "stock"].result(), {}
    for edge, got in runs[name, ours].result()["answers"].items():
        stock, nudged = run["answers"][edge], run["nudged"][edge]
        noise = distance(nudged, stock, "prefill")
        pairs[f"{edge}, prefill"] = distance(got, stock, "prefill"), noise
        # Stock's verify steps may round just as its prefills do, and would then show no noise.
        pairs[f"{edge}, verify"] = got["verify"], max(stock["verify"], noise)
        if "first" in got:
            pairs["drafts"] = tuple(speculation.other_drafts(it, stock) for it in (got, nudged))
    assert all(ratio <= 2 for ratio in ratios(name, pairs))


@pytest.mark.parametrize("ours", ["mlafuse-eager"])
@pytest.mark.parametrize(
    ("name", "fault"), [(name, fault) for name, model in MODELS.items() for fault in model.faults]
)
def test_a_planted_fault_is_caught(runs, name, fault, ours):
    pairs = by_phase(runs[name, ours].result()[fault], runs[name, "stock"].result())
    assert max(ratios(f"{name}, {fault}", pairs)) > 2


@pytest.mark.parametrize(("name", "ours"), [("kimi", "mlafuse")])
def test_kimi_is_fused(runs, name, ours):
    assert_fused(
        runs[name, ours].result()["log"],
        int4_moe_block=kimi_checkpoint.MOE_LAYERS,
        **dict.fromkeys(("projections", "decode_attention", "o_proj"), kimi_checkpoint.LAYERS),
    )


@pytest.mark.parametrize("ours", ["mlafuse"])
@pytest.mark.parametrize("name", ["v4", "v4-mtp"])
def test_v4_is_fused(runs, name, ours):
    log = runs[name, ours].result()["log"]
    assert_fused(log, **dict.fromkeys(OF_V4, v4_checkpoint.LAYERS + (name == "v4-mtp")))
    assert fused_layers(log).keys() >= {"input_norm_quant", "q_norm_quant"}
