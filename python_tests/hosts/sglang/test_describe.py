"""What the adapter makes of SGLang's own settings and of the layers that it builds."""

import contextlib
import tempfile
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from configs import explained, fp8, model, write
from mlafuse.formats import CacheLayout
from mlafuse.fusions import PROLOGUE
from mlafuse.hardware import GPUS
from mlafuse.hosts.sglang.rules.launch import Feature, launch
from mlafuse.model.layer import Cache
from mlafuse.plan import Kernels, decide
from mlafuse.settings import Settings
from posing import run_in_subprocess

pytestmark = pytest.mark.sglang

FLAGS = {
    Feature.DECODE_CONTEXT: {"tp_size": 2, "dcp_size": 2},
    Feature.PREFILL_CONTEXT: {"enable_prefill_cp": True},
    Feature.TREE_DRAFTS: {"speculative_algorithm": "EAGLE", "speculative_eagle_topk": 4},
    Feature.FLASHINFER_DRAFTS: {
        "speculative_algorithm": "EAGLE",
        "attention_backend": "flashinfer",
    },
    Feature.DIFFUSION: {"dllm_algorithm": "LowConfidence"},
    Feature.HISPARSE: {"enable_hisparse": True},
    Feature.POOL_MODE: {"enable_unified_memory": True},
    Feature.LORA: {"enable_lora": True},
    Feature.COMPILE: {"enable_nvidia_megakernel": True},
    Feature.OFFLOAD: {"cpu_offload_gb": 4},
    Feature.DETERMINISTIC: {"enable_deterministic_inference": True},
}
HARMLESS = {
    "DP attention": {"tp_size": 2, "attn_dp_size": 2, "enable_two_batch_overlap": True},
    "EAGLE3": {"speculative_algorithm": "EAGLE3", "speculative_eagle_topk": 1},
    "caches": {"enable_hierarchical_cache": True, "disaggregation_mode": "decode"},
    "memory": {"enable_memory_saver": True},
    "default": {},
}
# Whether the list of families rules out layers that the adapter would otherwise hook.
FAMILIES = {"DeepseekV3ForCausalLM": False, "KimiLinearForCausalLM": True, "NewForCausalLM": False}
ATTENTION = "sglang.srt.models.deepseek_v2.DeepseekV2AttentionMLA"
NORMS = {"input_norm_quant", "q_norm_quant"}
AROUND_ATTENTION = {"rope_store", "decode_query", "projections"}
# What another plugin has done, and the fusions that must then stand down.
RIVALS = {
    "nothing": set(),
    "replaced the input norm": {"input_norm_quant"},
    "hooked the q norm": {"q_norm_quant", "projections"},
    "hooked q_b_proj": {"q_norm_quant", "projections"},
    "hooked the RoPE": AROUND_ATTENTION,
    "replaced the keys' join": {"concat_k"},
    "registered a hook": NORMS | AROUND_ATTENTION,
    "subclassed the layer": NORMS | AROUND_ATTENTION | {"concat_k", "gather_kv"},
}
SMALL = {
    "num_hidden_layers": 1,
    "first_k_dense_replace": 1,
    "vocab_size": 256,
    "moe_layer_freq": 1,
    "max_position_embeddings": 256,
    "rope_scaling": {"type": "yarn", "factor": 2, "original_max_position_embeddings": 128},
}
MODELS = {
    "plain": model(**SMALL),
    "block": model(fp8(), hidden_size=7168, q_lora_rank=1536, **SMALL),
    "ue8m0": model(fp8(scale_fmt="ue8m0"), **SMALL),
    "q_proj": model(fp8(), q_lora_rank=None, **SMALL),
}


def describe_everything(folders):
    """The reasons under each flag, and what each model's projections accept on Hopper."""
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.distributed import init_distributed_environment, initialize_model_parallel
    from sglang.srt.model_loader.weight_utils import get_quant_config
    from sglang.srt.models.deepseek_v2 import DeepseekV3ForCausalLM
    from sglang.srt.runtime_context import SpawnRanks, publish, reset_context
    from sglang.srt.server_args import ServerArgs

    from mlafuse.hosts.sglang import describe

    found = {}
    for name, flags in (FLAGS | HARMLESS).items():
        reset_context()
        arguments = ServerArgs(model_path="dummy", device="cpu", **flags)
        publish(arguments, role="scheduler", ranks=SpawnRanks(0))
        obstacles = describe.describe_launch(torch.nn.Module(), sized_late=False).obstacles
        found[name] = [obstacle.reason for obstacle in obstacles]

    init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/store", 0, "gloo")
    initialize_model_parallel("gloo")
    torch.set_default_dtype(torch.bfloat16)
    for name, folder in folders.items():
        with (
            torch.device("meta"),
            patch("sglang.srt.layers.deep_gemm_wrapper.ENABLE_JIT_DEEPGEMM", True),
            patch("sglang.srt.models.deepseek_v2.get_rope_wrapper"),
        ):
            config = ModelConfig(folder)
            mapping = DeepseekV3ForCausalLM.packed_modules_mapping
            quantisation = config.quantization and get_quant_config(config, LoadConfig(), mapping)
            built = DeepseekV3ForCausalLM(config.hf_config, quantisation)
        ((_, decoder),) = describe.decoders(built)
        layer = described(decoder, config)
        found[name] = repr((layer.inputs, layer.mla.q_b_proj, layer.mla.shape))
        found[f"{name} norms"] = [
            obstacle.reason for obstacle in layer.obstacles if "norm" in obstacle.reason
        ]
        if name == "block":
            decoder.self_attn.w_kc = torch.empty(0)
            rivalled = decoder, config
            holder = SimpleNamespace(model=built, model_config=config, is_draft_worker=False)
            for architecture in FAMILIES:
                with patch.object(config.hf_config, "architectures", [architecture]):
                    cache = Cache(CacheLayout.FP8, "")
                    layers = describe._layers(holder, "fa3", GPUS["sm90"], lambda _, it=cache: it)
                found[architecture] = [it.reason for it in layers[decoder].obstacles]
    return found | beside_rivals(*rivalled)


def described(decoder, config):
    from mlafuse.hosts.sglang.describe import describe_layer

    cache = Cache(CacheLayout.FP8, "")
    return describe_layer(decoder, 0, config, "flashmla", GPUS["sm90"], lambda _: cache)


def beside_rivals(decoder, config):
    """The fusions that are off, and why, after each of RIVALS."""
    from sglang.srt.layers.rotary_embedding import RotaryEmbedding
    from sglang.srt.plugins.hook_registry import HookRegistry

    attention = decoder.self_attn
    attention.rotary_emb = RotaryEmbedding.__new__(RotaryEmbedding)
    torch.nn.Module.__init__(attention.rotary_emb)

    @contextlib.contextmanager
    def registered():
        with patch(f"{ATTENTION}.prepare_mla_qkv", type(attention).prepare_mla_qkv):
            HookRegistry.register(f"{ATTENTION}.prepare_mla_qkv", lambda *_: None)
            HookRegistry.apply_hooks()
            yield

    @contextlib.contextmanager
    def subclassed():
        attention.__class__ = type("Other", (type(attention),), {})
        yield

    deeds = (
        contextlib.nullcontext,
        lambda: patch.object(decoder.input_layernorm, "forward", lambda x: x),
        lambda: attention.q_a_layernorm.register_forward_hook(print),
        lambda: attention.q_b_proj.register_forward_hook(print),
        lambda: attention.rotary_emb.register_forward_pre_hook(print),
        lambda: patch.object(attention, "_concat_and_cast_mha_k", lambda *_: None),
        registered,
        subclassed,
    )
    found = {}
    for name, deed in zip(RIVALS, deeds, strict=True):
        with deed():
            given = GPUS["sm90"], launch([], False, False), Settings(), Kernels()
            verdicts = decide([described(decoder, config)], *given).layers[0].fusions
        found[name] = {key: it.reason for key, it in verdicts.items() if not it.enabled}
    return found


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    folders = {name: write(root / name, config) for name, config in MODELS.items()}
    return run_in_subprocess(describe_everything, folders)


@pytest.mark.parametrize("name", HARMLESS)
def test_nothing_stands_down(found, name):
    assert found[name] == []


@pytest.mark.parametrize("feature", FLAGS, ids=lambda feature: feature.name)
def test_a_feature_is_named(found, feature):
    assert found[feature] == [feature]


@pytest.mark.parametrize("name", MODELS)
def test_built_projections_are_the_predicted_ones(found, name):
    layer = explained(MODELS[name], "H100", host="sglang").plan.layers[0].layer
    assert found[name] == repr((layer.inputs, layer.mla.q_b_proj, layer.mla.shape))
    assert found[f"{name} norms"] == []


@pytest.mark.parametrize("name", FAMILIES)
def test_the_adapter_goes_by_the_families_that_explain_does(found, name):
    assert (f"the attention layers of {name} are not hooked" in found[name]) == FAMILIES[name]


@pytest.mark.parametrize("deed", RIVALS)
def test_another_plugin_keeps_what_it_owns(found, deed):
    off = found[deed].keys() - {"input_norm", "indexer", "index_projections"}
    assert off & PROLOGUE == RIVALS[deed] & PROLOGUE
    said = "Other is not a class" if deed == "subclassed the layer" else "another plugin"
    reasons = [found[deed][fusion] for fusion in RIVALS[deed]]
    assert all(said in reason or reason.startswith("it needs") for reason in reasons)
