"""What the adapter makes of SGLang's own settings and of the layers that it builds."""

import tempfile

import pytest

from checkpoint.configs import explained, fp8, model, write
from mlafuse.plan.sglang import UNPROVEN, Feature
from posing import run_in_subprocess

pytestmark = pytest.mark.sglang

FLAGS = {
    Feature.DP_ATTENTION: {"tp_size": 2, "attn_dp_size": 2},
    Feature.CONTEXT_PARALLEL: {"tp_size": 2, "dcp_size": 2},
    Feature.SCATTERED_INPUT: {"enable_attn_tp_input_scattered": True},
    Feature.SPECULATION: {"speculative_algorithm": "EAGLE"},
    Feature.DIFFUSION: {"dllm_algorithm": "LowConfidence"},
    Feature.HOST_CACHE: {"enable_hierarchical_cache": True},
    Feature.DISAGGREGATION: {"disaggregation_mode": "decode"},
    Feature.POOL_MODE: {"enable_unified_memory": True},
    Feature.MICRO_BATCHES: {"enable_two_batch_overlap": True},
    Feature.LORA: {"enable_lora": True},
    Feature.OFFLOAD: {"cpu_offload_gb": 4},
    Feature.MEMORY_SAVER: {"enable_memory_saver": True},
    Feature.COMPILE: {"enable_nvidia_megakernel": True},
    Feature.DETERMINISTIC: {"enable_deterministic_inference": True},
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
    "block": model(fp8(), **SMALL),
    "ue8m0": model(fp8(scale_fmt="ue8m0"), **SMALL),
    "q_proj": model(fp8(), q_lora_rank=None, **SMALL),
}


def describe_everything(folders):
    """The reasons under each flag, and what each model's projections accept on Hopper."""
    from unittest.mock import patch

    import torch
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.distributed import init_distributed_environment, initialize_model_parallel
    from sglang.srt.model_loader.weight_utils import get_quant_config
    from sglang.srt.models.deepseek_v2 import DeepseekV3ForCausalLM
    from sglang.srt.runtime_context import SpawnRanks, publish, reset_context
    from sglang.srt.server_args import ServerArgs

    from mlafuse.hardware import GPUS
    from mlafuse.hosts.sglang import describe
    from mlafuse.plan import Cache

    found = {}
    for name, flags in (FLAGS | {"default": {}}).items():
        reset_context()
        arguments = ServerArgs(model_path="dummy", device="cpu", **flags)
        publish(arguments, role="scheduler", ranks=SpawnRanks(0))
        obstacles = describe.describe_launch(GPUS["sm90"], sized_late=False).obstacles
        found[name] = [each.reason for each in obstacles if each not in UNPROVEN]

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
        ((index, decoder),) = describe.decoder_layers(built)
        layer = describe.describe_layer(decoder, index, config, "fa3", lambda _: Cache("fp8", ""))
        found[name] = repr((layer.inputs, layer.mla.q_b_proj, layer.mla.shape))
        found[f"{name} norms"] = [each.reason for each in layer.obstacles if "norm" in each.reason]

    decoder.self_attn.__class__ = type("Other", (type(decoder.self_attn),), {})
    layer = describe.describe_layer(decoder, index, config, "fa3", lambda _: Cache("fp8", ""))
    found["subclass"] = layer.obstacles[0].reason
    return found


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    folders = {name: write(root / name, each) for name, each in MODELS.items()}
    return run_in_subprocess(describe_everything, folders)


def test_no_feature_is_found_by_default(found):
    assert found["default"] == []


@pytest.mark.parametrize("feature", FLAGS)
def test_an_unverified_feature_is_named(found, feature):
    assert found[feature] == [f"not verified with {feature}"]


@pytest.mark.parametrize("name", MODELS)
def test_built_projections_are_the_predicted_ones(found, name):
    layer = explained(MODELS[name], "H100", host="sglang").plan.layers[0].layer
    assert found[name] == repr((layer.inputs, layer.mla.q_b_proj, layer.mla.shape))
    assert found[f"{name} norms"] == []


def test_an_unknown_subclass_is_named(found):
    assert found["subclass"] == "Other is not a class that mlafuse hooks"
