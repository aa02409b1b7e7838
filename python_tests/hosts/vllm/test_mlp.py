"""vLLM's real MLP and MoE block on the CPU, posing as a Hopper GPU, with and without mlafuse."""

import contextlib
import os
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

import four_bit
import humming_packing
import moe_blocks
import posing
import vllm_four_bit
import vllm_on_cpu
import vllm_v4_experts as v4
from mlafuse.fusions import Fusion
from mlafuse.runtime.readback import relative_error
from mlafuse.settings import Backend, Settings

pytestmark = pytest.mark.vllm

HIDDEN = 2048
OTHERS = frozenset(Fusion) - {Fusion.MOE_BLOCK, Fusion.DENSE_MLP}
ONLY_OURS = Settings(backend=Backend.REFERENCE, disable=OTHERS)
# DeepSeek-V3 scales the routed sum, and GLM-5 the top-k weights.
MODELS = {"deepseek": moe_blocks.GROUPED, "glm": moe_blocks.FLAT}
EXPERT_PARALLEL = {"tensor_parallel_size": 2, "enable_expert_parallel": True}
FOUR_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 4}
TWO_RANKS = FOUR_HEADS | {"moe_intermediate_size": 256, "intermediate_size": 256}
# Name: changes to the config, engine arguments, and the reason against `moe_block`.
STANDING_DOWN = {
    "expert parallelism": (
        TWO_RANKS,
        EXPERT_PARALLEL | {"moe_backend": "triton"},
        "ranks exchange",
    ),
    "softmax": ({"scoring_func": "softmax"}, {}, "sigmoid scores with a bias"),
    "two shared experts": ({"n_shared_experts": 2}, {}, "gate_up_proj is built as 512 x 2048"),
    "small groups": ({"n_group": 8}, {}, "got 8 of 4"),
}
INT4, MXFP4 = Fusion.INT4_MOE_BLOCK, Fusion.MXFP4_MOE_BLOCK
INT4_BACKENDS = {"auto": "HummingIndexedExperts", "marlin": "MarlinExperts"}
INT4_STANDING_DOWN = {
    **{name: (changes, {}, why) for name, (changes, why) in four_bit.INT4_NEAR_MISSES.items()},
    "an INT4 shared expert": ({"quantization_config": four_bit.int4(ignore=())}, {}, "not read"),
    "Triton's layout": ({}, {"moe_backend": "triton"}, "are not INT4 experts"),
    "padded by Humming": ({"moe_intermediate_size": 192}, {}, "are not INT4 experts"),
    "expert parallelism": (TWO_RANKS, EXPERT_PARALLEL, "ranks exchange"),
}
_NOT_PACKED = "are not MXFP4 experts"
_TWO_WIDE = {"moe_intermediate_size": 256}
V4_STANDING_DOWN = {
    "Marlin's layout": ({}, {"moe_backend": "marlin"}, _NOT_PACKED),
    "FP8 experts": ({"expert_dtype": "fp8"}, {}, _NOT_PACKED),
    "images": ({"vision_n_layers": 2}, {}, "image tokens are routed"),
    "sigmoid": ({"scoring_func": "sigmoid"}, {}, "sqrtsoftplus"),
    "two shared experts": ({"n_shared_experts": 2}, {}, "gate_up_proj is built as 512 x 2048"),
    "expert parallelism": (_TWO_WIDE, EXPERT_PARALLEL, "ranks exchange"),
}


def _experts(self, output, hidden_states, w1, w2, topk_weights, topk_ids, **_):
    weights = w1, self.w1_scale, w2, self.w2_scale
    x = moe_blocks.quantised(hidden_states)
    output.copy_(moe_blocks.routed_experts(x, weights, topk_weights, topk_ids))


def _stand_in():
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
    from vllm.model_executor.layers.fused_moe.runner import moe_runner, shared_experts

    vllm_on_cpu.stand_in_for_kernels().impl(
        "moe_forward_shared", moe_runner._moe_forward_shared, "CPU"
    )
    patch.multiple(TritonExperts, apply=_experts, expects_unquantized_inputs=True).start()
    patch.object(shared_experts, "aux_stream", return_value=None).start()
    mm = torch.mm
    torch.mm = lambda x, weight, out_dtype=None: mm(x.to(out_dtype), weight.to(out_dtype))


def load(folder, shape="deepseek", changes=None, **arguments):
    arguments = {"linear_backend": "cutlass", "max_num_batched_tokens": 80} | arguments
    changes = MODELS[shape] | (changes or {})
    config, model = vllm_on_cpu.load(folder, shape, "block", 2, changes, **arguments)
    model.model.layers[1].mlp.gate.allow_ll_bf16_gemm = False
    experts = model.model.layers[1].mlp.experts.routed_experts
    experts.w13_weight_scale_inv.data *= experts.w13_weight.shape[-1] ** -0.5
    experts.w2_weight_scale_inv.data *= 128**-0.5
    with posing.building(config, "cpu"):
        experts.quant_method.process_weights_after_loading(experts)
    return config, model


@contextlib.contextmanager
def step(config, is_padding=None):
    from vllm.forward_context import create_forward_context, override_forward_context

    context = create_forward_context(None, config)
    context.is_padding = is_padding
    with override_forward_context(context):
        yield


def run(config, block, x, is_padding=None, **inputs):
    captured = []
    block.experts.router.set_capture_fn(captured.append)
    with step(config, is_padding):
        return block(x, **inputs), captured[0]


def served(folder, shape):
    config, model = load(folder, shape)
    dense, block = (layer.mlp for layer in model.model.layers)
    rows = torch.randn(70, HIDDEN).bfloat16()

    def outputs():
        with step(config):
            return [dense(rows[:5]), dense(rows), block(rows.clone())]

    plans = []
    with vllm_on_cpu.serving(config):
        stock = outputs()
        found = moe_blocks.errors_against_transformers(
            run=lambda x: run(config, block, x),
            fuse=lambda: plans.append(vllm_on_cpu.fuse(model, config, ONLY_OURS)),
            hidden=HIDDEN,
        )
        found["changes"] = list(map(relative_error, outputs(), stock))
        poisoned = rows[:3].index_fill(0, torch.tensor(1), torch.nan)
        output, ids = run(config, block, poisoned, torch.tensor([False, True, False]))
        found["padded"] = [ids[1].tolist(), bool(output.isfinite().all())]
        graphs = []
        with torch.compiler.set_stance("default"), step(config):
            traced = torch.compile(
                lambda x: block(dense(x)),
                backend=lambda graph, _: graphs.append(graph.code) or (lambda *_: [rows]),
                fullgraph=True,
                dynamic=True,
            )
            traced(rows[:3].clone()), traced(rows.clone())
    found["graphs"] = graphs
    found["on"] = [sorted(filter(layer.has, layer.fusions)) for layer in plans[0].layers]
    return found


def reason(config, model):
    with vllm_on_cpu.serving(config):
        return vllm_on_cpu.fused(vllm_on_cpu.fuse(model, config, ONLY_OURS), layer=1)["moe_block"]


def with_faults(folder):
    """A fusion that is stood down leaves its block as it was, so one model serves for all."""
    loaded, reasons = load(folder), {}
    for name in moe_blocks.FAULTS:
        with moe_blocks.planted(name):
            reasons[name] = reason(*loaded)
    loaded[1].model.layers[1].mlp.gate.register_forward_hook(lambda *_: None)
    return reasons | {"hooked": reason(*loaded)}


def all_reduces(folder, shape):
    """How many the proof makes, and then each block in a small and in a large batch."""
    from vllm.distributed import GroupCoordinator

    config, model = load(folder, shape, TWO_RANKS, tensor_parallel_size=2)
    with patch.object(GroupCoordinator, "all_reduce", side_effect=lambda x: x) as reduce:
        assert reason(config, model) is True
        counts = [reduce.call_count]
        for layer in model.model.layers:
            for tokens in 2, 70:
                reduce.reset_mock()
                with vllm_on_cpu.serving(config), step(config):
                    layer.mlp(torch.randn(tokens, HIDDEN).bfloat16())
                counts.append(reduce.call_count)
    return counts


def outcomes(loaded, fusion):
    """Fuse nothing else, and give each layer's verdict with its facts."""
    (config, model), settings = loaded, four_bit.only(fusion)
    with vllm_on_cpu.serving(config):
        plan = vllm_on_cpu.fuse(model, config, settings)
    return [four_bit.outcome(planned, fusion) for planned in plan.layers]


def verdict(loaded, fusion):
    """True or the reason against `fusion`, in the second layer."""
    return outcomes(loaded, fusion)[1][0]


def int4_served(folder, backend):
    loaded = config, model = vllm_four_bit.load_int4(folder, moe_backend=backend)
    block, faults = model.model.layers[1].mlp, {}
    for name in four_bit.INT4_FAULTS if backend == "auto" else ():
        with moe_blocks.planted(name, INT4, four_bit.INT4_FAULTS):
            faults[name] = verdict(loaded, INT4)
    with vllm_on_cpu.serving(config):
        found = four_bit.against_stock(
            run=lambda x: run(config, block, x), fuse=lambda: outcomes(loaded, INT4)[1], op=INT4
        )
        found["csrc"] = four_bit.error_of_csrc(lambda x: run(config, block, x), INT4)
        poisoned = torch.ones(2, HIDDEN).bfloat16().index_fill(0, torch.tensor(1), torch.nan)
        output, ids = run(config, block, poisoned, torch.tensor([False, True]))
    return found | {
        "predicted": four_bit.predicted(folder, INT4, moe_backend=backend)[1],
        "kernel": type(block.experts._quant_method.moe_kernel.fused_experts).__name__,
        "padded": [ids[1].tolist(), bool(output.isfinite().all())],
        "faults": faults,
    }


def int4_refusals(folders):
    """For each near miss: the adapter's reason, and the prediction's."""
    found = {}
    for name, (changes, arguments, _) in INT4_STANDING_DOWN.items():
        folder = next(folders)
        built = verdict(vllm_four_bit.load_int4(folder, changes, **arguments), INT4)
        found[name] = built, four_bit.predicted(folder, INT4, **arguments)[1][0]
    with (
        patch.dict(os.environ, VLLM_HUMMING_INPUT_QUANT_CONFIG='{"dtype": "float8e4m3"}'),
        patch.object(humming_packing, "_repack", lambda inputs, **_: inputs),  # Nothing reads it.
    ):
        found["FP8 input"] = verdict(vllm_four_bit.load_int4(next(folders)), INT4)
    return found


def without_minus_8(folders):
    """Verdicts on weights of -7 to 7, in a worker with the fusion off and in one with it on."""
    from mlafuse.hosts.vllm import switch

    verdicts = []
    for disabled in INT4, "":
        with patch.dict(os.environ, MLAFUSE_DISABLE=disabled):
            switch.enter_worker(SimpleNamespace(additional_config={"mlafuse": True}))
        verdicts.append(verdict(vllm_four_bit.load_int4(next(folders), least=-7), INT4))
    return verdicts


def v4_served(folder):
    loaded = config, model = v4.load(folder)
    found = {"faults": {}}
    for name in four_bit.HUMMING_FAULTS:
        with moe_blocks.planted(name, MXFP4, four_bit.HUMMING_FAULTS):
            found["faults"][name] = verdict(loaded, MXFP4)

    def both(x, is_padding=None):
        """Each layer's rows in turn, for inputs that reach the limit."""
        ids = torch.arange(len(x), dtype=torch.int32) * 37 % v4.CONFIG["vocab_size"]
        runs = (run(config, it.ffn, 4 * x, is_padding, input_ids=ids) for it in model.model.layers)
        return [torch.cat(parts) for parts in zip(*runs, strict=True)]

    with vllm_on_cpu.serving(config):
        found |= four_bit.against_stock(run=both, fuse=lambda: outcomes(loaded, MXFP4), op=MXFP4)
        found["csrc"] = four_bit.error_of_csrc(both, MXFP4)
        poisoned = torch.ones(2, HIDDEN).bfloat16().index_fill(0, torch.tensor(1), torch.nan)
        output, ids = both(poisoned, torch.tensor([False, True]))
    return found | {
        "predicted": four_bit.predicted(folder, MXFP4, linear_backend="cutlass")[:2],
        "padded": [ids[1::2].tolist(), bool(output.isfinite().all())],
    }


def v4_refusals(folders):
    """For each near miss: the adapter's reason, and the prediction's where it has one."""
    found = {}
    for name, (changes, arguments, _) in V4_STANDING_DOWN.items():
        built = verdict(v4.load(folder := next(folders), changes, **arguments), MXFP4)
        found[name] = built, four_bit.predicted(folder, MXFP4, **arguments)[1][0]
    unquantised = {"moe": {"activation": None}}
    found["16-bit input"] = verdict(v4.load(next(folders), quantization_config=unquantised), MXFP4)
    loaded = _, model = v4.load(next(folders), widens_scales=False)
    found["e8m0 scales"] = verdict(loaded, MXFP4)
    for flag in "use_sequence_parallel", "use_native_mega_moe":  # Their launches need more ranks.
        with patch.object(model.model.layers[1].ffn, flag, True):
            found[flag] = verdict(loaded, MXFP4)
    return found


def four_bit_experts(folders):
    vllm_four_bit.stand_in()
    four_bit.widen_each_expert_once()
    return {
        "int4": {backend: int4_served(next(folders), backend) for backend in INT4_BACKENDS},
        "int4 refusals": int4_refusals(folders),
        "without -8": without_minus_8(folders),
        "v4": v4_served(next(folders)),
        "v4 refusals": v4_refusals(folders),
    }


def everything(folder):
    posing.pose_as_cuda(90)
    _stand_in()
    folders = (Path(folder, str(index)) for index in range(100))
    return {
        "served": {shape: served(next(folders), shape) for shape in MODELS},
        "faults": with_faults(next(folders)),
        "reduces": {shape: all_reduces(next(folders), shape) for shape in MODELS},
        "reasons": {
            name: reason(*load(next(folders), "deepseek", changes, **arguments))
            for name, (changes, arguments, _) in STANDING_DOWN.items()
        },
        **four_bit_experts(folders),
    }


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    env = {"VLLM_USE_FUSED_MOE_GROUPED_TOPK": "0"}  # vLLM's own top-k, in PyTorch
    return posing.run_in_subprocess(everything, tmp_path_factory.mktemp("blocks"), env=env)


@pytest.mark.parametrize("shape", MODELS)
def test_both_blocks_are_fused_and_closer_to_float32_than_stock(found, shape):
    served = found["served"][shape]
    assert served["on"] == [["dense_mlp"], ["moe_block"]]
    assert served["same experts"] > 0.8
    assert served["ours"] < served["stock"] / 4


@pytest.mark.parametrize("shape", MODELS)
def test_large_batches_stay_with_the_host(found, shape):
    small_dense, large_dense, large_moe = found["served"][shape]["changes"]
    assert 0 < small_dense < 0.08 and large_dense == 0
    assert large_moe < 0.003  # The scale and the add round once.


@pytest.mark.parametrize("shape", MODELS)
def test_a_padded_row_chooses_no_expert(found, shape):
    assert found["served"][shape]["padded"] == [[-1] * 4, True]


@pytest.mark.parametrize("shape", MODELS)
def test_one_traced_graph_serves_small_and_large_batches(found, shape):
    (graph,) = found["served"][shape]["graphs"]
    assert "vllm_moe" in graph and "vllm_mlp" in graph


def test_the_all_reduce_stays_the_hosts_and_the_proof_makes_none(found):
    # A sparse model's next norm does the all-reduce.
    assert found["reduces"] == {"deepseek": [0, 1, 1, 1, 1], "glm": [0] * 5}


@pytest.mark.parametrize("name", moe_blocks.FAULTS)
def test_a_planted_fault_is_caught(found, name):
    assert moe_blocks.FAULTS[name][1] in found["faults"][name]


@pytest.mark.parametrize("name", STANDING_DOWN)
def test_it_stands_down_with_a_reason(found, name):
    assert STANDING_DOWN[name][2] in found["reasons"][name]


def test_a_router_that_another_plugin_watches_is_left_alone(found):
    assert "has hooked GateLinear" in found["faults"]["hooked"]


@pytest.mark.parametrize("backend", INT4_BACKENDS)
def test_int4_experts_are_fused_as_predicted_and_give_stocks_results(found, backend):
    served = found["int4"][backend]
    assert served["kernel"] == INT4_BACKENDS[backend]
    assert served["fused"] == served["predicted"] and served["fused"][0] is True
    assert served["calls"] == [9] and served["same experts"] > 0.8
    small, large = served["errors"]
    assert 0 < small < 0.01 and large < moe_blocks.ROUNDING and served["csrc"] < 0.004
    assert served["padded"] == [[-1] * 2, True]


@pytest.mark.parametrize("name", four_bit.INT4_FAULTS)
def test_a_fault_planted_in_int4_experts_is_caught(found, name):
    assert four_bit.INT4_FAULTS[name][1] in found["int4"]["auto"]["faults"][name]


@pytest.mark.parametrize("name", INT4_STANDING_DOWN)
def test_int4_stands_down_as_predicted(found, name):
    built, predicted = found["int4 refusals"][name]
    assert INT4_STANDING_DOWN[name][2] in built and predicted is not True


def test_int4_stands_down_where_humming_repacks_for_fp8_input(found):
    assert "with a_dtype float8e4m3" in found["int4 refusals"]["FP8 input"]


def test_only_the_fusion_keeps_humming_from_recoding_weights_without_minus_8(found):
    recoded, kept = found["without -8"]
    assert "with b_dtype float4e0m3" in recoded and kept is True


def test_v4s_experts_are_fused_as_predicted_and_give_stocks_results(found):
    served = found["v4"]
    assert served["fused"] == served["predicted"]
    assert [("by_token_id=True" in facts, on) for on, facts in served["fused"]] == [
        (True, True),
        (False, True),
    ]
    assert served["calls"] == [9, 9] and served["same experts"] == 1
    small, large = served["errors"]
    assert 0 < small < 0.08 and large == 0  # vLLM quantises the input of all four GEMMs.
    assert served["csrc"] < 0.004
    assert served["padded"] == [[[-1] * 2] * 2, True]


@pytest.mark.parametrize("name", four_bit.HUMMING_FAULTS)
def test_a_fault_planted_in_v4s_experts_is_caught(found, name):
    assert four_bit.HUMMING_FAULTS[name][1] in found["v4"]["faults"][name]


@pytest.mark.parametrize("name", V4_STANDING_DOWN)
def test_v4s_experts_stand_down_as_predicted(found, name):
    built, predicted = found["v4 refusals"][name]
    assert V4_STANDING_DOWN[name][2] in built and predicted is not True


@pytest.mark.parametrize(
    ("name", "why"),
    [
        ("e8m0 scales", "not float32"),
        ("use_sequence_parallel", "a share of the tokens"),
        ("16-bit input", _NOT_PACKED),
        ("use_native_mega_moe", "MegaMoE routes"),
    ],
)
def test_v4s_experts_stand_down_for_what_only_the_built_block_shows(found, name, why):
    assert why in found["v4 refusals"][name]
