"""The prediction from files against SGLang's own parser and the layers that it builds."""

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
MIXED = dict.fromkeys(LAYER_1, "FP8_BLOCK_SCALES") | {"model.layers.9.mlp.experts": "NVFP4"}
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
    "modelopt-block-scales": model(modelopt("MIXED_PRECISION", layers=MIXED), **SMALL),
    "modelopt-w4afp8": model(modelopt("MIXED_PRECISION"), **SMALL),
}
# For these, SGLang quantises layer 1 though the checkpoint does not.
MISREAD = {
    "modelopt-mxfp8-glob": model(modelopt("MXFP8", ["model.layers.1.self_attn*"]), **SMALL),
    "modelopt-part-globs": model(modelopt("FP8", [f"*.1.*.{it}*" for it in A_PARTS]), **SMALL),
    "w4afp8-ignored": model({"quant_method": "w4afp8", "ignored_layers": LAYER_1}, **SMALL),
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
        build, {name: write(root / name, each) for name, each in (CASES | MISREAD).items()}
    )


@pytest.mark.parametrize("name", CASES)
def test_the_same_projections_are_quantised(built, name):
    layers = [each.layer for each in explained(CASES[name], host="sglang").plan.layers]
    projections = [each for layer in layers for each in (*layer.inputs, layer.mla.q_b_proj) if each]
    assert built[name] == [each.quant != "none" for each in projections]


@pytest.mark.parametrize("name", MISREAD)
def test_an_entry_that_sglang_does_not_apply_gets_a_note(built, name):
    found = explained(MISREAD[name], host="sglang")
    assert all(built[name]) and found.plan.layers[1].layer.inputs[0].quant == "none"
    assert "does not apply the entry" in found.notes[0]
