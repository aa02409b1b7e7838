"""The proof against vLLM's real layers, which compute on the CPU: right hooks pass, planted faults
stand their fusion down, and the model then computes what stock does."""

import contextlib
import dataclasses
import logging
import tempfile
from pathlib import Path
from unittest.mock import patch

import pytest

import configs
import index_faults
import posing
from mlafuse import ops
from mlafuse.errors import StartupError
from mlafuse.formats import ScaleLayout
from mlafuse.fusions import Fusion
from mlafuse.runtime.readback import relative_error

pytestmark = pytest.mark.vllm

CUTLASS = {"linear_backend": "cutlass"}
COMPILED = CUTLASS | {"enforce_eager": False}
DEEPSEEK = {"hidden_size": 7168, "q_lora_rank": 1536, "qk_nope_head_dim": 128, "v_head_dim": 128}
SPARSE = {"index_n_heads": 8, "index_topk": 64}
ALL = "input_norm_quant q_norm_quant rope_store decode_query concat_k projections"


def stored_as(quantization, **changes):
    return {"layers": 2, "changes": {"quantization_config": quantization} | changes}


def transformed(location, *targets):
    apply = [{"targets": targets, "location": location, "inverse": True, "ignore": []}]
    groups = {"u": {"type": "random-hadamard", "head_dim": 64, "apply": apply}}
    config = configs.compressed("token", ignore=["lm_head"])
    return stored_as(config | {"transform_config": {"config_groups": groups}})


def but(*fusions):
    return " ".join(fusion for fusion in ALL.split() if fusion not in fusions)


def with_mlp(fusions):
    """The dense MLP of a block-FP8 model rests on no other fusion."""
    return f"{fusions} dense_mlp"


INDEXED = ALL.replace("projections", "indexer projections")
BLOCK = stored_as(configs.fp8()) | CUTLASS
# Name: the arguments of `load`, and what is fused in the last layer.
MODELS = {
    "bf16": ({"layers": 2}, but("input_norm_quant", "q_norm_quant")),
    "block": (BLOCK, with_mlp(ALL)),
    "block, compiled": (BLOCK | COMPILED, with_mlp(ALL)),
    "token": (stored_as(configs.compressed("token", ignore=["lm_head"])), ALL),
    "quark": (stored_as(configs.quark("block", ["lm_head"])) | CUTLASS, with_mlp(ALL)),
    "padded rows": (stored_as(configs.modelopt("FP8_PB_WO", ["lm_head"])) | CUTLASS, with_mlp(ALL)),
    "online": ({"changes": DEEPSEEK, "quantization": "fp8_per_channel"}, ALL),
    "q_b_proj's output rotated": (transformed("output", "re:.*q_b_proj"), but("projections")),
    "the A projection's output rotated": (
        transformed("output", "re:.*q_a_proj", "re:.*kv_a_proj_with_mqa"),
        but("projections"),
    ),
    "q_b_proj's input rotated": (
        transformed("input", "re:.*q_b_proj"),
        but("q_norm_quant", "projections"),
    ),
    "sparse": (
        stored_as(configs.fp8(), **SPARSE) | CUTLASS | {"shape": "sparse"},
        with_mlp(f"{INDEXED} index_projections"),
    ),
    "sparse, per token": (
        {"shape": "sparse", "weights": "token", "changes": SPARSE},
        f"{INDEXED} index_projections".removeprefix("input_norm_quant "),
    ),
}


def distorting(op, **changes):
    """One of our ops, with arguments that are changed by these functions."""
    right = getattr(ops, op)

    def wrong(*arguments, **options):
        changed = {name: change(options[name]) for name, change in changes.items()}
        return right(*arguments, **options | changed)

    return lambda model: patch.object(ops, op, wrong)


def scales_by_row(model):
    from mlafuse.hosts.vllm.blocks import linears

    right = linears._form_of
    wrong = lambda *it: dataclasses.replace(right(*it), layout=ScaleLayout.ROW)  # noqa: E731
    return patch.object(linears, "_form_of", wrong)


def scales_too_large(width):
    right = ops.norm_quant

    def wrong(x, *arguments, **options):
        values, scales, *rest = right(x, *arguments, **options)
        return values, scales.mul_(1.06) if x.shape[1] == width else scales, *rest

    return lambda model: patch.object(ops, "norm_quant", wrong)


def doubled(model):
    method = model.model.layers[1].self_attn.q_b_proj.quant_method
    right = method.apply
    return patch.object(method, "apply", lambda *a, **k: right(*a, **k) * 2)


@contextlib.contextmanager
def doubled_unseen(model):
    """As a later vLLM might, in code that has no fingerprint."""
    from mlafuse.hosts.vllm.blocks import linears

    with doubled(model), patch.object(linears, "wrapped", return_value=None):
        yield


def host_fails(model):
    layer = model.model.layers[0].self_attn.mla_attn.mla_attn
    return patch.object(layer.impl, "_use_flashinfer_concat_mla_k", True)  # It has no CPU kernel.


NORMS = "input_norm_quant", "q_norm_quant"
AFTER_ROPE = "rope_store", "decode_query", "projections"
# Name: the model, the fault, what is left in the last layer, and words of the warning.
FAULTS = {
    "scale layout": ("block", scales_by_row, but(*NORMS, "projections"), "is off by"),
    "scale layout, compiled": (
        *("block, compiled", scales_by_row, but(*NORMS, "projections")),
        "is off by",
    ),
    "a scale 6% too large": (
        *("block, compiled", scales_too_large(2048), but("input_norm_quant")),
        "times the host's",
    ),
    "a wrapped linear": ("block", doubled, but("q_norm_quant", "projections"), None),
    "a wrapped linear, compiled": ("block, compiled", doubled, but("projections"), None),
    "a wrapper that hides": ("block", doubled_unseen, but("projections"), "in layer 1 with"),
    "RoPE style": (
        *("block", distorting("rope_store", neox=lambda it: not it), but(*AFTER_ROPE)),
        "RoPE",
    ),
    "small batches' slots": (
        *("block", distorting("decode_prologue", slots=abs), but("projections")),
        "cached latent",
    ),
    "an op that raises": (
        *("block", lambda _: patch.object(ops, "concat_k", side_effect=OSError), but("concat_k")),
        "raised OSError",
    ),
    "a host that raises": ("block", host_fails, but("concat_k"), "the host's own path"),
    "indexer scale": (
        *("sparse", distorting("indexer", softmax_scale=lambda it: it * 2)),
        *("input_norm_quant concat_k", "weighted index query"),
    ),
    "the projected indexer's split": (
        *("sparse", lambda _: index_faults.planted("weights from the key's rows")),
        *(INDEXED, "weighted index query"),
    ),
}


def outcome(arguments, fault=lambda _: contextlib.nullcontext()):
    import vllm_on_cpu
    from mlafuse.hosts.vllm import adapter
    from mlafuse.hosts.vllm.passes import compilation

    arguments = arguments | {"max_num_batched_tokens": 20}  # for a quick proof
    config, model = vllm_on_cpu.load(Path(tempfile.mkdtemp()), **arguments)
    warnings, strictly = [], None
    with (
        vllm_on_cpu.serving(config),
        fault(model),
        patch.object(logging.getLogger("vllm.mlafuse"), "warning") as warn,
    ):
        adapter.prepare(model, None, config)  # Stock cannot run online FP8 on DeepSeek's widths.
        batches = (4, 4), (20, 3)
        want = [vllm_on_cpu.forward(config, model, *batch) for batch in batches]
        plan = vllm_on_cpu.fuse(model, config)
        got = [vllm_on_cpu.forward(config, model, *batch) for batch in batches]
        warnings = [call.args[0] % call.args[1:] for call in warn.call_args_list]
    if warnings:
        config, model = vllm_on_cpu.load(Path(tempfile.mkdtemp()), **arguments)
        with vllm_on_cpu.serving(config), fault(model), pytest.raises(StartupError) as raised:
            vllm_on_cpu.fuse(model, config, dataclasses.replace(vllm_on_cpu.REFERENCE, strict=True))
        strictly = str(raised.value)
    return {
        "fusions": vllm_on_cpu.fused(plan, -1),
        "errors": [relative_error(a[0], b[0]) for a, b in zip(got, want, strict=True)],
        "calls": [[result[1] for result in got], [result[1] for result in want]],
        "warnings": warnings,
        "strictly": strictly,
        "allowed": compilation.allowed_norms(config),
    }


def _survey():
    posing.pose_as_cuda(90)
    results = {name: outcome(arguments) for name, (arguments, _) in MODELS.items()}
    for name, (model, fault, *_) in FAULTS.items():
        results[name] = outcome(MODELS[model][0], fault)
    return results


@pytest.fixture(scope="module")
def survey():
    return posing.run_in_subprocess(_survey, env={"TRITON_INTERPRET": "1"})


def assert_as_stock(found, fused):
    on = [name for name, verdict in found["fusions"].items() if verdict is True]
    assert "o_proj" in on, found
    assert " ".join(name for name in on if name != "o_proj") == fused, found
    assert max(found["errors"]) < 0.12  # three FP8 steps in each of two layers
    assert found["calls"][0] == found["calls"][1]


@pytest.mark.parametrize("name", MODELS)
def test_right_hooks_pass(survey, name):
    assert survey[name]["warnings"] == []
    assert_as_stock(survey[name], MODELS[name][1])


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_costs_only_the_fusions_that_rest_on_it(survey, name):
    (*_, fused, words), found = FAULTS[name], survey[name]
    assert_as_stock(found, with_mlp(fused))
    if words:
        assert words in found["warnings"][0]
        assert found["strictly"].startswith("MLAFUSE_STRICT=1") and words in found["strictly"]


def test_declined_weights_have_the_true_reason(survey):
    reasons = {name: result["fusions"][Fusion.PROJECTIONS] for name, result in survey.items()}
    assert "CompressedTensorsLinearTransformMethod" in reasons["q_b_proj's output rotated"]
    assert "has hooked Fp8LinearMethod" in reasons["a wrapped linear"]


def test_the_pass_may_fuse_only_the_norms_that_were_tried(survey):
    form = "fp8-group128:column:floored"
    expected = [["input_norm_quant", 2048, form], ["q_norm_quant", 768, form]]
    assert survey["block, compiled"]["allowed"] == expected
    assert survey["scale layout, compiled"]["allowed"] == []
