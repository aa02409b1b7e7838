"""An engine with a wrong scale layout, a wrapped linear in one layer and a changed host function
catches each before its first request, keeps its other fusions, and answers as stock does."""

import contextlib
from functools import partial

import pytest

import sglang_faults as faults
import sglang_on_cpu
from changed_hosts import with_changed_method
from hosts.sglang import test_cpu_engine as on_cpu
from models import SHAPES, write_checkpoint
from sglang_engines import ON_THE_CPU, OTHER_KERNELS, PLUGIN, SglangEngine
from sglang_forcing import distances, log_probabilities
from startup_log import fused_layers

pytestmark = pytest.mark.sglang

LAYERS = on_cpu.LAYERS
CASES = {"a few requests": (3, 0, 19), "more of them": (20, 0, 5)}
LENIENT = {"MLAFUSE_STRICT": "0"}
BYPASSED = f"{faults.METHODS}.forward_mha:DeepseekMHAForwardMixin._concat_and_cast_mha_k"


def on_the_gpu(folder):
    """The checkpoint's width, and how to start an engine. None has graphs, which take long."""
    model = write_checkpoint(folder, "deepseek", "block", LAYERS, moe_layer_freq=1)
    arguments = {"attention_backend": "fa3", "max_total_tokens": 4096} | OTHER_KERNELS

    def start(name, prepare):
        chosen = {} if name == "other" else {"fp8_gemm_runner_backend": "auto"}
        environment = PLUGIN | LENIENT if name == "mlafuse" else {}
        engine = SglangEngine(model, folder / name, environment, prepare, **arguments | chosen)
        return contextlib.closing(engine)

    return SHAPES["deepseek"]["hidden_size"], start


def on_the_cpu(folder):
    """The same over the reference ops. The other stock engine has an FP8 cache."""
    model = on_cpu.checkpoint(folder, on_cpu.WIDE)

    def start(name, prepare):
        environment = on_cpu.REFERENCE | LENIENT if name == "mlafuse" else {}
        cache = "fp8_e4m3" if name == "other" else "auto"
        prepare = partial(faults.in_turn, sglang_on_cpu.install, prepare)
        # A forked engine would have imported the host as it is installed.
        given = model, name, environment | ON_THE_CPU, prepare
        return on_cpu.start(*given, kind=SglangEngine, kv_cache_dtype=cache)

    return on_cpu.WIDE["hidden_size"], start


@pytest.fixture(
    scope="module",
    params=[pytest.param(on_the_gpu, marks=pytest.mark.gpu, id="gpu"), on_the_cpu],
)
def runs(request, tmp_path_factory):
    """Each engine's answers, and what ours logged before it took a request."""
    folder = tmp_path_factory.mktemp("planted")
    width, start = request.param(folder)
    ours = partial(faults.in_turn, faults.wrap_a_linear, partial(faults.misplace_scales, width))
    plants = {"stock": faults.wrap_a_linear, "other": faults.wrap_a_linear, "mlafuse": ours}
    with_changed_method(folder / "host", BYPASSED, "k_pe = -k_pe")
    with contextlib.ExitStack() as stack:
        path = stack.enter_context(pytest.MonkeyPatch.context())
        path.syspath_prepend(folder / "host")
        engines = {name: stack.enter_context(start(name, plants[name])) for name in plants}
        answers = {name: engine.call(log_probabilities, CASES) for name, engine in engines.items()}
    log, served, _ = (folder / "mlafuse").read_text().partition("Prefill batch")
    assert served
    print(*(line for line in log.splitlines() if "mlafuse" in line), sep="\n")
    return answers, log


def test_the_proof_catches_the_scale_layout(runs):
    assert faults.stood_down(runs[1])["input_norm_quant"].startswith("in layer 0 with")


def test_the_fingerprints_catch_the_changed_function(runs):
    reason = faults.stood_down(runs[1])["concat_k"]
    assert "DeepseekMHAForwardMixin._concat_and_cast_mha_k in the installed sglang" in reason


def test_the_wrapped_linear_costs_only_its_layer_and_the_rest_stay_fused(runs):
    reason = f"not fused in 1 of {LAYERS} layers: another plugin owns Fp8LinearMethod.apply"
    assert f"projections: {reason}" in runs[1]
    everywhere = dict.fromkeys(
        ("rope_store", "decode_query", "decode_attention", "o_proj", "dense_mlp"), LAYERS
    )
    elsewhere = dict.fromkeys(("q_norm_quant", "projections"), LAYERS - 1)
    assert fused_layers(runs[1]) == everywhere | elsewhere


def test_the_answers_are_stocks(runs):
    answers, _ = runs
    noise, found = (distances(answers["stock"], answers[name]) for name in ("other", "mlafuse"))
    print(*(f"{found[key]:.3f}/{noise[key]:.3f}" for key in noise))
    assert all(found[key] <= 2 * noise[key] for key in noise)
