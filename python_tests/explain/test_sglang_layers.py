"""The prediction from files against SGLang's own parser and the layers that it builds."""

import shlex
import tempfile

import pytest

from configs import (
    A_PARTS,
    compressed,
    explained,
    fp8,
    model,
    modelopt,
    names,
    quark,
    write,
)
from posing import run_in_subprocess

pytestmark = pytest.mark.sglang

SMALL = {
    "num_hidden_layers": 2,
    "first_k_dense_replace": 2,
    "vocab_size": 256,
    "moe_layer_freq": 1,
    "max_position_embeddings": 256,
    "rope_scaling": {"type": "yarn", "factor": 2, "original_max_position_embeddings": 128},
}
QUARK = "sglang.srt.layers.quantization.quark.quark"
LAYER_1 = names(1, *A_PARTS)
CASES = {
    "plain": model(**SMALL),
    "fp8-names": model(fp8(ignored_layers=LAYER_1), **SMALL),
    "fp8-path": model(fp8(modules_to_not_convert=["layers.0.self_attn"]), **SMALL),
    "fp8-q-proj": model(fp8("static", None, ignored_layers=LAYER_1), q_lora_rank=None, **SMALL),
    "ct-regex": model(compressed("token", ignore=[r"re:.*\.1\.self_attn"]), **SMALL),
    "ct-suffix": model(compressed("block", ignore=["q_b_proj"]), **SMALL),
    "quark": model(quark("static", LAYER_1, {"*q_b_proj": "token"}), **SMALL),
    "modelopt-glob": model(modelopt("FP8", ["model.layers.1.self_attn*"]), **SMALL),
    "modelopt-spill": model(modelopt("FP8", LAYER_1), **SMALL),
}


def build(folders):
    """For each folder: whether each layer's projections have quantised weights."""
    from unittest.mock import patch

    import torch
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.distributed import init_distributed_environment, initialize_model_parallel
    from sglang.srt.model_loader.weight_utils import get_quant_config
    from sglang.srt.models.deepseek_v2 import DeepseekV3ForCausalLM
    from sglang.srt.runtime_context import SpawnRanks, publish
    from sglang.srt.server_args import ServerArgs

    publish(ServerArgs(model_path="dummy", device="cpu"), role="scheduler", ranks=SpawnRanks(0))
    init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/store", 0, "gloo")
    initialize_model_parallel("gloo")
    leaves = ("fused_qkv_a_proj_with_mqa", "q_proj", "kv_a_proj_with_mqa", "q_b_proj")
    found = {}
    for name, folder in folders.items():
        with (
            torch.device("meta"),
            patch("torch.cuda.get_device_capability", return_value=(9, 0)),
            patch(f"{QUARK}.get_device_capability", return_value=(9, 0)),
            patch("sglang.srt.models.deepseek_v2.get_rope_wrapper"),
        ):
            config = ModelConfig(folder)
            mapping = DeepseekV3ForCausalLM.packed_modules_mapping
            quantisation = config.quantization and get_quant_config(config, LoadConfig(), mapping)
            built = DeepseekV3ForCausalLM(config.hf_config, quantisation)
        linears = [
            getattr(each.self_attn, leaf, None) for each in built.model.layers for leaf in leaves
        ]
        found[name] = [each.weight.element_size() == 1 for each in linears if each is not None]
    return found


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return run_in_subprocess(
        build, {name: write(root / name, each) for name, each in CASES.items()}
    )


@pytest.mark.parametrize("name", CASES)
def test_the_same_projections_are_quantised(built, name):
    layers = [each.layer for each in explained(CASES[name], host="sglang").plan.layers]
    projections = [each for layer in layers for each in (*layer.inputs, layer.mla.q_b_proj) if each]
    assert built[name] == [each.quant != "none" for each in projections]


def parse(words):
    import argparse

    from sglang.srt.server_args import ServerArgs

    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    parsed, unknown = parser.parse_known_args(words)
    return [parsed.tp_size, parsed.kv_cache_dtype, unknown]


def test_sglang_knows_every_flag_of_the_command():
    switches = (
        "enforce_eager",
        "enable_expert_parallel",
        "enable_dbo",
        "enable_lora",
        "batch_invariant",
        "enable_hisparse",
    )
    numbers = (
        "tensor_parallel_size",
        "data_parallel_size",
        "decode_context_parallel_size",
        "cpu_offload_gb",
        "pipeline_parallel_size",
        "prefill_context_parallel_size",
        "attn_dp_size",
        "speculative_eagle_topk",
    )
    options = dict.fromkeys(switches, True) | dict.fromkeys(numbers, 2)
    options |= dict.fromkeys(("linear_backend", "attention_backend", "moe_backend"), "triton")
    options |= {"kv_cache_dtype": "fp8", "quantization": "fp8", "dtype": "bfloat16"}
    options |= {"moe_a2a_backend": "deepep", "speculative_algorithm": "eagle"}
    options |= {"tensor_parallel_size": 4}
    words = shlex.split(explained(model(), host="sglang", **options).command)
    assert run_in_subprocess(parse, words[2:]) == [4, "fp8_e4m3", ["--enable-mlafuse"]]
