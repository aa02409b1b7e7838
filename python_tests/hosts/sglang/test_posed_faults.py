"""What once went wrong in SGLang's layers, and faults that start-up must catch, on posed GPUs."""

import functools
import traceback
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

import sglang_faults as faults
import sglang_posing
from configs import fp8, model, write
from hosts.sglang.test_posing import MODELS as POSED
from hosts.sglang.test_posing import SMALL, UNPROVABLE
from mlafuse.errors import StartupError
from mlafuse.fusions import Fusion
from mlafuse.runtime.readback import relative_error
from mlafuse.settings import Backend, Settings
from posing import run_in_subprocess
from sglang_layer import SLOTS, Reached, Rig

pytestmark = pytest.mark.sglang

WIDE = {"hidden_size": 7168, "q_lora_rank": 1536}
WIDE |= {"num_attention_heads": 8, "num_key_value_heads": 8}
MODELS = POSED | {
    "wide": model(fp8(), **SMALL | WIDE),
    "eagle3": model(**SMALL | WIDE | {"architectures": ["Eagle3DeepseekV2ForCausalLM"]}),
}
STRICT = Settings(backend=Backend.REFERENCE, disable=UNPROVABLE, strict=True)
LENIENT = Settings(backend=Backend.REFERENCE, disable=UNPROVABLE)


def rig_of(folder, backend, cache="fp8_e4m3"):
    backend, _, kernel = backend.partition(" ")
    kernels = dict.fromkeys(("dsa_prefill_backend", "dsa_decode_backend"), kernel or None)
    sglang_posing.start(attention_backend=backend, kv_cache_dtype=cache, **kernels)
    dtype = torch.float8_e4m3fn if cache == "fp8_e4m3" else torch.bfloat16
    return Rig(*sglang_posing.build(folder), backend, dtype)


def reasons_against(plan):
    return {name: it.reason for name, it in plan.layers[0].fusions.items() if not it.enabled}


def through_the_layer(rig, mode):
    hidden = torch.randn(len(SLOTS), rig.layer.hidden_size, generator=torch.manual_seed(1))
    batch = rig.batch(mode)
    normed = rig.decoder.attn_boundary.prepare(hidden.bfloat16(), batch, quant_format="")
    return rig.layer(batch.positions, normed, batch, None)


def idle_rank(folder, backend):
    """The output's dtype and shape without and with our hooks, and what the cache then holds."""
    rig, outputs = rig_of(folder, backend), []
    for prepare in (lambda: None, lambda: rig.fuse(STRICT)):
        prepare()
        with rig.serving():
            output = through_the_layer(rig, "IDLE")
        output = output[0] if isinstance(output, tuple) else output
        outputs.append([str(output.dtype), *output.shape])
    return outputs, bool(rig.pool.kv_buffer[0].any())


def keys_as_read(rig):
    """The factor by which the decode kernel multiplies keys, and the keys that it finds."""
    from sglang.srt.mem_cache.kv.router import KVLayer

    backend, radix, read = rig.backend, rig.layer.attn_mqa, KVLayer.key

    def stop(factor):
        raise Reached(float(factor))

    def sparse_kernel(bmm1_scale, **_):
        stop(bmm1_scale / radix.scaling)

    vars(backend).update(
        _call_flash_mla_with_kvcache=lambda descale_k, **_: stop(descale_k),
        _run_decode_kernel=lambda **_: stop(
            backend._compute_decode_bmm1_scale(radix) / radix.scaling
        ),
        _decode_metadata=lambda _: backend.forward_metadata,
        decode_attention_fwd=lambda *given, **_: stop(given[11]),
        _get_fused_topk_page_table=lambda _: torch.zeros(len(SLOTS), 1),
        _pad_trtllm_sparse_page_table=lambda table: (table, 1),
        _multi_ctas_kv_counter_for=lambda _: None,
        **{"use_fused_topk": True, "workspace_buffer": None, "qk_nope_head_dim": 128},
        **{"physical_page_size": 64, "kv_cache_dim": 576, "use_pdl": False},
    )
    backend.forward_metadata.batch_size = len(SLOTS)
    backend.forward_metadata.cache_seqlens_int32 = torch.ones(len(SLOTS), dtype=torch.int32)
    with (
        rig.serving(),
        patch.object(KVLayer, "key", read),
        patch("flashinfer.decode.trtllm_batch_decode_with_kv_cache_mla", sparse_kernel),
        pytest.raises(Reached) as reached,
    ):
        through_the_layer(rig, "DECODE")
    return reached.value.args[0], rig.pool.get_key_buffer(0).float()[SLOTS]


def load_scale(rig, scale, settles=True):
    """As SGLang's loader does. An update from tensors ends without settling the scales."""
    radix = rig.layer.attn_mqa
    for name in "k_scale", "v_scale":
        dict(radix.named_parameters())[name].data.fill_(scale)
    if settles:
        radix.quant_method.process_weights_after_loading(radix)


def key_scales(folder, backend):
    """By step: how the keys that attention sees compare with stock's under a scale of 1."""
    rig = rig_of(folder, backend)
    _, want = keys_as_read(rig)

    def seen():
        factor, stored = keys_as_read(rig)
        return {"factor": factor, "stored": relative_error(stored, want)}

    load_scale(rig, 0.5)
    found = {"stock": seen()}
    found["fused"] = sorted(rig.fuse(STRICT).enabled)
    found["loaded"] = seen()
    load_scale(rig, 0.25)
    found["updated"] = seen()
    load_scale(rig, 4, settles=False)
    found["updated from tensors"] = seen()
    return found | {"saved": float(rig.layer.attn_mqa.state_dict()["k_scale"])}


def unheld_scale(folder, backend):
    rig = rig_of(folder, backend)
    load_scale(rig, 0.5)
    del rig.layer.attn_mqa.quant_method
    with pytest.raises(StartupError) as stopped:
        rig.fuse(LENIENT)
    return str(stopped.value)


def class_names(folder, backend):
    """The names of the hooked objects' classes and DFLASH's choice, without and with our hooks."""
    from sglang.srt.speculative.dflash_utils import resolve_dflash_verify_mask_policy

    rig = rig_of(folder, backend)
    owners = rig.backend, rig.layer, rig.layer.indexer

    def seen():
        return [type(it).__name__ for it in owners], resolve_dflash_verify_mask_policy(rig.backend)

    before = seen()
    rig.fuse(STRICT)
    return before, seen(), type(rig.layer).__module__


def misplaced_scales(folder, backend):
    """The reasons when GEMMs get both norms' scales in the wrong order, and what then runs."""
    from mlafuse.hosts.sglang.blocks import linears

    with patch.object(linears, "as_pair", linears.as_pair):
        faults.misplace_scales(width=512)
        with pytest.raises(StartupError, match="MLAFUSE_STRICT=1, and input_norm_quant missed"):
            rig_of(folder, backend).fuse(STRICT)
        rig = rig_of(folder, backend)
        plan = rig.fuse(LENIENT)
        errors, _ = rig.errors("DECODE")
    return reasons_against(plan), max(errors.values()), sorted(rig.quantised_by_us)


def foreign_linears(folder, backend):
    """Why `projections` is off after each of these changes to a layer that would have it."""
    from mlafuse.hardware import GPUS
    from mlafuse.hosts.sglang import describe
    from mlafuse.plan import Kernels, decide

    rig = rig_of(folder, backend)
    linear, method = rig.layer.q_b_proj, rig.layer.q_b_proj.quant_method
    gemm = method.w8a8_block_fp8_linear
    changes = {
        "none": (linear, "bias", None),
        "a method of another class": (linear, "quant_method", type("Rotating", (), {})()),
        "a wrapped method": (method, "apply", functools.wraps(method.apply)(lambda *_: None)),
        "a wrapped GEMM": (method, "w8a8_block_fp8_linear", functools.wraps(gemm)(lambda: None)),
        "a padded layer": (linear, "output_size_per_partition", 1664),
    }
    found = {}
    for name, change in changes.items():
        with patch.object(*change):
            described = describe.describe_runner(rig.runner)
        layers = list(described.layers.values())
        plan = decide(layers, GPUS["sm90"], described.launch, LENIENT, Kernels())
        found[name] = reasons_against(plan).get("projections")
    return found


def all_disabled(folder, backend):
    """Whether anything is fused or changed. Strict settings accept what was asked for."""
    rig = rig_of(folder, backend)
    owners = [rig.backend, rig.pool, *rig.decoder.modules()]
    owners = [it for it in owners if not hasattr(it, "k_scale_float")]
    before = [(type(it), set(vars(it))) for it in owners]
    settings = Settings.from_environment(Fusion, {"MLAFUSE_DISABLE": "all", "MLAFUSE_STRICT": "1"})
    plan = rig.fuse(settings)
    return plan.fuses_anything, before != [(type(it), set(vars(it))) for it in owners]


def eagle3_draft(folder, backend):
    """Kimi's draft, whose A projection reads the embedding beside the hidden state."""
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.model_loader.utils import set_default_torch_dtype
    from sglang.srt.models import kimi_k25_eagle3 as eagle3

    sglang_posing.start(attention_backend=backend, speculative_algorithm="EAGLE3")
    config, draft = ModelConfig(str(folder)), torch.nn.Module()
    with set_default_torch_dtype(torch.bfloat16):
        draft.midlayer = decoder = eagle3.Eagle3MLADecoderLayer(config.hf_config)
    draft.model = SimpleNamespace(layers=[decoder], midlayer=decoder)
    draft.post_load_weights = lambda: eagle3.Eagle3DeepseekV2ForCausalLM.post_load_weights(draft)
    rig = Rig(config, draft, backend, torch.bfloat16)
    rig.runner.is_draft_worker = True
    plan = rig.fuse(STRICT)
    return sorted(plan.enabled), reasons_against(plan)["projections"]


# By GPU: each scenario's models and back ends.
SCENARIOS = {
    "sm90": {
        key_scales: [("r1", "flashmla"), ("r1", "triton")],
        unheld_scale: [("r1", "flashmla")],
        idle_rank: [("r1", "flashmla")],
        class_names: [("r1", "fa3"), ("r1", "flashmla")],
        misplaced_scales: [("r1", "flashinfer")],
        foreign_linears: [("wide", "fa3")],
        all_disabled: [("r1", "fa3")],
        eagle3_draft: [("eagle3", "fa3")],
    },
    "sm100": {
        key_scales: [("r1", "trtllm_mla"), ("v3.2", "dsa trtllm")],
        idle_rank: [("r1", "trtllm_mla"), ("v3.2", "dsa trtllm")],
        class_names: [("r1", "trtllm_mla"), ("r1", "flashinfer"), ("v3.2", "dsa trtllm")],
        misplaced_scales: [("mxfp8", "trtllm_mla"), ("nvfp4", "trtllm_mla")],
    },
}


def run_pose(architecture, folders):
    sglang_posing.pose_as(architecture)
    results = {}
    for scenario, launches in SCENARIOS[architecture].items():
        for name, backend in launches:
            try:
                result = {"found": scenario(folders[name], backend)}
            except (Exception, pytest.fail.Exception):
                result = {"error": traceback.format_exc()}
            results[f"{scenario.__name__} {name} {backend}"] = result
    return results


@pytest.fixture(scope="module")
def posed(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    folders = {name: write(root / name, config) for name, config in MODELS.items()}
    return functools.cache(lambda gpu: run_in_subprocess(run_pose, gpu, folders))


@pytest.fixture
def found(request, posed):
    gpu, key = request.param
    result = posed(gpu)[key]
    assert "error" not in result, result["error"]
    return result["found"]


def each_launch(scenario):
    launches = [
        pytest.param((gpu, f"{scenario.__name__} {name} {backend}"), id=f"{gpu}-{name}-{backend}")
        for gpu, scenarios in SCENARIOS.items()
        for name, backend in scenarios.get(scenario, ())
    ]
    return pytest.mark.parametrize("found", launches, indirect=True)


@each_launch(idle_rank)
def test_a_padded_idle_rank_gives_what_stock_gives_and_stores_nothing(found):
    (stock, fused), stored = found
    assert stock == fused == ["torch.bfloat16", len(SLOTS), SMALL["hidden_size"]]
    assert not stored


@each_launch(key_scales)
def test_keys_are_read_as_they_are_stored_whatever_the_k_scale(found):
    assert found["stock"]["factor"] == pytest.approx(0.5)
    assert "rope_store" in found["fused"]
    for step in "loaded", "updated", "updated from tensors":
        assert found[step]["factor"] == 1
        assert found[step]["stored"] < 0.08  # Two FP8 roundings. A scale would be off by half.
    assert found["saved"] == 4


@each_launch(unheld_scale)
def test_start_up_stops_if_a_k_scale_cannot_be_held(found):
    assert "this checkpoint has a k_scale" in found


@each_launch(class_names)
def test_hooked_classes_keep_the_hosts_names(found):
    before, after, module = found
    assert after == before
    assert module.startswith("mlafuse.")


@each_launch(misplaced_scales)
def test_a_wrong_scale_layout_stands_the_norms_down_and_their_hooks_are_withdrawn(found):
    reasons, error, quantised_by_us = found
    assert reasons["input_norm_quant"].startswith("in layer 0 with")
    assert reasons["q_norm_quant"].startswith("in layer 0 with")
    assert not {"rope_store", "decode_query", "concat_k", "store_kv"} & reasons.keys()
    assert error < 0.08
    assert quantised_by_us == []


@each_launch(foreign_linears)
def test_raw_weights_are_read_only_where_nothing_else_would_happen(found):
    assert found == {
        "none": None,
        "a method of another class": "mlafuse does not read the weights of Rotating",
        "a wrapped method": "another plugin owns Fp8LinearMethod.apply",
        "a wrapped GEMM": "another plugin owns Fp8LinearMethod.w8a8_block_fp8_linear",
        "a padded layer": "q_b_proj is built as 1664 x 1536, not 1536 x 1536",
    }


@each_launch(all_disabled)
def test_disabling_all_leaves_the_layer_as_it_was(found):
    assert found == [False, False]


@each_launch(eagle3_draft)
def test_an_eagle3_draft_is_planned_by_its_built_width(found):
    fused, reason = found
    assert set(fused) == {Fusion.ROPE_STORE, Fusion.DECODE_QUERY, Fusion.CONCAT_K}
    assert "got (14336, 1536, 512, 128, 64)" in reason
