"""Small models with real widths, for the engine tests."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

VOCABULARY = 4096
# One of eight tensor-parallel shards of each model. Every layer is dense.
SHAPES: dict[str, dict[str, Any]] = {
    "deepseek": {
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "deepseek_v3",
        "hidden_size": 7168,
        "intermediate_size": 2304,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "first_k_dense_replace": 1000,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "max_position_embeddings": 163840,
        "rope_theta": 10000,
        "rope_scaling": {
            "type": "yarn",
            "factor": 40.0,
            "original_max_position_embeddings": 4096,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
        },
    },
    "llama": {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": 8192,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 1,
        "head_dim": 128,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
    },
}
_INDEXER = {"index_topk": 2048, "index_head_dim": 128}
SHAPES["sparse"] = (
    SHAPES["deepseek"]
    | _INDEXER
    | {
        "architectures": ["DeepseekV32ForCausalLM"],
        "model_type": "deepseek_v32",
        "index_n_heads": 64,
    }
)
SHAPES["glm"] = SHAPES["sparse"] | {
    "architectures": ["GlmMoeDsaForCausalLM"],
    "model_type": "glm_moe_dsa",
    "hidden_size": 6144,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "q_lora_rank": 2048,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "index_n_heads": 32,
    "indexer_rope_interleave": True,
    "rope_scaling": None,
}
# Changes to a shape. Every token takes all the experts, so that no rounding can flip a route.
# `moe_block` takes no fewer.
MOE = {
    "first_k_dense_replace": 1,
    "moe_layer_freq": 1,
    "moe_intermediate_size": 256,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 1,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}
MTP = {"num_nextn_predict_layers": 1}
_NEVER_QUANTISED = ("weights_proj", "mlp.gate", "eh_proj")
_FP8 = {"type": "float", "num_bits": 8, "symmetric": True}


def _compressed(weights: str, inputs: str, dynamic: bool) -> dict[str, Any]:
    group = {
        "targets": ["Linear"],
        "weights": _FP8 | {"strategy": weights, "dynamic": False},
        "input_activations": _FP8 | {"strategy": inputs, "dynamic": dynamic},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "ignore": ["lm_head"],
        "config_groups": {"group_0": group},
    }


WEIGHTS: dict[str, dict[str, Any] | None] = {
    "block": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128] * 2,
    },
    "token": _compressed("channel", "token", dynamic=True),
    "static": _compressed("tensor", "tensor", dynamic=False),
    "bf16": None,
}


def write_config(folder: Path, shape: str, weights: str, layers: int, **changes: Any) -> Path:
    """Make `folder` a model without weights."""
    config = SHAPES[shape] | {"dtype": "bfloat16", "vocab_size": VOCABULARY}
    config |= {"num_hidden_layers": layers}
    if WEIGHTS[weights]:
        config["quantization_config"] = WEIGHTS[weights]
    config |= changes
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_checkpoint(
    folder: Path, shape: str, weights: str, layers: int, seed: int = 0, **changes: Any
) -> Path:
    """Make `folder` a model whose seeded weights keep activations and logits near unit size."""
    config = json.loads(
        (write_config(folder, shape, weights, layers, **changes) / "config.json").read_text()
    )
    generator, hidden = torch.Generator().manual_seed(seed), config["hidden_size"]
    ignored = config.get("quantization_config", {}).get("ignore", ())

    def random(*size: int) -> torch.Tensor:
        return torch.randn(size, generator=generator)

    embedding = 0.5 * random(config["vocab_size"], hidden).bfloat16()
    head = (random(config["vocab_size"], hidden) * hidden**-0.5).bfloat16()
    tensors = {
        "model.embed_tokens.weight": embedding,
        "model.norm.weight": torch.ones(hidden, dtype=torch.bfloat16),
        "lm_head.weight": head,
    }
    for index in range(layers + config.get("num_nextn_predict_layers", 0)):
        prefix = f"model.layers.{index}"
        if index >= layers:
            tensors[f"{prefix}.embed_tokens.weight"] = embedding.clone()
            tensors[f"{prefix}.shared_head.head.weight"] = head.clone()
        for name, size in (*_feed_forward(config, index), *_attention(config, index)):
            if len(size) == 1:
                made = {"weight": (1 + 0.2 * random(*size)).bfloat16()}
                if name.endswith("k_norm"):
                    made["bias"] = 0.2 * random(*size)
            else:
                plain = name.endswith(_NEVER_QUANTISED) or f"{prefix}.{name}" in ignored
                made = stored(random(*size) * size[1] ** -0.5, "bf16" if plain else weights)
            if name == "mlp.gate":
                made["e_score_correction_bias"] = 0.01 * random(size[0])
            tensors |= {f"{prefix}.{name}.{key}": tensor for key, tensor in made.items()}
    save_file(tensors, folder / "model.safetensors")
    return folder


def write_widened(model: Path, folder: Path) -> Path:
    """Make `folder` the same model in bfloat16, so that an engine quantises no activation."""
    config, tensors = json.loads((model / "config.json").read_text()), {}
    given = load_file(model / "model.safetensors")
    for name, tensor in given.items():
        if f"{name}_scale_inv" in given:
            scales = given[f"{name}_scale_inv"].repeat_interleave(128, 0).repeat_interleave(128, 1)
            tensor = (tensor.float() * scales[: len(tensor)]).bfloat16()
        elif f"{name}_scale" in given:
            tensor = (tensor.float() * given[f"{name}_scale"]).bfloat16()
        if not name.endswith(("_scale", "_scale_inv")):
            tensors[name] = tensor
    del config["quantization_config"]
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder


def _feed_forward(config: dict[str, Any], index: int) -> Iterator[tuple[str, tuple[int, ...]]]:
    """A layer's parameters outside attention."""
    hidden, widths = config["hidden_size"], {"mlp": config["intermediate_size"]}
    yield "input_layernorm", (hidden,)
    yield "post_attention_layernorm", (hidden,)
    if index >= config["num_hidden_layers"]:
        yield from ((name, (hidden,)) for name in ("enorm", "hnorm", "shared_head.norm"))
        yield "eh_proj", (hidden, 2 * hidden)
    if index >= config.get("first_k_dense_replace", index + 1):
        experts, inner = config["n_routed_experts"], config["moe_intermediate_size"]
        yield "mlp.gate", (experts, hidden)
        widths = {f"mlp.experts.{expert}": inner for expert in range(experts)}
        widths["mlp.shared_experts"] = inner * config["n_shared_experts"]
    for name, inner in widths.items():
        yield f"{name}.gate_proj", (inner, hidden)
        yield f"{name}.up_proj", (inner, hidden)
        yield f"{name}.down_proj", (hidden, inner)


def _attention(config: dict[str, Any], index: int) -> Iterator[tuple[str, tuple[int, ...]]]:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    if "kv_lora_rank" not in config:
        width = config["head_dim"]
        yield "self_attn.q_proj", (heads * width, hidden)
        yield "self_attn.k_proj", (config["num_key_value_heads"] * width, hidden)
        yield "self_attn.v_proj", (config["num_key_value_heads"] * width, hidden)
        yield "self_attn.o_proj", (hidden, heads * width)
        return
    latent, nope, rope = (
        config["kv_lora_rank"],
        config["qk_nope_head_dim"],
        config["qk_rope_head_dim"],
    )
    if rank := config["q_lora_rank"]:
        yield "self_attn.q_a_proj", (rank, hidden)
        yield "self_attn.q_a_layernorm", (rank,)
        yield "self_attn.q_b_proj", (heads * (nope + rope), rank)
    else:
        yield "self_attn.q_proj", (heads * (nope + rope), hidden)
    yield "self_attn.kv_a_proj_with_mqa", (latent + rope, hidden)
    yield "self_attn.kv_a_layernorm", (latent,)
    yield "self_attn.kv_b_proj", (heads * (nope + config["v_head_dim"]), latent)
    yield "self_attn.o_proj", (hidden, heads * config["v_head_dim"])
    if "index_topk" in config and config.get("indexer_types", [])[index:][:1] != ["shared"]:
        width, index_heads = config["index_head_dim"], config["index_n_heads"]
        yield "self_attn.indexer.wq_b", (index_heads * width, rank)
        yield "self_attn.indexer.wk", (width, hidden)
        yield "self_attn.indexer.k_norm", (width,)
        yield "self_attn.indexer.weights_proj", (index_heads, hidden)


def stored(weight: torch.Tensor, weights: str) -> dict[str, torch.Tensor]:
    """A linear layer's tensors in the checkpoint."""
    if weights == "bf16":
        return {"weight": weight.bfloat16()}
    rows = len(weight)
    if weights == "block":
        blocks = torch.nn.functional.pad(weight, (0, 0, 0, -rows % 128))
        blocks = blocks.unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
        scale = blocks.abs().amax((1, 3), keepdim=True) / 448
        weight = (blocks / scale).flatten(2).flatten(0, 1)[:rows]
        scales = {"weight_scale_inv": scale[:, 0, :, 0].contiguous()}
    else:
        scale = (
            weight.abs().amax(1, keepdim=True) if weights == "token" else weight.abs().max()[None]
        ) / 448
        weight, scales = weight / scale, {"weight_scale": scale}
        if weights == "static":
            scales["input_scale"] = torch.tensor([0.05])
    return {"weight": weight.to(torch.float8_e4m3fn), **scales}
