"""Steps through SGLang's real layers of DeepSeek-V4, posing as an H100, with csrc on the CPU."""

from collections import Counter
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest

import attention_kernels
import four_bit
import moe_blocks
import sglang_v4_experts
import sglang_v4_on_cpu as v4
import v4_faults
from mlafuse import ops
from mlafuse.explain.prediction import explain
from mlafuse.fusions import WINDOWED, Fusion
from mlafuse.hardware import GPUS
from mlafuse.hosts.options import Options
from mlafuse.hosts.sglang.rules.windowed import FP8_WO_A
from mlafuse.runtime.readback import relative_error
from mlafuse.settings import Backend, Settings
from posing import run_in_subprocess
from v4_faults import changing

pytestmark = pytest.mark.sglang

EXPERTS = Fusion.MXFP4_MOE_BLOCK
BACKENDS = ("flashinfer_mxfp4", "marlin")
HOOKED = WINDOWED - {EXPERTS} | {Fusion.INPUT_NORM_QUANT, Fusion.Q_NORM_QUANT}
SETTINGS = Settings(backend=Backend.REFERENCE)
# The first boundary is the host's, and so is the indexer's projection, which takes our q norm.
SMALL = {"hyper_connection": 5, "norm_quant": 1, "window_attention": 3}
SMALL |= dict.fromkeys(("input_projections", "window_query", "grouped_output", "linear"), 3)
LARGE = {"hyper_connection": 5, "norm_quant": 3, "window_attention": 3}
# Name: the mode, the requests' cached tokens, whether a graph is being captured, and our launches.
# The first request has more pooled rows than the indexer selects, and one of 0 tokens is padding.
STEPS = {
    "a graph": ("DECODE", [2300, 2, 0], True, SMALL),
    "drafts": ("TARGET_VERIFY", [254], False, SMALL),
    "more drafts": ("TARGET_VERIFY", range(130, 166, 4), True, LARGE),
}
FAULTS = v4_faults.FAULTS | {
    "another slot": ("window_query", changing("slots", lambda s: s + 1), "window_projections"),
    # SGLang's own table in our order is too large by this much.
    "YaRN's factor": ("grouped_output", changing("cos_sin", lambda t: 1.28 * t), "grouped_output"),
}


def reasons(plan):
    """For each fusion, True or why the first layer does not have it."""
    fusions = plan.layers[0].fusions
    return {name: fusions[name].enabled or fusions[name].reason for name in HOOKED}


def fused(runner, settings):
    from mlafuse.hosts.sglang import adapter, describe

    return adapter.fuse(runner, describe.describe_runner(runner), settings)


def served(folder):
    runner = v4.load(v4.build(folder, 0, 4, 128, most_tokens=33))

    def step(name):
        mode, lengths, capturing, _ = STEPS[name]
        return v4.step(runner, mode, list(lengths), capturing=capturing)

    stock = {name: step(name)[0] for name in STEPS}
    found = {"reasons": reasons(fused(runner, SETTINGS))}
    for name, want in stock.items():
        with (
            attention_kernels.our_kernels(*SMALL) as launched,
            patch.object(ops, "window_attention", wraps=ops.window_attention) as attention,
        ):
            got, order = step(name)
        assert got.keys() == want.keys()
        found[name] = {
            "errors": {key: relative_error(got[key], want[key]) for key in want},
            "launches": Counter(launched),
            "settled": [call.kwargs["settled"] for call in attention.call_args_list],
            "before": order.before,
        }
    return found


def with_faults(folder):
    runner = v4.load(v4.build(folder, 4, most_tokens=5))
    with v4_faults.planted(FAULTS):
        found = reasons(fused(runner, SETTINGS))
    decoder = runner.model.model.layers[0]
    own = {name for module in decoder.modules() for name in vars(module)}
    hooks = {"forward", "_project_wo_a", "_compute_wkv_gate", "compute_weights"}
    return found | {"left": [name for name in own if name in hooks or "mlafuse" in name]}


def beside_the_prediction(folder, fp8_wo_a):
    """The plan for the built layers, and the one that `explain` makes from the config."""
    from sglang.srt.models import deepseek_v4

    from mlafuse.hosts.sglang import describe
    from mlafuse.plan import Kernels, decide

    with patch.object(deepseek_v4, "_FP8_WO_A_GEMM", fp8_wo_a):
        described = describe.describe_runner(
            v4.build(folder, 0, 4, 128, experts="flashinfer_mxfp4")
        )
    assert not described.changed
    gpu, layers = GPUS["sm90"], list(described.layers.values())
    plans = (
        decide(layers, gpu, described.launch, SETTINGS, Kernels()),
        explain(str(folder), gpu, Options("sglang", fp8_wo_a=fp8_wo_a), SETTINGS).plan,
    )
    return [
        [[repr(layer.layer.windowed), layer.as_json()] for layer in plan.layers] for plan in plans
    ]


def with_experts(folder, backend):
    """Only the experts are fused, in a layer that routes by token id and one that has scores."""
    from sglang.srt.layers.logits_processor import autotune_dummy_run_mode

    runner = sglang_v4_experts.load(folder, backend)
    settings = four_bit.only(EXPERTS)
    blocks = [layer.mlp for layer in runner.model.model.layers]

    def outcomes():
        return [four_bit.outcome(planned, EXPERTS) for planned in fused(runner, settings).layers]

    def step(**options):
        return v4.step(runner, "DECODE", [300, 2, 9], with_experts=True, **options)[0]["residual"]

    found = {"faults": {}}
    for name in four_bit.MXFP4_FAULTS:
        with moe_blocks.planted(name, EXPERTS, four_bit.MXFP4_FAULTS):
            found["faults"][name] = outcomes()[0][0]
    stock = step()
    run = partial(sglang_v4_experts.run, runner)
    found["blocks"] = four_bit.against_stock(partial(run, blocks[1]), fuse=outcomes, op=EXPERTS)
    found["csrc"] = [four_bit.error_of_csrc(partial(run, block), EXPERTS) for block in blocks]
    with patch.object(ops, EXPERTS, wraps=ops.mxfp4_moe_block) as op:
        found["steps"] = [relative_error(step(capturing=it), stock) for it in (False, True)]
        with autotune_dummy_run_mode(run_lm_head=False):
            found["while tuning"] = relative_error(step(), stock)
    options = Options("sglang", moe_backend=backend)
    predicted = explain(str(folder), GPUS["sm90"], options, settings).plan.layers
    return found | {
        "token ids": [str(call.kwargs.get("input_ids")) for call in op.call_args_list],
        "predicted": [four_bit.outcome(planned, EXPERTS) for planned in predicted],
    }


def everything(folder):
    v4.pose()
    found = {
        f"wo_a in {name}": beside_the_prediction(Path(folder, name), fp8_wo_a=name == "FP8")
        for name in ("FP8", "BF16")
    }
    found |= {"faults": with_faults(Path(folder, "faults"))} | served(Path(folder, "served"))
    four_bit.widen_each_expert_once()
    return found | {backend: with_experts(Path(folder, backend), backend) for backend in BACKENDS}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    return run_in_subprocess(everything, tmp_path_factory.mktemp("v4"))


def test_every_fusion_passes_its_proof(found):
    assert found["reasons"] == dict.fromkeys(HOOKED, True)


@pytest.mark.parametrize("name", STEPS)
def test_a_step_gives_the_hosts_results_around_the_hosts_own_steps(found, name):
    errors = found[name]["errors"]
    assert found[name]["launches"] == STEPS[name][3]
    assert len(errors) == 11
    # The indexer's query is in FP8, and in the largest batch so are our norms. Each rounds by 2.7%.
    assert errors.pop("score 1") < 0.08
    assert max(errors.values()) < (0.08 if STEPS[name][3] == LARGE else 0.02)


@pytest.mark.parametrize("name", STEPS)
def test_attention_waits_before_it_reads_a_selection(found, name):
    assert found[name]["settled"] == [True, False, True]


def test_in_a_graph_the_compressors_run_beside_the_query_and_before_attention(found):
    before = found["a graph"]["before"]
    for step in "compress 512 1", "compress 128 1", "score 1", "compress 512 2":
        layer = step[-1]
        assert f"input_projections {layer}" in before[step]
        assert f"window_query {layer}" not in before[step]
        assert {step, f"window_query {layer}"} <= set(before[f"window_attention {layer}"])


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught_and_the_hook_withdrawn(found, fault):
    assert "of layer 0 with" in found["faults"][FAULTS[fault][2]]
    assert not found["faults"]["left"]


@pytest.mark.parametrize("weights", ["FP8", "BF16"])
def test_explain_predicts_the_built_layers(found, weights):
    built, predicted = found[f"wo_a in {weights}"]
    assert built == predicted
    verdict = built[0][1]["fusions"][Fusion.GROUPED_OUTPUT]
    assert verdict["enabled"] if weights == "FP8" else FP8_WO_A in verdict["reason"]


@pytest.fixture(params=BACKENDS)
def experts(found, request):
    return found[request.param]


def test_the_experts_are_fused_as_predicted_and_give_stocks_results(experts):
    served = experts["blocks"]
    assert served["fused"] == experts["predicted"]
    assert [on for on, _ in served["fused"]] == [True, True]
    assert served["calls"] == [9] and served["same experts"] == 1
    small, large = served["errors"]
    assert 0 < small < 0.01 and large == 0 and max(experts["csrc"]) < 0.004


def test_the_experts_sum_goes_through_the_hosts_boundary_on_one_stream_or_two(experts):
    assert experts["token ids"] == ["tensor([0, 1, 2])", "None"] * 2
    assert all(0 < error < 0.02 for error in experts["steps"])


@pytest.mark.parametrize("name", four_bit.MXFP4_FAULTS)
def test_a_fault_planted_in_the_experts_is_caught(experts, name):
    assert four_bit.MXFP4_FAULTS[name][1] in experts["faults"][name]


def test_the_pass_that_tunes_flashinfer_reaches_the_hosts_experts(experts):
    assert experts["while tuning"] == 0
