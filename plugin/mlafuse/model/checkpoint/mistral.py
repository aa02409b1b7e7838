"""Mistral's params.json, under the names of config.json."""

from typing import Any

from mlafuse.model.fields import Field

_SIZES = {"dim": "hidden_size", "n_layers": "num_hidden_layers", "n_heads": "num_attention_heads"}


def as_config(params: Field) -> Field:
    """The config that the hosts make of `params`. The widths of MLA have the same names in both."""
    moe = params["moe"]
    config = params.members() | {name: params[key].number() for key, name in _SIZES.items()}
    config |= {
        "architectures": [_architecture(params)],
        "dtype": params["dtype"].text("bfloat16"),
        "num_key_value_heads": params["n_kv_heads"].number(config["num_attention_heads"]),
        "n_routed_experts": moe["num_experts"].number(0, least=0),
        "first_k_dense_replace": moe["first_k_dense_replace"].number(0, least=0),
        "moe_layer_freq": moe["route_every_n"].number(1),
    }
    if params["quantization"].members():
        config["quantization_config"] = _quantisation(params["quantization"])
    return Field(params.file, "", config)


def _architecture(params: Field) -> str:
    if params["dsa"]:
        return "MistralLarge4ForCausalLM"
    if params["qk_nope_head_dim"]:
        return "MistralLarge3ForCausalLM"
    return "MixtralForCausalLM" if params["moe"] else "MistralForCausalLM"


def _quantisation(section: Field) -> dict[str, Any]:
    if section["quant_method"]:
        return section.members()
    section["qformat_weight"].choice(["fp8_e4m3"])
    inputs = section["qscheme_act"].choice(("tensor", "no_scales", "block"), "tensor")
    config: dict[str, Any] = {
        "quant_method": "fp8",
        "activation_scheme": "static" if inputs == "tensor" else "dynamic",
    }
    if inputs == "block":
        sides = section["block_size_out"], section["block_size_in"]
        config["weight_block_size"] = [side.number() for side in sides]
        config["scale_fmt"] = "ue8m0" if section["use_ue8m0_for_qscales"].flag() else None
    return config
