"""The plan for a layer's dense MLP or MoE block."""

import pytest

from configs import SHARED, explained, fp8, model
from mlafuse.explain import Options, explain
from mlafuse.fusions import AROUND_EXPERTS, Fusion
from mlafuse.hardware import GPUS
from mlafuse.settings import Settings
from moe_blocks import GROUPED

R1 = GROUPED | {"n_routed_experts": 256, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4}
R1 |= {"moe_intermediate_size": 2048, "intermediate_size": 18432, "num_nextn_predict_layers": 1}
R1 |= {"hidden_size": 7168, "num_hidden_layers": 2}
EIGHT_RANKS = {"tensor_parallel_size": 8}
HOSTS = pytest.mark.parametrize("host", ["vllm", "sglang"])


def verdicts(changes=None, quantization=None, gpu="sm90", tensor_parallel_size=8, **options):
    """Of `dense_mlp` in the dense layer, and of `moe_block` in the next one and in the draft."""
    config = model(quantization or fp8(), **R1 | (changes or {}))
    plan = explained(config, gpu, tensor_parallel_size=tensor_parallel_size, **options).plan
    dense, experts, draft = plan.layers
    found = dense.fusions["dense_mlp"], experts.fusions["moe_block"], draft.fusions["moe_block"]
    assert not dense.has("moe_block") and not experts.has("dense_mlp")
    return [verdict.enabled or verdict.reason for verdict in found]


@HOSTS
@pytest.mark.parametrize("ranks", [4, 8, 16])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"architectures": ["DeepseekV32ForCausalLM"], "index_topk": 2048},
        {"n_routed_experts": 384, "n_group": 1, "topk_group": 1},
    ],
)
def test_every_layer_is_fused(host, ranks, changes):
    assert verdicts(changes, host=host, tensor_parallel_size=ranks) == [True] * 3


@HOSTS
@pytest.mark.parametrize(
    ("arguments", "dense_too", "reason"),
    [
        ({"enable_expert_parallel": True, "moe_backend": "triton"}, False, "ranks exchange"),
        ({"moe_backend": "deep_gemm"}, False, "does not read the weights of the deep_gemm"),
        ({"changes": {"scoring_func": "softmax"}}, False, "sigmoid scores"),
        ({"changes": {"n_shared_experts": 2}}, False, "2 shared experts"),
        ({"changes": {"n_routed_experts": 160}}, False, "8 of 20"),
        ({"tensor_parallel_size": 1}, False, "up to 1024 wide"),
        ({"enable_lora": True}, True, "LoRA"),
        ({"batch_invariant": True}, True, "own order of summation"),
        ({"gpu": "sm100"}, True, "sm90 alone"),
        ({"changes": {"hidden_size": 4096}}, True, "hidden size of"),
        ({"quantization": fp8(weight_block_size=None)}, True, "not in DeepSeek's block FP8"),
    ],
)
def test_it_stands_down_with_a_reason(host, arguments, dense_too, reason):
    dense, experts, _ = verdicts(host=host, **arguments)
    assert reason in experts
    assert reason in dense if dense_too else dense is True


def around(changes=None, gpu="sm90", **options):
    """The decisions on the fusions around the experts, in the layer that has experts."""
    config = model(fp8(), **R1 | (changes or {}))
    dense, experts, _ = explained(config, gpu, **EIGHT_RANKS | options).plan.layers
    assert not any(map(dense.has, AROUND_EXPERTS))
    return {name: experts.fusions[name] for name in AROUND_EXPERTS & experts.fusions.keys()}


@pytest.mark.parametrize(
    ("options", "form", "for_both"),
    [
        ({}, "fp8-group128:tma:ue8m0", True),
        ({"tensor_parallel_size": 1}, "fp8-group128:tma:ue8m0", True),
        ({"linear_backend": "cutlass"}, "fp8-group128:ue8m0", False),
        ({"gpu": "gfx942"}, "fp8-group128", True),
        ({"host": "sglang"}, "fp8-group128:fast_group", False),
    ],
)
def test_the_norm_emits_what_the_experts_take(options, form, for_both):
    decisions = around(**options)
    assert all(decision.enabled for decision in decisions.values())
    norm = decisions["moe_norm_quant"]
    assert (str(norm.emits), "routed and the shared" in norm.reason) == (form, for_both)


@HOSTS
@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"enable_expert_parallel": True, "moe_backend": "triton"}, "ranks exchange"),
        ({"moe_backend": "deep_gemm"}, "does not hook the steps of the deep_gemm"),
        ({"changes": {"scoring_func": "softmax"}}, "sigmoid scores"),
        ({"changes": {"n_shared_experts": 2}}, "2 shared experts"),
        ({"enable_lora": True}, "LoRA"),
        ({"batch_invariant": True}, "own order of summation"),
        ({"dtype": "float16"}, "float16"),
    ],
)
def test_nothing_around_the_experts_is_fused(host, arguments, reason):
    decisions = around(host=host, **arguments).values()
    assert {(decision.enabled, reason in decision.reason) for decision in decisions} == {
        (False, True)
    }


@HOSTS
@pytest.mark.skipif(not SHARED.is_dir(), reason="no published configs here")
@pytest.mark.parametrize(
    ("gpu", "options", "reason"),
    [
        ("sm90", {}, None),
        ("sm90", {"tensor_parallel_size": 16}, None),
        ("sm90", {"tensor_parallel_size": 32, "moe_backend": "marlin"}, None),
        ("sm90", {"moe_backend": "triton"}, "are not INT4 experts"),
        ("sm90", {"enable_expert_parallel": True}, "ranks exchange"),
        ("sm90", {"enable_lora": True}, "LoRA"),
        ("sm80", {}, "sm90 alone"),
    ],
)
def test_kimi_k2_5s_int4_experts(host, gpu, options, reason):
    fusion, launch = Fusion.INT4_MOE_BLOCK, Options(host=host, **EIGHT_RANKS | options)
    plan = explain(str(SHARED / "Kimi-K2.5"), GPUS[gpu], launch, Settings()).plan
    assert sum(layer.has(fusion) for layer in plan.layers) == (0 if reason else 60)
    assert (reason or "batches of up to") in plan.layers[1].fusions[fusion].reason


@pytest.mark.skipif(not SHARED.is_dir(), reason="no published configs here")
@pytest.mark.parametrize(
    ("name", "options", "layers"),
    [
        ("DeepSeek-V4-Flash", {"tensor_parallel_size": 4}, 44),
        ("DeepSeek-V4-Flash", EIGHT_RANKS, 44),
        ("DeepSeek-V4-Flash", {"tensor_parallel_size": 1}, 0),
        ("DeepSeek-V4-Flash-NVFP4", EIGHT_RANKS, 0),
        ("DeepSeek-V4.1-Flash-NVFP4", EIGHT_RANKS, 0),
        ("DeepSeek-V4-Flash", EIGHT_RANKS | {"host": "sglang", "moe_backend": "marlin"}, 44),
        ("DeepSeek-V4-Flash", EIGHT_RANKS | {"host": "sglang"}, 44),
        ("DeepSeek-V4-Flash", EIGHT_RANKS | {"host": "sglang", "mxfp4_moe_precision": "fp8"}, 0),
        ("DeepSeek-V4-Flash", EIGHT_RANKS | {"host": "sglang", "moe_backend": "humming"}, 0),
    ],
)
def test_v4s_mxfp4_experts(name, options, layers):
    fusion = Fusion.MXFP4_MOE_BLOCK
    plan = explain(str(SHARED / name), GPUS["sm90"], Options(**options), Settings()).plan
    fused = [planned.layer for planned in plan.layers if planned.has(fusion)]
    assert len(fused) == layers
    assert [layer.index for layer in fused if layer.mlp.by_token_id] == [0, 1, 2][:layers]
