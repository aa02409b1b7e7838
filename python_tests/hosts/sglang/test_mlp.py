"""SGLang's real MLP and MoE block on the CPU, posing as a Hopper GPU, with and without mlafuse."""

import contextlib
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

import four_bit
import moe_blocks
import sglang_posing
from configs import fp8, model, write
from hosts.sglang.test_posing import SMALL
from mlafuse.fusions import Fusion
from mlafuse.runtime.readback import relative_error
from mlafuse.settings import Backend, Settings
from posing import run_in_subprocess
from sglang_layer import Rig

pytestmark = pytest.mark.sglang

HIDDEN = 2048
SIZES = SMALL | {"hidden_size": HIDDEN, "intermediate_size": 128, "num_hidden_layers": 2}
OTHERS = frozenset(Fusion) - {Fusion.MOE_BLOCK, Fusion.DENSE_MLP}
ONLY_OURS = Settings(backend=Backend.REFERENCE, disable=OTHERS)
# Name: changes to the config, server arguments, and how many shared experts SGLang then fuses.
MODELS = {
    "separate": (moe_blocks.GROUPED, {"disable_shared_experts_fusion": True}, 0),
    "one more expert": (moe_blocks.GROUPED, {"enforce_shared_experts_fusion": True}, 1),
    "no groups": (moe_blocks.FLAT, {"enforce_shared_experts_fusion": True}, 1),
}
STANDING_DOWN = {
    "softmax": ({"scoring_func": "softmax", "topk_method": "greedy"}, {}, "sigmoid scores"),
    "a clamp": ({"swiglu_limit": 10.0}, {}, "steps differ"),
    "a float32 router": ({"router_fp32": True}, {}, "not a plain product"),
    "deterministic": ({}, {"enable_deterministic_inference": True}, "own order of summation"),
}
INT4 = Fusion.INT4_MOE_BLOCK
INT4_STANDING_DOWN = {
    **{name: (changes, {}, why) for name, (changes, why) in four_bit.INT4_NEAR_MISSES.items()},
    "an INT4 shared expert": ({"quantization_config": four_bit.int4(ignore=())}, {}, "in 16 bits"),
    "Triton's layout": ({}, {"moe_runner_backend": "triton"}, "are not INT4 experts"),
    "one more expert": (
        {"quantization_config": four_bit.int4(ignore=())},
        {"enforce_shared_experts_fusion": True},
        "one more of the 4-bit experts",
    ),
}
QUANTISED_BY_THE_HOST = []  # the width of each input for which a GEMM got no pair


def _dequantised(x):
    """What a GEMM multiplies, given 16 bits or a pair."""
    if isinstance(x, tuple):
        return x[0].float() * x[1].repeat_interleave(128, 1)
    QUANTISED_BY_THE_HOST.append(x.shape[1])
    # SGLang's kernel multiplies by reciprocals, which decides how it rounds a tie.
    groups = x.float().unflatten(1, (-1, 128))
    largest = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10)
    values = (groups * (448 * largest.reciprocal())).clamp(-448, 448).to(torch.float8_e4m3fn)
    return (values.float() * (largest * (1 / 448))).flatten(1)


def _experts(hidden_states, w1, w2, topk_output, moe_runner_config, w1_scale, w2_scale, **given):
    gains, ids, _ = topk_output
    ready, weights = (given["a1_q"], given["a1_scale"]), (w1, w1_scale, w2, w2_scale)
    assert ready[0] is None or ready[1].is_contiguous()
    x = _dequantised(hidden_states if ready[0] is None else ready)
    total = moe_blocks.routed_experts(x, weights, gains, ids)
    return hidden_states.copy_(total * moe_runner_config.routed_scaling_factor)


def _linear(layer, x, bias=None):
    weight = moe_blocks.widened(layer.weight, layer.weight_scale_inv)
    return (_dequantised(x) @ weight.T).bfloat16()


def _top_k(hidden_states, gating_output, correction_bias, topk, renormalize, **given):
    """SGLang's own top-k, in PyTorch."""
    from sglang.srt.layers.moe.topk import biased_grouped_topk_impl

    given.pop("dp_pad_rows", None)
    return biased_grouped_topk_impl(
        hidden_states, gating_output, correction_bias, topk, renormalize, **given
    )


class Blocks(Rig):
    """A dense layer and one with experts, whose kernels PyTorch stands in for."""

    def __init__(self, folder, changes, **arguments):
        write(folder, model(fp8(), **SIZES | moe_blocks.GROUPED) | changes)
        sglang_posing.start(attention_backend="fa3", **arguments)
        super().__init__(*sglang_posing.build(folder), "fa3", torch.bfloat16)
        self.dense, self.block = (layer.mlp for layer in self.runner.model.model.layers)
        self.norm = self.runner.model.model.layers[1].post_attention_layernorm
        self.norm.weight.data.uniform_(0.5, 1.5)
        for block in self.dense, self.block:
            for name, parameter in block.named_parameters():
                values = torch.randn(parameter.shape)
                if "scale" in name:
                    values = (0.5 + values.sigmoid()) * (128 * parameter.shape[-1]) ** -0.5
                elif "gate." in name:
                    values *= 0.2 if "bias" in name else HIDDEN**-0.5
                parameter.data.copy_(values)

    @contextlib.contextmanager
    def _kernels(self):
        from sglang.srt.layers.activation import SiluAndMul
        from sglang.srt.layers.moe import topk
        from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe

        gate = self.block.gate
        gate.tiny_router_gemm_max_tokens = 1000
        models = sys.modules["sglang.srt.models.deepseek_v2"]
        with contextlib.ExitStack() as stack:
            patches = [
                (fused_moe, "fused_experts", _experts),
                (topk, "biased_grouped_topk", _top_k),
                (models, "tiny_gemm_bf16", lambda x, weight, **_: x.float() @ weight.float().T),
                (self.block.topk, "_forward_method", self.block.topk.forward_cuda),
                (self.norm, "_forward_method", self.norm.forward_native),
            ]
            for module in (*self.dense.modules(), *self.block.modules()):
                if isinstance(module, SiluAndMul):
                    patches.append((module, "_forward_method", module.forward_native))
                elif hasattr(module, "weight_scale_inv"):
                    patches.append((module.quant_method, "apply", _linear))
            for owner, name, replacement in patches:
                stack.enter_context(patch.object(owner, name, replacement, create=True))
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(torch.no_grad())
            yield

    def run(self, x, real_tokens=None, **options):
        from sglang.srt.layers.moe import topk
        from sglang.srt.model_executor.forward_context import ForwardContext, forward_context

        chosen = []
        capturer = SimpleNamespace(
            capture=lambda layer_id, topk_indices: chosen.append(topk_indices)
        )
        context = ForwardContext(self.backend, moe_num_token_non_padded=lambda: real_tokens)
        with (
            self._kernels(),
            forward_context(context),
            patch.object(topk, "get_global_experts_capturer", return_value=capturer),
        ):
            return self.block(x, **options), chosen[0]

    def reason(self):
        verdict = self.fuse(ONLY_OURS).layers[1].fusions["moe_block"]
        return verdict.enabled or verdict.reason


class Int4Blocks(Blocks):
    """The same with Kimi-K2.5's experts. Those in other formats are only built."""

    def __init__(self, folder, changes, **arguments):
        from sglang.srt.layers.quantization.compressed_tensors.schemes import (
            compressed_tensors_wNa16_moe as schemes,
        )

        changes = four_bit.FEW_EXPERTS | {"quantization_config": four_bit.int4()} | changes
        super().__init__(folder, changes, **arguments)
        for name, weight in self.block.named_parameters():
            if name.startswith("shared_experts") and name.endswith(".weight"):
                weight.data *= weight.shape[1] ** -0.5
        # Scores of so few experts lie far apart, and the bias must still decide between them.
        self.block.gate.e_score_correction_bias.data *= 3
        layer = self.block.experts
        if (layer.scheme.num_bits, layer.scheme.group_size, layer.scheme.sym) != (4, 32, True):
            return
        self.checkpoint = [
            four_bit.fill_int4(layer.w13_weight_packed.data.mT, layer.w13_weight_scale.data.mT),
            four_bit.fill_int4(layer.w2_weight_packed.data.mT, layer.w2_weight_scale.data.mT),
        ]
        with patch.multiple(
            schemes,
            gptq_marlin_moe_repack=lambda words, *_: four_bit.marlin_tiles(words.mT),
            marlin_make_workspace=lambda *_: None,
        ):
            layer.quant_method.process_weights_after_loading(layer)

    def _marlin(self, x, *given, routed_scaling_factor, **_):
        total = four_bit.routed_experts(x, self.checkpoint, *given[-2:])
        return (total * routed_scaling_factor).bfloat16()

    @contextlib.contextmanager
    def _kernels(self):
        marlin = "sglang.srt.layers.moe.fused_moe_triton.fused_marlin_moe.fused_marlin_moe"
        with super()._kernels(), patch(marlin, self._marlin):
            yield

    def outcome(self):
        return four_bit.outcome(self.fuse(four_bit.only(INT4)).layers[1], INT4)


def int4_served(folder):
    rig, faults = Int4Blocks(folder, {}), {}
    for name in four_bit.INT4_FAULTS:
        with moe_blocks.planted(name, INT4, four_bit.INT4_FAULTS):
            faults[name], _ = rig.outcome()
    found = four_bit.against_stock(run=rig.run, fuse=rig.outcome, op=INT4)
    found["csrc"] = four_bit.error_of_csrc(rig.run, INT4)
    poisoned = torch.ones(2, HIDDEN).bfloat16().index_fill(0, torch.tensor(1), torch.nan)
    output, ids = rig.run(poisoned, real_tokens=torch.tensor(1, dtype=torch.int32))
    return found | {
        "predicted": four_bit.predicted(folder, INT4, host="sglang")[1],
        "padded": [ids[1].tolist(), bool(output.isfinite().all())],
        "faults": faults,
    }


def int4_refusal(folder, changes, arguments):
    """The adapter's reason, and the prediction's."""
    built, _ = Int4Blocks(folder, changes, **arguments).outcome()
    backend = arguments.get("moe_runner_backend", "auto")
    return built, four_bit.predicted(folder, INT4, host="sglang", moe_backend=backend)[1][0]


def int4_experts(folders):
    four_bit.widen_each_expert_once()
    return {
        "int4": int4_served(next(folders)),
        "int4 refusals": {
            name: int4_refusal(next(folders), changes, arguments)
            for name, (changes, arguments, _) in INT4_STANDING_DOWN.items()
        },
    }


def served(folder, changes, arguments):
    rig, plans = Blocks(folder, changes, **arguments), []
    rows = torch.randn(70, HIDDEN).bfloat16()

    def outputs():
        with rig._kernels():
            dense = [rig.dense(rows[:5]), rig.dense(rows)]
        parts = rig.run(rows[:2].clone(), return_moe_output=True)[0]
        return [*dense, rig.run(rows.clone())[0], parts.routed]

    stock = outputs()
    found = moe_blocks.errors_against_transformers(
        run=rig.run, fuse=lambda: plans.append(rig.fuse(ONLY_OURS)), hidden=HIDDEN
    )
    found["changes"] = list(map(relative_error, outputs(), stock))
    poisoned = rows[:3].index_fill(0, torch.tensor(2), torch.nan)
    output, ids = rig.run(poisoned, real_tokens=torch.tensor(2, dtype=torch.int32))
    found["padded"] = [ids[2].tolist(), bool(output.isfinite().all())]
    found["on"] = [sorted(filter(layer.has, layer.fusions)) for layer in plans[0].layers]
    found["fused shared experts"] = rig.block.num_fused_shared_experts
    return found


def with_fault(folder, name):
    with moe_blocks.planted(name):
        return Blocks(folder, {}).reason()


def everything(folder):
    sglang_posing.pose_as("sm90")
    folders = (Path(folder, str(index)) for index in range(100))
    hooked = Blocks(next(folders), {})
    hooked.block.gate.register_forward_hook(lambda *_: None)
    return {
        "hooked": hooked.reason(),
        "served": {name: served(next(folders), *given[:2]) for name, given in MODELS.items()},
        "faults": {name: with_fault(next(folders), name) for name in moe_blocks.FAULTS},
        "reasons": {
            name: Blocks(next(folders), changes, **arguments).reason()
            for name, (changes, arguments, _) in STANDING_DOWN.items()
        },
        **int4_experts(folders),
    }


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    return run_in_subprocess(everything, tmp_path_factory.mktemp("blocks"))


@pytest.mark.parametrize("name", MODELS)
def test_both_blocks_are_fused_and_closer_to_float32_than_stock(found, name):
    served = found["served"][name]
    assert served["fused shared experts"] == MODELS[name][2]
    assert served["on"] == [["dense_mlp"], ["moe_block"]]
    assert served["same experts"] == 1
    assert served["ours"] < served["stock"] / 4


@pytest.mark.parametrize("name", MODELS)
def test_large_batches_and_calls_for_the_parts_stay_with_the_host(found, name):
    small_dense, *others = found["served"][name]["changes"]
    assert 0 < small_dense < 0.08 and others == [0, 0, 0]


@pytest.mark.parametrize("name", MODELS)
def test_a_padded_row_chooses_no_expert(found, name):
    assert found["served"][name]["padded"] == [[-1] * 4, True]


@pytest.mark.parametrize("name", moe_blocks.FAULTS)
def test_a_planted_fault_is_caught(found, name):
    assert moe_blocks.FAULTS[name][1] in found["faults"][name]


@pytest.mark.parametrize("name", STANDING_DOWN)
def test_it_stands_down_with_a_reason(found, name):
    assert STANDING_DOWN[name][2] in found["reasons"][name]


def test_a_router_that_another_plugin_watches_is_left_alone(found):
    assert found["hooked"] == "another plugin has hooked MoEGate"


def test_int4_experts_are_fused_as_predicted_and_give_stocks_results(found):
    served = found["int4"]
    assert served["fused"] == served["predicted"] and served["fused"][0] is True
    assert served["calls"] == [9] and served["same experts"] == 1
    small, large = served["errors"]
    assert 0 < small < 0.01 and large == 0 and served["csrc"] < 0.004
    assert served["padded"] == [[-1] * 2, True]


@pytest.mark.parametrize("name", four_bit.INT4_FAULTS)
def test_a_fault_planted_in_int4_experts_is_caught(found, name):
    assert four_bit.INT4_FAULTS[name][1] in found["int4"]["faults"][name]


@pytest.mark.parametrize("name", INT4_STANDING_DOWN)
def test_int4_stands_down_as_predicted(found, name):
    built, predicted = found["int4 refusals"][name]
    assert INT4_STANDING_DOWN[name][2] in built and predicted is not True
