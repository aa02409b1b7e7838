"""A small DeepSeek-V3 config in each FP8 format, with the experts that the format gives it."""

import json

from mlafuse.formats import Quant
from mlafuse.plan.moe import Experts

_MODEL = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "torch_dtype": "bfloat16",
    "vocab_size": 256,
    "max_position_embeddings": 256,
    "num_hidden_layers": 1,
    "hidden_size": 256,
    "hidden_act": "silu",
    "intermediate_size": 256,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": 128,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "rope_theta": 10000,
    "rope_scaling": {"type": "yarn", "factor": 2, "original_max_position_embeddings": 128},
    "first_k_dense_replace": 0,
    "moe_layer_freq": 1,
    "moe_intermediate_size": 128,
    "n_routed_experts": 16,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "n_group": 4,
    "topk_group": 2,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}


def _native(activation_scheme, **more):
    return {"quant_method": "fp8", "activation_scheme": activation_scheme, **more}


def _compressed(weights, inputs):
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False}
    group = {"targets": ["Linear"], "weights": fp8 | weights, "input_activations": fp8 | inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
    }


def _quark_channel():
    fp8 = {"dtype": "fp8_e4m3", "qscheme": "per_channel", "symmetric": True}
    return {
        "quant_method": "quark",
        "global_quant_config": {
            "weight": fp8 | {"is_dynamic": False, "ch_axis": 0},
            "input_tensors": fp8 | {"is_dynamic": True, "ch_axis": 1},
        },
        "layer_quant_config": {},
        "layer_type_quant_config": {},
        "exclude": ["lm_head"],
        "export": {"kv_cache_group": [], "pack_method": "reorder"},
    }


FORMATS = {
    "block": (
        _native("dynamic", weight_block_size=[128, 128]),
        Experts("block", Quant.FP8_GROUP128, "fp8"),
    ),
    "static": (_native("static"), Experts("tensor", Quant.FP8_STATIC, "fp8")),
    "dynamic": (_native("dynamic"), Experts("tensor", Quant.FP8_TENSOR, "fp8")),
    "compressed-channel": (
        _compressed({"strategy": "channel"}, {"strategy": "token", "dynamic": True}),
        Experts("channel", Quant.FP8_TOKEN, "compressed-tensors"),
    ),
    "compressed-static": (
        _compressed({"strategy": "tensor"}, {"strategy": "tensor"}),
        Experts("tensor", Quant.FP8_STATIC, "compressed-tensors"),
    ),
    "compressed-block": (
        _compressed(
            {"strategy": "block", "block_structure": [128, 128]},
            {"strategy": "group", "group_size": 128, "dynamic": True},
        ),
        Experts("block", Quant.FP8_GROUP128, "compressed-tensors"),
    ),
    "quark-channel": (_quark_channel(), Experts("channel", Quant.FP8_TOKEN, "quark")),
    "modelopt": (
        {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["lm_head"]},
        Experts("tensor", Quant.FP8_STATIC, "modelopt"),
    ),
}


def write_models(root):
    """Give `root` a config folder for each format, and one named bf16."""
    quantisations = {name: {"quantization_config": config} for name, (config, _) in FORMATS.items()}
    for name, quantisation in (quantisations | {"bf16": {}}).items():
        (root / name).mkdir()
        (root / name / "config.json").write_text(json.dumps(_MODEL | quantisation))
    return root
