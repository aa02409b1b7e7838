"""Real engines on the CPU, with SGLang's FA3 back end and an FP8 pool, over the reference ops."""

import contextlib
import json
import re
from importlib.metadata import version

import pytest

import sglang_on_cpu
from derived_models import in_kimis_wrapper
from mlafuse.hardware import GPUS
from mlafuse.hosts.sglang.rules.launch import GATHERED_INPUT
from mlafuse.settings import Backend
from models import WEIGHTS, write_checkpoint
from sglang_engines import PLUGIN, SglangCpuEngine
from sglang_forcing import distances, log_probabilities, predicted_layers
from startup_log import fused_layers

pytestmark = pytest.mark.sglang

LAYERS, PAGE = 2, 4
SMALL = {"hidden_size": 256, "intermediate_size": 256, "q_lora_rank": 128, "moe_layer_freq": 1}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 4}
# The smallest layer whose projections are fused: GLM-4.7-Flash's.
WIDE = SMALL | {"hidden_size": 2048, "q_lora_rank": 768, "qk_nope_head_dim": 192}
WIDE |= {"num_attention_heads": 12, "num_key_value_heads": 12}
ARGUMENTS = {
    "device": "cpu",
    "attention_backend": "fa3",
    "kv_cache_dtype": "fp8_e4m3",
    "page_size": PAGE,
    "context_length": 256,
    "chunked_prefill_size": 64,
    "cuda_graph_bs_decode": None,
    "cuda_graph_bs_prefill": None,
    "disable_overlap_schedule": True,
}
CASES = {"no prefix": (3, 0, 19), "a shared prefix": (3, 33, 17), "chunks": (1, 0, 150)}
REFERENCE = PLUGIN | {"MLAFUSE_BACKEND": "reference"}
FUSED = {"input_norm_quant", "q_norm_quant", "rope_store", "decode_query", "store_kv", "gather_kv"}
FUSED |= {"decode_attention", "o_proj"}
RANKS = {
    "tensor": {"tp_size": 2},
    "pipeline": {"pp_size": 2},
    # With one request, a rank has no tokens.
    "DP attention": {"tp_size": 2, "attn_dp_size": 2},
    # Each rank feeds forward a slice of the tokens, so an all-gather follows the next input norm.
    "sliced": {"tp_size": 2, "moe_dense_tp_size": 1},
}


def checkpoint(folder, sizes):
    # Off CUDA, SGLang would keep a quantised W_UK.
    ignore = [f"model.layers.{index}.self_attn.kv_b_proj" for index in range(LAYERS)]
    quantisation = WEIGHTS["block"] | {"ignore": ignore, "ignored_layers": ignore}
    given = folder, "deepseek", "block", LAYERS
    return write_checkpoint(*given, **sizes, quantization_config=quantisation)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return checkpoint(tmp_path_factory.mktemp("model"), SMALL)


def start(
    folder, name, environment, prepare=sglang_on_cpu.install, kind=SglangCpuEngine, **arguments
):
    given = folder, folder / name, environment, prepare
    return contextlib.closing(kind(*given, **ARGUMENTS | arguments))


def run_variants(folder, **settings):
    """Each variant's log-probabilities and log."""
    saving = {"MLAFUSE_PLAN_FILE": str(folder / "plan")} | settings
    with contextlib.ExitStack() as stack:
        engines = {
            "stock": stack.enter_context(start(folder, "stock", {})),
            "16-bit": stack.enter_context(start(folder, "16-bit", {}, kv_cache_dtype="auto")),
            "mlafuse": stack.enter_context(start(folder, "mlafuse", REFERENCE | saving)),
        }
        return {
            name: (engine.call(log_probabilities, CASES), (folder / name).read_text())
            for name, engine in engines.items()
        }


@pytest.fixture(scope="module")
def runs(folder):
    return run_variants(folder)


def assert_nearer_than_a_16_bit_cache(answers, runs):
    noise = distances(runs["stock"][0], runs["16-bit"][0])
    found = distances(runs["stock"][0], answers)
    print(*(f"{found[key]:.3f}/{noise[key]:.3f}" for key in noise))
    assert all(found[key] < noise[key] for key in noise)


def test_the_plugin_moves_the_answers_less_than_the_fp8_cache_does(runs):
    assert_nearer_than_a_16_bit_cache(runs["mlafuse"][0], runs)


def test_so_do_the_fused_projections(tmp_path):
    runs = run_variants(checkpoint(tmp_path, WIDE))
    assert_nearer_than_a_16_bit_cache(runs["mlafuse"][0], runs)
    fused = fused_layers(runs["mlafuse"][1])
    assert fused == dict.fromkeys(FUSED | {"projections", "dense_mlp"}, LAYERS)
    assert fused == predicted_layers(tmp_path, GPUS["sm90"], ARGUMENTS, backend=Backend.REFERENCE)


def test_the_adapter_decides_what_explain_predicts(runs, folder):
    fused = fused_layers(runs["mlafuse"][1])
    assert fused == dict.fromkeys(FUSED, LAYERS)
    plan = json.loads((folder / "plan").read_text())
    assert plan["host_version"] == version("sglang")
    saved = plan["layers"][0]["fusions"]
    assert {name for name in saved if saved[name]["enabled"]} == FUSED
    assert fused == predicted_layers(folder, GPUS["sm90"], ARGUMENTS, backend=Backend.REFERENCE)


@pytest.mark.parametrize("name", RANKS)
def test_two_ranks_stay_fused_and_agree_with_one(runs, folder, name):
    with start(folder, name, REFERENCE, **RANKS[name]) as engine:
        assert_nearer_than_a_16_bit_cache(engine.call(log_probabilities, CASES), runs)
    log = (folder / name).read_text()
    gathers = name == "sliced"
    assert fused_layers(log) == dict.fromkeys(FUSED, LAYERS) | {"input_norm_quant": 2 - gathers}
    assert (GATHERED_INPUT.reason in log) == gathers


def test_kimis_wrapper_stays_fused_and_agrees_with_the_bare_model(runs, folder):
    kimi = in_kimis_wrapper(folder)
    with start(kimi, "log", REFERENCE, enable_multimodal=False) as engine:
        assert_nearer_than_a_16_bit_cache(engine.call(log_probabilities, CASES), runs)
    assert fused_layers((kimi / "log").read_text()) == dict.fromkeys(FUSED, LAYERS)


def test_a_version_whose_layers_differ_serves_as_stock(runs, folder):
    lenient, prepare = REFERENCE | {"MLAFUSE_STRICT": "0"}, sglang_on_cpu.install_as_a_later_version
    with start(folder, "later", lenient, prepare) as engine:
        answers = engine.call(log_probabilities, CASES)
    assert set(distances(runs["stock"][0], answers).values()) == {0}
    [warning] = re.findall(r"mlafuse \d.*", (folder / "later").read_text())
    assert re.search("fuses nothing: .* has no attribute 'rocm_fused_decode_mla'", warning)


def test_all_ranks_stand_down_when_one_cannot_describe_its_layers(runs, folder):
    lenient, prepare = REFERENCE | {"MLAFUSE_STRICT": "0"}, sglang_on_cpu.install_with_an_odd_rank
    with start(folder, "odd rank", lenient, prepare, tp_size=2) as engine:
        assert_nearer_than_a_16_bit_cache(engine.call(log_probabilities, CASES), runs)
    warnings = re.findall(r"mlafuse \d.*", (folder / "odd rank").read_text())
    assert len(warnings) == 2
    assert all(
        re.search("fuses nothing: .*'rocm_fused_decode_mla'", warning) for warning in warnings
    )
    assert any("on rank 1, " in warning for warning in warnings)


def test_pool_and_staging_buffer_together_fill_the_hosts_budget(runs):
    stock, ours = (
        int(re.findall(r"max_total_num_tokens=(\d+)", runs[name][1])[0])
        for name in ("stock", "mlafuse")
    )
    pool, staging = 576 * LAYERS, 576 * 2
    assert 0 <= sglang_on_cpu.KV_BUDGET - stock * pool < PAGE * pool
    spare = sglang_on_cpu.KV_BUDGET - ours * pool - (ours + PAGE) * staging
    assert 0 <= spare < PAGE * (pool + staging)
