"""Small configs in each format, and a way to explain them."""

import json
import tempfile
from pathlib import Path

from mlafuse.explain import Options, explain
from mlafuse.fusions import Fusion
from mlafuse.hardware import by_name

SHARED = Path(__file__).parents[2].parent / "shared" / "checkpoint-configs"
A_PARTS = ("q_a_proj", "kv_a_proj_with_mqa")


def model(quantization=None, **changes):
    """A DeepSeek-V3 with six layers, of which the first is dense."""
    config = {
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "deepseek_v3",
        "dtype": "bfloat16",
        "num_hidden_layers": 6,
        "num_nextn_predict_layers": 0,
        "hidden_size": 1024,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "q_lora_rank": 384,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "n_routed_experts": 16,
        "first_k_dense_replace": 1,
    }
    return config | changes | ({"quantization_config": quantization} if quantization else {})


def llama(quantization=None):
    sizes = {"hidden_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 2}
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "bfloat16"}
    return config | sizes | {"num_hidden_layers": 2, "quantization_config": quantization}


def wrapped(quantization=None, **changes):
    """The same model inside Kimi-K2.5's multimodal wrapper."""
    outer = {"architectures": ["KimiK25ForConditionalGeneration"], "model_type": "kimi_k25"}
    return outer | {"text_config": model(**changes), "quantization_config": quantization}


def names(layer, *leaves, prefix="model"):
    return [f"{prefix}.layers.{layer}.self_attn.{leaf}" for leaf in leaves]


def fp8(scheme="dynamic", block=128, **more):
    blocks = {"weight_block_size": [block, block]} if block else {}
    return {"quant_method": "fp8", "activation_scheme": scheme, **blocks, **more}


def _floats(strategy, bits=8, **more):
    return {"type": "float", "num_bits": bits, "strategy": strategy, "symmetric": True, **more}


GROUPS = {
    "token": (_floats("channel"), _floats("token", dynamic=True)),
    "static": (_floats("tensor"), _floats("tensor", dynamic=False)),
    "channel-static": (_floats("channel"), _floats("tensor", dynamic=False)),
    "tensor": (_floats("tensor"), _floats("tensor", dynamic=True)),
    "block": (
        _floats("block", block_structure=[128, 128]),
        _floats("group", dynamic=True, group_size=128),
    ),
    "weight-only": (_floats("channel"), None),
    "int8": (_floats("channel", type="int"), _floats("token", dynamic=True, type="int")),
    "nvfp4": (
        _floats("tensor_group", 4, group_size=16),
        _floats("tensor_group", 4, group_size=16, dynamic="local"),
    ),
}


def compressed(*groups, ignore=(), **more):
    """compressed-tensors. Each group is a key of GROUPS, or that and its targets."""
    config_groups = {}
    for index, group in enumerate(groups):
        kind, *targets = (group, "Linear") if isinstance(group, str) else group
        weights, inputs = GROUPS[kind]
        settings = {"targets": targets, "weights": weights, "input_activations": inputs}
        config_groups[f"group_{index}"] = settings
    method = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    return method | {"config_groups": config_groups, "ignore": list(ignore), **more}


def _quark_tensor(qscheme, dynamic, dtype="fp8_e4m3", **more):
    return {"dtype": dtype, "qscheme": qscheme, "is_dynamic": dynamic, "symmetric": True, **more}


_MX = {"dtype": "fp4", "group_size": 32, "scale_format": "e8m0"}
QUARK = {
    kind: {"weight": weight, "input_tensors": inputs}
    for kind, (weight, inputs) in {
        "mxfp4": (
            _quark_tensor("per_group", False, **_MX),
            _quark_tensor("per_group", True, **_MX),
        ),
        "token": (_quark_tensor("per_channel", False), _quark_tensor("per_channel", True)),
        "static": (_quark_tensor("per_tensor", False), _quark_tensor("per_tensor", False)),
        "tensor": (_quark_tensor("per_tensor", False), _quark_tensor("per_tensor", True)),
        "block": (
            _quark_tensor("per_block", False, block_size=[128, 128]),
            _quark_tensor("per_group", True, group_size=128),
        ),
        "weight-only": (_quark_tensor("per_group", False, **_MX), None),
    }.items()
}


def quark(kind, exclude=(), overrides=None):
    return {
        "quant_method": "quark",
        "global_quant_config": QUARK[kind],
        "exclude": list(exclude),
        "layer_quant_config": {glob: QUARK[scheme] for glob, scheme in (overrides or {}).items()},
        "layer_type_quant_config": {},
        "export": {"kv_cache_group": [], "pack_method": "reorder"},
    }


def modelopt(algorithm, ignore=(), layers=None, **more):
    """ModelOpt as config.json holds it."""
    listed = {name: {"quant_algo": algorithm} for name, algorithm in (layers or {}).items()}
    config = {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": list(ignore), **more}
    return config | ({"quantized_layers": listed} if layers else {})


def modelopt_file(algorithm, exclude=(), cache=None, **more):
    """ModelOpt as hf_quant_config.json holds it."""
    settings = {"quant_algo": algorithm, "exclude_modules": list(exclude), "group_size": 16}
    settings |= {"kv_cache_quant_algo": cache, **more}
    return {"producer": {"name": "modelopt"}, "quantization": settings}


def auto_round(plain=(), **more):
    """INT4 weights, but for the layers whose names or regexes are in `plain`."""
    config = {"quant_method": "auto-round", "bits": 4, "group_size": 128, "sym": True}
    return config | {"extra_config": {name: {"bits": 16} for name in plain}, **more}


def rotated(target, location="input"):
    """compressed-tensors' `transform_config` for a Hadamard rotation."""
    step = {"targets": [target], "location": location, "inverse": False, "ignore": []}
    return {"config_groups": {"r": {"type": "hadamard", "head_dim": 128, "apply": [step]}}}


def write(folder, config, beside=None):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps(config))
    if beside:
        Path(folder, "hf_quant_config.json").write_text(json.dumps(beside))
    return str(folder)


def cache_as(hub_id, cache, config, beside=None):
    """Put a model where the hub's client finds it offline."""
    repository, commit = Path(cache, f"models--{hub_id.replace('/', '--')}"), "1" * 40
    for folder in ("refs", "snapshots"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    write(repository / "snapshots" / commit, config, beside)


def explained(config, gpu="H100", beside=None, given=None, **options):
    """The explanation of `config`. `given` holds further arguments of `explain`."""
    with tempfile.TemporaryDirectory() as folder:
        return explain(
            write(folder, config, beside), by_name(gpu), Options(**options), **given or {}
        )


def quants(config, *args, **options):
    """The input_quant of each layer."""
    return [
        layer["input_quant"] for layer in explained(config, *args, **options).as_json()["layers"]
    ]


def first(config, *args, **options):
    """The first layer's facts, and the verdict on its input norm."""
    plan = explained(config, *args, **options).plan.layers[0]
    return plan.layer, plan.fusions[Fusion.INPUT_NORM_QUANT]


# A rank of eight of V4-Flash, with less of whatever our kernels take in any amount.
V4 = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "dtype": "bfloat16",
    "vocab_size": 256,
    "hidden_size": 4096,
    "num_attention_heads": 8,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 1024,
    "o_groups": 2,
    "o_lora_rank": 128,
    "index_n_heads": 32,
    "index_topk": 64,
    "n_routed_experts": 8,
    "moe_intermediate_size": 128,
    "num_experts_per_tok": 6,
    "topk_method": "noaux_tc",
    "scoring_func": "sqrtsoftplus",
    "max_position_embeddings": 4096,
    "expert_dtype": "fp4",
    "quantization_config": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "scale_fmt": "ue8m0",
        "weight_block_size": [128, 128],
    },
}


def windowed(*ratios, **changes):
    """DeepSeek-V4, with a layer that pools by each ratio."""
    return V4 | {"num_hidden_layers": len(ratios), "compress_ratios": list(ratios)} | changes
