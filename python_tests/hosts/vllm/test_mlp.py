"""vLLM's real MLP and MoE block on the CPU, posing as a Hopper GPU, with and without mlafuse."""

import contextlib
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

import moe_blocks
import posing
import vllm_on_cpu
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


def run(config, block, x, is_padding=None):
    captured = []
    block.experts.router.set_capture_fn(captured.append)
    with step(config, is_padding):
        return block(x), captured[0]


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
