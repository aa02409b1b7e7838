"""A sparse layer of SGLang, posing as an H100, whose indexer runs inside `decode_prologue`."""

import contextlib
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

import index_faults
import sglang_posing
from configs import fp8, model, write
from hosts.sglang.test_posing import GLM, SMALL, UNPROVABLE, V32
from mlafuse import ops
from mlafuse.explain import Options, explain
from mlafuse.hardware import GPUS
from mlafuse.runtime.readback import index_keys, relative_error
from mlafuse.settings import Backend, Settings
from models import stored
from moe_blocks import widened
from posing import run_in_subprocess
from sglang_layer import PAGE, SLOTS, Rig

pytestmark = pytest.mark.sglang

SETTINGS = Settings(backend=Backend.REFERENCE, disable=UNPROVABLE)
# GLM-4.7-Flash's widths, which are the least that the fused projections take.
NARROWEST = {"hidden_size": 2048, "q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256}
NARROWEST |= {"num_attention_heads": 5, "num_key_value_heads": 5, "index_n_heads": 8}
MODELS = {
    "glm-5": model(fp8(), **SMALL | GLM | NARROWEST),
    "v3.2": model(fp8(), **SMALL | V32 | NARROWEST),
    "with Hadamard": model(**SMALL | V32 | NARROWEST, index_fused_neox_rope=True),
}
# Name: the model, and words of the reason.
STANDING_DOWN = {
    "SSMax": (MODELS["glm-5"] | {"indexer_ssmax_scaling": True}, "SSMax"),
    "few heads": (MODELS["glm-5"] | {"index_n_heads": 4}, "a multiple of 8 heads, got 4"),
}
BOTH = "index_projections", "projections"
FUSED = ["wait", "wait", "decode_prologue", "score", "capture"]
# Name: the forward mode, and whether the layer is given a selection to reuse, as a draft's may be.
STEPS = {
    "decode": ("DECODE", False),
    "verification": ("TARGET_VERIFY", False),
    "a draft's first step": ("DRAFT_EXTEND_V2", False),
    "a draft's later step": ("DECODE", True),
    "a prompt": ("EXTEND", False),
}


class Layer(Rig):
    """The first layer, whose FP8 weights are real too, as the op reads them."""

    def __init__(self, folder, config, most_tokens=13):
        kernels = dict.fromkeys(("dsa_prefill_backend", "dsa_decode_backend"), "fa3")
        sglang_posing.start(attention_backend="dsa", chunked_prefill_size=most_tokens, **kernels)
        self.folder = write(folder, config)
        super().__init__(*sglang_posing.build(self.folder), "dsa", torch.bfloat16)
        self.layer._use_min_latency_fused_a_gemm = False  # a CUDA kernel
        self.layer.indexer.k_norm.weight.data.uniform_(0.5, 1.5)
        self.layer.indexer.k_norm.bias.data.normal_(std=0.2)

    def _load(self, name, linear):
        super()._load(name, linear)
        if hasattr(linear, "weight_scale_inv") and name != "kv_b_proj":
            values, scales = stored(self.weights[name].float(), "block").values()
            linear.weight.data.copy_(values), linear.weight_scale_inv.data.copy_(scales)
            padded = torch.nn.functional.pad(values.float(), (0, 0, 0, -len(values) % 128))
            self.weights[name] = widened(padded, scales)[: len(values)].bfloat16()

    def step(self, mode, reuses):
        """What scoring and attention are given, the stored keys, and the calls on the way."""
        from sglang.srt.layers.attention.dsa import dsa_indexer
        from sglang.srt.layers.layer_boundary import AttentionInputs, get_attn_tp_context
        from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
        from sglang.srt.state_capturer import indexer_topk

        layer, batch, calls, seen = self.layer, self.batch(mode), [], {}
        own, given = torch.arange(2 * len(SLOTS)).int().view(2, -1, 1)
        pages = self.pool.get_index_k_with_scale_buffer(0).zero_()

        def score(_, layer_id, query, weights, *rest, **__):
            calls.append("score")
            seen["index query"] = query.float() * weights
            return own

        def noting(owner, name):
            real = getattr(owner, name)
            return patch.object(owner, name, lambda *a, **k: calls.append(name) or real(*a, **k))

        waits = SimpleNamespace(wait_until=lambda _: calls.append("wait"))
        capturer = SimpleNamespace(capture=lambda *_, **__: calls.append("capture"))
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._kernels())
            for context in (
                torch.no_grad(),
                forward_context(ForwardContext(self.backend)),
                patch.multiple(layer, skip_topk=reuses, is_nextn=reuses),
                patch.multiple(layer.indexer, _get_topk_paged=score, _get_topk_ragged=score),
                patch.object(layer.indexer, "index_topk", 2),  # so that a prompt is scored
                patch.object(self.backend, "get_indexer_metadata"),
                patch.object(self.pool, "layer_transfer_counter", waits),
                patch.object(indexer_topk, "get_global_indexer_capturer", return_value=capturer),
                noting(dsa_indexer, "fused_q_indexer_rope_first_quant"),
                noting(dsa_indexer, "fused_k_indexer_norm_rope_store"),
                *(noting(linear, "forward") for linear in layer.indexer.children()),
                *(noting(ops, name) for name in ("decode_prologue", "rope_store")),
            ):
                stack.enter_context(context)
            hidden = self._hidden()
            inputs = AttentionInputs(hidden, batch, layer.prepare_qkv_latent)
            get_attn_tp_context().set_attn_inputs(inputs)
            *_, state = layer.forward_prepare(
                batch.positions, hidden, batch, None, prev_topk_indices=given if reuses else None
            )
        assert state[7] is (given if reuses else own)
        keys, scales = index_keys(pages.view(-1, PAGE, 132))
        seen["index keys"] = keys.view(torch.float8_e4m3fn).float() * scales[:, None]
        return seen | {"rotated query": state[0], "absorbed query": state[2]}, calls

    def reasons(self, plan=None):
        verdicts = (plan or self.fuse(SETTINGS)).layers[0].fusions
        return [verdicts[name].enabled or verdicts[name].reason for name in BOTH]

    def predicted(self):
        return self.reasons(explain(self.folder, GPUS["sm90"], Options("sglang"), SETTINGS).plan)


def served(folder, name):
    # One model's proof also has a batch that is too large for the op.
    layer = Layer(folder, MODELS[name], most_tokens=33 if name == "glm-5" else 13)
    stock = {kind: layer.step(*step)[0] for kind, step in STEPS.items()}
    found = {"reasons": layer.reasons(), "predicted": layer.predicted()}
    for kind, step in STEPS.items():
        (got, calls), want = layer.step(*step), stock[kind]
        assert got.keys() == want.keys()
        found[kind] = {key: relative_error(got[key], want[key]) for key in want}, calls
    return found


def with_faults(folder):
    layer, found = Layer(folder, model(**SMALL | GLM | NARROWEST), most_tokens=8), {}
    for name in index_faults.FAULTS:
        with index_faults.planted(name):
            found[name] = layer.reasons()
    return found


def decided(layer):
    """The reasons before any proof."""
    from mlafuse.hosts.sglang import describe
    from mlafuse.plan import Kernels, decide

    found = describe.describe_runner(layer.runner)
    plan = decide([*found.layers.values()], GPUS["sm90"], found.launch, SETTINGS, Kernels())
    return layer.reasons(plan)


def everything(folder):
    sglang_posing.pose_as("sm90")
    torch.compiler.set_stance("force_eager")  # SGLang compiles V3.2's head weights for a GPU.
    folders = (Path(folder, str(index)) for index in range(100))
    found = {"served": {name: served(next(folders), name) for name in MODELS}}
    found["faults"] = with_faults(next(folders))
    for name, (config, _) in STANDING_DOWN.items():
        layer = Layer(next(folders), config)
        found[name] = decided(layer), layer.predicted()
    layer = Layer(next(folders), MODELS["glm-5"])
    layer.layer.indexer.wq_b.register_forward_hook(lambda *_: None)
    return found | {"hooked": decided(layer)}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    return run_in_subprocess(everything, tmp_path_factory.mktemp("index"))


@pytest.mark.parametrize("name", MODELS)
def test_it_passes_the_proof_as_predicted(found, name):
    assert found["served"][name]["reasons"] == found["served"][name]["predicted"] == [True, True]


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("name", MODELS)
def test_scoring_attention_and_the_cache_get_what_stock_gives_them(found, name, step):
    errors, _ = found["served"][name][step]
    assert ("index query" in errors) != STEPS[step][1]
    assert max(errors.values()) < 0.08, errors  # three FP8 roundings


@pytest.mark.parametrize("name", MODELS)
def test_one_op_runs_between_the_caches_waits_and_the_scoring(found, name):
    calls = {step: found["served"][name][step][1] for step in STEPS}
    assert calls["decode"] == calls["verification"] == calls["a draft's first step"] == FUSED
    assert calls["a draft's later step"] == ["wait", "decode_prologue", "capture"]
    assert "rope_store" in calls["a prompt"] and "decode_prologue" not in calls["a prompt"]


@pytest.mark.parametrize("name", index_faults.FAULTS)
def test_a_planted_fault_is_caught(found, name):
    reason, _ = found["faults"][name]
    assert reason.startswith("in layer 0 with") and index_faults.FAULTS[name][1] in reason


@pytest.mark.parametrize("name", STANDING_DOWN)
def test_without_it_the_layer_keeps_the_hosts_projections(found, name):
    (index, projections), predicted = found[name]
    assert STANDING_DOWN[name][1] in index
    assert projections == "in this layer it needs index_projections, which is off"
    assert [index, projections] == predicted


def test_a_projection_that_another_plugin_watches_is_left_alone(found):
    assert found["hooked"][0] == "another plugin has hooked ReplicatedLinear"
