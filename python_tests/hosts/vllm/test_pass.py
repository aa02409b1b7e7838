"""The FX pass inside vLLM's real pass manager, on graphs traced from vLLM's real layers."""

import collections
import contextlib
import functools
import tempfile
from pathlib import Path
from unittest.mock import patch

import pytest

from mlafuse.fusions import Fusion
from models import WEIGHTS, write_config
from posing import building, engine_config, pose_as_cuda, run_in_subprocess

pytestmark = pytest.mark.vllm

SMALL = {"hidden_size": 1024, "intermediate_size": 256, "max_position_embeddings": 4096}
OPT_IN = {"custom_ops": ["+quant_fp8"], "pass_config": {"fuse_norm_quant": True}}
INLINE = {"custom_ops": ["-quant_fp8"]}
SWAP_AB = "fp8-group128:tma:ue8m0:swap_ab"


def case(shape, weights, capability=90, disable="", model=None, **engine):
    return shape, weights, capability, disable, model or {}, engine


# Name: (launch, the form that the norms emit, how many of them). Every model has two layers, whose
# input and post-attention norms feed FP8 projections, as do DeepSeek's q norms.
MODELS = {
    "hopper": (case("deepseek", "block"), SWAP_AB, 6),
    "deep_gemm": (
        case("deepseek", "block", linear_backend="deep_gemm"),
        "fp8-group128:tma:ue8m0",
        6,
    ),
    "cutlass": (case("deepseek", "block", linear_backend="cutlass"), "fp8-group128:column", 6),
    "triton": (case("deepseek", "block", linear_backend="triton"), "fp8-group128", 6),
    "inline groups": (
        case("llama", "block", linear_backend="deep_gemm", compilation_config=INLINE),
        "fp8-group128:column:ue8m0:floored",
        4,
    ),
    "token": (case("deepseek", "token"), "fp8-token:reciprocal", 6),
    "token, opt-in": (case("deepseek", "token", compilation_config=OPT_IN), "fp8-token", 6),
    "two readers": (
        case("deepseek", "token", model={"q_lora_rank": None}),
        "fp8-token:reciprocal",
        4,
    ),
    "static": (case("llama", "static"), "fp8-static", 4),
    "static, opt-in": (case("llama", "static", compilation_config=OPT_IN), "fp8-static", 4),
    "any epsilon": (case("llama", "block", model={"rms_norm_eps": 3e-4}), SWAP_AB, 4),
    # The first layer's norms are left to Inductor, which can merge them with the embedding.
    "bf16": (case("deepseek", "bf16"), "none", 2),
    "bf16, no input norm": (case("deepseek", "bf16", disable="input_norm"), None, 0),
    "bf16, no MLA": (case("llama", "bf16"), None, 0),
    "no q norm": (case("deepseek", "block", disable="q_norm_quant"), SWAP_AB, 4),
    "only q norm": (case("deepseek", "block", disable="input_norm_quant"), SWAP_AB, 2),
    "blackwell": (
        case("deepseek", "block", 100, linear_backend="deep_gemm"),
        "fp8-group128:packed:ue8m0",
        6,
    ),
}

# At these widths the projections are ours. Name: (launch, whether each layer's op has its norm).
WIDE = {"hidden_size": 7168, "num_attention_heads": 8, "num_key_value_heads": 8}
PROJECTING = {
    "wide": (case("deepseek", "block", model=WIDE), ["norm", "add + norm"]),
    "wide, bf16": (case("deepseek", "bf16", model=WIDE), ["norm", "add + norm"]),
    "wide, norm off": (case("deepseek", "token", 90, "input_norm_quant", WIDE), ["normed"] * 2),
}

HALF_PLAIN = {
    "q_lora_rank": None,
    "quantization_config": WEIGHTS["token"] | {"ignore": ["lm_head", "re:.*kv_a_proj_with_mqa"]},
}
# Without a compiler, hooks fuse the same norms. Name: (launch, each layer's quantisers in order:
# ours with their form and whether they keep a 16-bit copy, then those of o_proj and the MLP).
EAGER = {
    "eager, token": (case("deepseek", "token", enforce_eager=True), [["fp8-token", False]] * 2),
    "eager, static": (case("deepseek", "static", enforce_eager=True), [["fp8-static", False]] * 2),
    "eager, no key": (
        case("deepseek", "block", enforce_eager=True, linear_backend="deep_gemm"),
        [["fp8-group128:tma:ue8m0", False]] * 2,
    ),
    "eager, one plain reader": (
        case("deepseek", "token", model=HALF_PLAIN, enforce_eager=True),
        [["fp8-token", True]],
    ),
}


class _Done(Exception):
    pass


def _after_passes(config, function, *inputs, results=None):
    """Inductor's graph of `function` once vLLM's passes have run.

    Given a list for its `results`, the graph is also compiled and run.
    """
    import torch
    from torch._inductor.compile_fx import compile_fx
    from vllm.compilation.passes.inductor_pass import pass_context
    from vllm.compilation.passes.ir.inplace_functionalization import (
        VllmIRInplaceFunctionalizationPass,
    )
    from vllm.compilation.passes.pass_manager import PostGradPassManager
    from vllm.config.utils import Range
    from vllm.forward_context import set_forward_context

    manager, graphs = PostGradPassManager(), []
    manager.configure(config)

    def passes(graph):
        manager(graph)
        graph.lint()
        graphs.append(graph)
        if results is None:
            raise _Done

    options = config.compilation_config.inductor_compile_config | {
        "pre_grad_custom_pass": VllmIRInplaceFunctionalizationPass(config),
        "post_grad_custom_post_pass": passes,
        "fx_graph_cache": False,
    }
    torch.compiler.reset()
    for tensor in inputs:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    compiled = torch.compile(
        function, backend=functools.partial(compile_fx, config_patches=options), fullgraph=True
    )
    with torch.inference_mode(), pass_context(Range(1, 256)), set_forward_context(None, config):
        try:
            results += compiled(*inputs)
        except Exception:
            if results is not None or not graphs:
                raise
    return graphs[0], [type(graph_pass).__name__ for graph_pass in manager.passes]


def _census(graph):
    """Our norms, and the count of every other op."""
    ours, others = [], collections.Counter()
    for node in graph.nodes:
        name = str(node.args[0] if "auto_functionalized" in str(node.target) else node.target)
        if name.startswith("mlafuse") and "norm_quant" in name:
            names = "x", "weight", "eps", "form", "residual", "scale", "keep_normed"
            given = node.kwargs or dict(zip(names, node.args, strict=False))
            facts = {key: given[key] for key in ("form", "eps", "keep_normed")}
            ours.append(facts | {"in_place": "add_" in name})
        else:
            others[name] += 1
    return {"ours": ours, "others": others}


@contextlib.contextmanager
def _engine(shape, weights, capability, disable, model, engine):
    """A model with the plugin applied, and its config. Its tensors are on the CPU."""
    pose_as_cuda(capability)
    import torch
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader.utils import initialize_model

    from mlafuse.hardware import GPUS
    from mlafuse.runtime import library
    from mlafuse.settings import Settings
    from vllm_on_cpu import hook_unproven

    folder = write_config(Path(tempfile.mkdtemp()), shape, weights, 2, **SMALL | model)
    config = engine_config(folder, max_model_len=256, max_num_seqs=4, **engine)
    settings = Settings.from_environment(
        Fusion, {"MLAFUSE_BACKEND": "reference", "MLAFUSE_DISABLE": disable}
    )
    config.kernel_config.ir_op_priority.set_default()
    with building(config, "cpu"):
        built = initialize_model(config)
        for linear in built.modules():
            if hasattr(linear, "scheme"):
                linear.quant_method.process_weights_after_loading(linear)
            # For block FP8 that step needs a GPU. It leaves shapes alone, and plain parameters.
            for name, parameter in linear.named_parameters(recurse=False):
                setattr(linear, name, torch.nn.Parameter(parameter.data, requires_grad=False))
    gpu = patch.object(library, "gpu_of", return_value=GPUS[f"sm{capability}"])
    with set_current_vllm_config(config), gpu:
        plan = hook_unproven(built, config, settings)
        yield built, config, plan


def _near_misses(config):
    """Small graphs around vLLM's own norm and quantiser."""
    import torch
    from vllm import ir
    from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
    from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8
    from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape

    token = QuantFP8(False, GroupShape.PER_TOKEN, compile_native=False)
    tensor = QuantFP8(False, GroupShape.PER_TENSOR, compile_native=False)
    static = QuantFP8(True, GroupShape.PER_TENSOR, compile_native=False)
    weight, bound = torch.ones(256).bfloat16(), torch.ones(1, dtype=torch.float32)
    float_weight, half_weight, other_bound = weight.float(), weight[:128].clone(), bound.clone()

    forms = "fp8-token", "fp8-token:reciprocal", "fp8-static", "fp8-group64", "fp8-group128"
    allowed = [["input_norm_quant", width, form] for width in (128, 256) for form in forms]
    config.additional_config["mlafuse_plan"]["allowed"] = allowed

    def norm(x, weight=weight, *more):
        return ir.ops.rms_norm(x, weight, 1e-6, *more)

    functions = {
        "group 64": lambda x: per_token_group_quant_fp8(norm(x), 64, use_ue8m0=False),
        "float32 weight": lambda x: token(norm(x, float_weight)),
        "float32 weight, residual": lambda x: token(
            ir.ops.fused_add_rms_norm(x, x * x, float_weight, 1e-6)[0]
        ),
        "a 16-bit reader": lambda x: (token(y := norm(x)), y @ y.T),
        "two static scales": lambda x: (static(y := norm(x), bound)[0], static(y, other_bound)[0]),
        "three dimensions": lambda x: token(norm(x[None]).view(-1, 256)),
        "upper bound": lambda x: token(norm(x), None, bound),
        "dynamic per-tensor": lambda x: tensor(norm(x)),
        "computed weight": lambda x: token(norm(x, weight + 1)),
        "no weight": lambda x: token(norm(x, None)),
        "part of the variance": lambda x: token(norm(x, weight, 128)),
        "a step between": lambda x: token(norm(x) * 2),
        "per-head norm": lambda x: token(norm(x.view(-1, 2, 128), half_weight).view(-1, 256)),
        "unaligned rows": lambda x: token(norm(x[:, 1:129], half_weight)),
        "float32 model": lambda x: token(norm(x.float(), float_weight)),
        "an untried format": lambda x: per_token_group_quant_fp8(norm(x), 128, use_ue8m0=True),
        "another floor": lambda x: per_token_group_quant_fp8(norm(x), 128, 1e-4, use_ue8m0=False),
    }
    return {
        name: _census(_after_passes(config, function, torch.ones(5, 256).bfloat16())[0])["ours"]
        for name, function in functions.items()
    }


def _uncompiled(model):
    for module in model.modules():
        module.do_not_compile = True
    return lambda tokens, positions: model.forward(tokens, positions)


def _eager_ops(model, config):
    """The ops that an uncompiled forward pass dispatches, on fake tensors."""
    import torch
    from torch._subclasses import FakeTensorMode
    from torch.utils._python_dispatch import TorchDispatchMode
    from vllm.forward_context import set_forward_context

    seen = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if (
                op is torch.ops.mlafuse.add_norm_quant.default
                or op is torch.ops.mlafuse.norm_quant.default
            ):
                seen.append([args[3], args[6]])
            elif "quant" in str(op):
                seen.append("host")
            return op(*args, **kwargs or {})

    fake = FakeTensorMode(allow_non_fake_inputs=True)
    with torch.no_grad(), fake, Recorder(), set_forward_context(None, config):
        model(torch.arange(8), torch.arange(8))
    return seen


def _folded_against_eager(model, config):
    """The relative errors of two layers' norms and projections, compiled to the end and run."""
    import torch
    from vllm.forward_context import set_forward_context
    from vllm.utils.torch_utils import _encode_layer_name

    from mlafuse.runtime.readback import relative_error

    for parameter in model.parameters():
        parameter.data.normal_(parameter.dim() == 1, 0.02)
    for layer in model.model.layers:
        layer.self_attn.fused_qkv_a_proj._use_min_latency_gemm = False  # it has no CPU kernel

    def run(x, positions):
        x, residual = x * 2, x.roll(1, 1)
        for layer in model.model.layers:
            normed, residual = layer.input_layernorm(x, residual)
            name = _encode_layer_name(layer.self_attn.mla_attn.mla_attn.layer_name)
            given = normed, None, None, 0.0, positions, name, [8 * 192, 2112, 16], True
            query, latents, _ = torch.ops.mlafuse.vllm_project(*given)
            x = torch.cat([query, latents], 1).repeat(1, 2)[:, :7168] * 2
        return x, residual + 1

    inputs, results = (torch.randn(20, 7168).bfloat16(), torch.arange(20)), []
    graph, _ = _after_passes(config, run, *inputs, results=results)
    assert "vllm_add_project" in str(graph)
    with torch.inference_mode(), set_forward_context(None, config):
        return [relative_error(*pair) for pair in zip(results, run(*inputs), strict=True)]


def _read_weights(model):
    """Whether each row of per-token weights is read with its scale, as the host's GEMM reads it."""
    import torch

    from mlafuse.fusions.projections.call import Stage, check_stage
    from mlafuse.hosts.vllm.blocks.projections import weights_of

    projections = model.model.layers[0].self_attn.mla_attn.mla_attn.mlafuse_projections
    linears, agree = (projections.owner.fused_qkv_a_proj, projections.owner.q_b_proj), []
    for linear, form in zip(linears, projections.forms, strict=True):
        for parameter in linear.parameters():
            parameter.data.copy_(torch.rand(parameter.shape))
        weight, scales, _ = weights_of(linear, form)
        x = torch.ones(1, linear.input_size).bfloat16()
        stage = Stage(None, 0.0, None, form, weight, scales)
        check_stage(stage, x, linear.output_size_per_partition, ("norm", "copy", "weight"))
        hosts = linear.weight.float() * linear.weight_scale.T
        agree.append(torch.equal(weight.float() * scales[:, None], hosts.T))
    return agree


def _survey():
    results = {}
    for name, (launch, _) in EAGER.items():
        with _engine(*launch) as (model, config, _):
            results[name] = _eager_ops(model, config)
    for name, (launch, _, _) in MODELS.items():
        with _engine(*launch) as (model, config, plan):
            import torch

            tokens = torch.arange(8)
            graph, passes = _after_passes(config, _uncompiled(model), tokens.int(), tokens)
            results[name] = _census(graph) | {
                "passes": passes,
                "plan": plan.as_json(),
                "splits": config.compilation_config.splitting_ops,
            }
            if name in ("token", "token, opt-in"):
                results[name]["small"] = _near_misses(config)
    for name, (launch, _) in PROJECTING.items():
        with _engine(*launch) as (model, config, _):
            graph, _ = _after_passes(config, _uncompiled(model), tokens.int(), tokens)
            results[name] = [
                "add + norm" if node.kwargs else "norm" if node.args[2] else "normed"
                for node in graph.nodes
                if "_project" in f"{node.target}{node.args[:1] if node.kwargs else ''}"
            ]
            if name == "wide, bf16":
                results["folded"] = _folded_against_eager(model, config)
            if name == "wide, norm off":
                results["weights"] = _read_weights(model)
    return results


@pytest.fixture(scope="module")
def survey():
    return run_in_subprocess(_survey)


@pytest.mark.parametrize("name", MODELS)
def test_match_counts(survey, name):
    (_, _, _, disable, model, _), form, count = MODELS[name]
    result = survey[name]
    assert [call["form"] for call in result["ours"]] == [form] * count
    assert all(call["keep_normed"] == (form == "none") for call in result["ours"])
    assert {call["eps"] for call in result["ours"]} <= {
        model.get("rms_norm_eps", 1e-5 if "llama" in MODELS[name][0] else 1e-6)
    }
    # What finally runs is ours, not the host's fused kernel.
    assert not [op for op in result["others"] if "norm" in op and "quant" in op]
    if not disable and form != "none":
        planned = {
            fusion.get("emits")
            for layer in result["plan"]["layers"]
            for fusion in layer["fusions"].values()
        }
        assert planned == {form, None}


@pytest.mark.parametrize("name", EAGER)
def test_hooks_where_nothing_is_compiled(survey, name):
    hosts = 3 if "static" in name else 2  # Otherwise o_proj is inside our op.
    assert survey[name] == (EAGER[name][1] + ["host"] * hosts) * 2


@pytest.mark.parametrize("name", PROJECTING)
def test_the_input_norm_moves_into_the_op_that_projects(survey, name):
    assert survey[name] == PROJECTING[name][1]


def test_the_folded_graph_gives_the_same_results(survey):
    assert max(survey["folded"]) < 0.01


def test_per_token_weights_are_read_where_they_lie(survey):
    assert survey["weights"] == [True, True]


def test_the_opaque_gemm_is_opened_only_after_a_norm(survey):
    others = survey["hopper"]["others"]
    assert others["mlafuse.vllm_block_gemm.default"] == 6
    assert others["mlafuse.vllm_o_proj.default"] == 2
    assert others["vllm.dynamic_flashinfer_deepgemm_blockscale_gemm.default"] == 2  # down_proj


def test_sums_overwrite_a_spent_addend(survey):
    assert [call["in_place"] for call in survey["any epsilon"]["ours"]] == [False, True, True, True]


def test_our_op_splits_the_graph_where_attention_did(survey):
    result = survey["bf16"]
    assert "mlafuse::vllm_attention" in result["splits"]
    assert result["others"]["mlafuse.vllm_attention.default"] == 2
    assert not [op for op in result["others"] if "unified_mla" in op]


def test_our_pass_runs_just_before_the_hosts(survey):
    passes = survey["token, opt-in"]["passes"]
    assert passes.index("NormQuantPass") + 1 == passes.index("RMSNormQuantFusionPass")


@pytest.mark.parametrize("name", ["token", "token, opt-in"])
def test_near_misses(survey, name):
    fused = {
        graph: [call["keep_normed"] for call in ours]
        for graph, ours in survey[name]["small"].items()
        if ours
    }
    assert fused == {
        "group 64": [False],
        "float32 weight": [False],
        "float32 weight, residual": [False],
        "three dimensions": [False],
        "a 16-bit reader": [True],
        "two static scales": [True],
    }
