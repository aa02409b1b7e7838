"""Real engines on a GPU: with the plugin, teacher-forced log-probabilities stay within twice the
distance between two stock variants on the same back end. Run with -s to see the figures."""

import contextlib
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from mlafuse.hardware import GPUS
from sglang_forcing import (
    break_a_scale,
    break_rope,
    distances,
    fused_layers,
    log_probabilities,
    predicted_layers,
)

pytestmark = [pytest.mark.gpu, pytest.mark.sglang]

LAYERS = 4
FP8 = {"kv_cache_dtype": "fp8_e4m3"}
NORMS = {"input_norm_quant", "q_norm_quant"}
ALL = NORMS | {"rope_store", "decode_query", "concat_k", "store_kv", "gather_kv"}
# Name: checkpoint, engine arguments, and the fusions that must be on in every layer.
LAUNCHES = {
    "fa3": ("block", FP8 | {"attention_backend": "fa3"}, ALL - {"concat_k"}),
    "flashinfer": ("block", FP8 | {"attention_backend": "flashinfer"}, ALL),
    "flashmla": ("block", FP8 | {"attention_backend": "flashmla"}, ALL),
    "sparse": ("sparse", FP8, ALL - {"concat_k", "gather_kv"}),
    "fa3-pages": (
        "token",
        FP8 | {"attention_backend": "fa3", "page_size": 16},
        ALL - {"concat_k", "decode_query"},
    ),
    "flashmla-bf16": (
        "q_proj",
        {"attention_backend": "flashmla"},
        ALL - {"q_norm_quant", "decode_query", "gather_kv", "store_kv"},
    ),
}
FAULTS = {"rope": break_rope, "scale": break_a_scale}
# The second stock variant has no graphs, and multiplies with Triton.
OTHER = {
    "cuda_graph_bs_decode": None,
    "cuda_graph_bs_prefill": None,
    "disable_decode_cuda_graph": True,
    "disable_prefill_cuda_graph": True,
    "fp8_gemm_runner_backend": "triton",
}


def checkpoint(folder, name):
    from models import WEIGHTS, write_checkpoint

    changes = {"moe_layer_freq": 1}
    if name in ("token", "q_proj"):
        # W_UK is FP8 but in layer 1, where the two input projections of q_proj models also differ.
        plain = ["kv_b_proj", *["kv_a_proj_with_mqa"] * (name == "q_proj")]
        ignore = ["lm_head", *(f"model.layers.1.self_attn.{each}" for each in plain)]
        changes |= {"quantization_config": WEIGHTS["token"] | {"ignore": ignore}}
    if name == "q_proj":
        changes |= {"q_lora_rank": None, "hidden_size": 2048, "rope_scaling": None}
    weights = "token" if "quantization_config" in changes else "block"
    shape = "sparse" if name == "sparse" else "deepseek"
    return write_checkpoint(folder / name, shape, weights, LAYERS, **changes)


def run_engine(model, name, variant):
    from sglang_engines import PLUGIN, SglangEngine

    arguments, folder = {"max_total_tokens": 131072} | LAUNCHES[name][1], model.result()
    environment = {"stock": {}, "other": {"USE_TRITON_W8A8_FP8_KERNEL": "1"}}.get(variant, PLUGIN)
    if variant == "other":
        arguments |= OTHER
    log = folder / f"{name}-{variant}.log"
    engine = SglangEngine(folder, log, environment, FAULTS.get(variant), **arguments)
    with contextlib.closing(engine):
        return engine.call(log_probabilities), log.read_text(), folder


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    """Every engine that a selected test needs, started side by side."""
    given = [
        item.callspec.params for item in request.session.items if item.module is request.module
    ]
    wanted = dict.fromkeys(
        (each["name"], variant) for each in given for variant in ("stock", "other", each["ours"])
    )
    folder = tmp_path_factory.mktemp("models")
    with ThreadPoolExecutor(2 * len(wanted)) as pool:
        kinds = {LAUNCHES[name][0] for name, _ in wanted}
        models = {kind: pool.submit(checkpoint, folder, kind) for kind in kinds}
        yield {key: pool.submit(run_engine, models[LAUNCHES[key[0]][0]], *key) for key in wanted}


def ratios(runs, name, ours):
    got, want, other = (runs[name, each].result()[0] for each in (ours, "stock", "other"))
    noise, found = distances(want, other), {}
    for key, distance in distances(got, want).items():
        found[key] = distance / noise[key]
        print(f"\n{name}, {ours}, {key}: noise {noise[key]:.4f}, ratio {found[key]:.2f}", end="")
    return found


@pytest.mark.parametrize("ours", ["mlafuse"])
@pytest.mark.parametrize("name", LAUNCHES)
def test_same_answers(runs, name, ours):
    found, (_, log, folder) = ratios(runs, name, ours), runs[name, ours].result()
    (_, arguments, expected), fused = LAUNCHES[name], fused_layers(log)
    assert {each for each in fused if fused[each] == LAYERS} == expected
    assert fused == predicted_layers(folder, GPUS["sm90"], arguments)
    assert "mlafuse 0" not in runs[name, "stock"].result()[1]
    assert set(re.findall(r"Prefill batch.*cuda graph: (\w+)", log)) == {"True", "False"}
    assert all(ratio <= 2 for ratio in found.values())


@pytest.mark.parametrize("ours", FAULTS)
@pytest.mark.parametrize("name", ["fa3"])
def test_a_planted_fault_is_caught(runs, name, ours):
    assert max(ratios(runs, name, ours).values()) > 2
