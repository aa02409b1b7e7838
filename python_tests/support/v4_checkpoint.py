"""A rank of DeepSeek-V4-Flash with a layer of each kind and the MTP layer, as it is published.

The first layer has only a window, and routes by token id. A C4 and a C128 layer follow.
"""

import json

import torch
from safetensors.torch import save_file

import stored_experts
from models import VOCABULARY
from whole_step import fills
from whole_step.ranks import RANKS

LAYERS = 3
_SIZES = {
    "num_hidden_layers": LAYERS,
    "compress_ratios": [0, 4, 128, 0],
    "num_hash_layers": 1,
    "vocab_size": VOCABULARY,
}
_BLOCK = 128
# A softmax over hundreds of like rows would add next to nothing to the residual, and hide a fault.
# Long rows sharpen it, wo_b doubles its result, and a sink takes about a tenth of it.
_ROW_NORM, _OUTPUT_GAIN, _SINK = 1.5, 2.0, 4.0


def write(folder, **changes):
    """Make `folder` the model. Its weights keep activations and logits near unit size."""
    config = RANKS["v4-flash"].config() | _SIZES | changes
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    draw = _Tensors(config)
    vocabulary, hidden = config["vocab_size"], config["hidden_size"]
    embedding, head = draw.normal(vocabulary, hidden).bfloat16(), draw.matrix(vocabulary, hidden)
    save_file(
        {"embed.weight": embedding, "head.weight": head, **draw.head()},
        folder / "model.safetensors",
    )
    for index in range(LAYERS):
        save_file(_under(f"layers.{index}", draw.layer(index)), folder / f"{index}.safetensors")
    draft = {"emb.tok_emb.weight": embedding, "head.weight": head, **draw.draft()}
    save_file(_under("mtp.0", draft), folder / "mtp.safetensors")
    return folder


def _under(path, tensors):
    return {f"{path}.{name}": tensor for name, tensor in tensors.items()}


class _Tensors:
    """Draws each part's tensors, by their names within it."""

    def __init__(self, config):
        self.config, self.hidden = config, config["hidden_size"]
        self.generator = torch.Generator().manual_seed(0)

    def normal(self, *size, mean=0.0, std=1.0):
        return torch.empty(size).normal_(mean, std, generator=self.generator)

    def matrix(self, outputs, inputs):
        return self.normal(outputs, inputs, std=inputs**-0.5).bfloat16()

    def norm(self, name, width, mean=1.0):
        return {f"{name}.weight": self.normal(width, mean=mean, std=0.2 * mean).bfloat16()}

    def linear(self, name, outputs, inputs, gain=1.0):
        weight = torch.empty(outputs, inputs, dtype=torch.float8_e4m3fn)
        scale = torch.empty(outputs // _BLOCK, inputs // _BLOCK, dtype=torch.float8_e8m0fnu)
        fills.fp8(weight, self.generator)
        fills.scales(scale, self.generator, mean=gain * inputs**-0.5 / fills.FP8_SPREAD)
        return {f"{name}.weight": weight, f"{name}.scale": scale}

    def hyper_connection(self, name, *, mixes, scales):
        inputs = self.config["hc_mult"] * self.hidden
        return {
            f"hc_{name}_fn": self.normal(mixes, inputs, std=inputs**-0.5),
            f"hc_{name}_base": self.normal(mixes, std=0.5),
            f"hc_{name}_scale": self.normal(scales, mean=0.7, std=0.2),
        }

    def head(self):
        collapse = self.hyper_connection("head", mixes=self.config["hc_mult"], scales=1)
        return collapse | self.norm("norm", self.hidden)

    def draft(self):
        tensors = self.layer(LAYERS) | self.head()
        for letter in "eh":
            tensors |= self.norm(f"{letter}norm", self.hidden)
            tensors |= self.linear(f"{letter}_proj", self.hidden, self.hidden)
        return tensors

    def layer(self, index):
        streams = self.config["hc_mult"]
        tensors = _under("attn", self.attention(self.config["compress_ratios"][index]))
        tensors |= _under("ffn", self.experts(by_token_id=index < self.config["num_hash_layers"]))
        for half in "attn", "ffn":
            tensors |= self.hyper_connection(half, mixes=streams * (2 + streams), scales=3)
            tensors |= self.norm(f"{half}_norm", self.hidden)
        return tensors

    def attention(self, ratio):
        config, hidden = self.config, self.hidden
        heads, width = config["num_attention_heads"], config["head_dim"]
        latent, grouped = config["q_lora_rank"], config["o_groups"] * config["o_lora_rank"]
        tensors = {
            "attn_sink": self.normal(heads, mean=_SINK),
            **self.linear("wq_a", latent, hidden),
            **self.norm("q_norm", latent),
            **self.linear("wq_b", heads * width, latent),
            **self.linear("wkv", width, hidden),
            **self.norm("kv_norm", width, mean=_ROW_NORM),
            **self.linear("wo_a", grouped, heads * width // config["o_groups"]),
            **self.linear("wo_b", hidden, grouped, gain=_OUTPUT_GAIN),
        }
        if ratio:
            tensors |= _under("compressor", self.compressor(ratio, width))
        if ratio == 4:
            heads, width = config["index_n_heads"], config["index_head_dim"]
            tensors |= self.linear("indexer.wq_b", heads * width, latent)
            tensors["indexer.weights_proj.weight"] = self.matrix(heads, hidden)
            tensors |= _under("indexer.compressor", self.compressor(ratio, width))
        return tensors

    def compressor(self, ratio, width):
        """C4's groups overlap, so a token has values for two of them."""
        outputs = width * (2 if ratio == 4 else 1)
        return {
            "ape": self.normal(ratio, outputs),
            "wkv.weight": self.matrix(outputs, self.hidden),
            "wgate.weight": self.matrix(outputs, self.hidden),
            **self.norm("norm", width, mean=_ROW_NORM),
        }

    def experts(self, *, by_token_id):
        config, hidden = self.config, self.hidden
        experts, width = config["n_routed_experts"], config["moe_intermediate_size"]
        tensors = {
            "gate.weight": self.matrix(experts, hidden),
            **self.linear("shared_experts.w1", width, hidden),
            **self.linear("shared_experts.w3", width, hidden),
            **self.linear("shared_experts.w2", hidden, width),
        }
        if by_token_id:
            table = torch.empty(config["vocab_size"], config["num_experts_per_tok"]).long()
            fills.routes(table, self.generator, experts=experts)
            tensors["gate.tid2eid"] = table
        else:
            tensors["gate.bias"] = stored_experts.router_bias(config, self.generator)
        for name, pairs, scales in stored_experts.matrices(
            config, self.generator, names=("w1", "w3", "w2"), scale_dtype=torch.uint8
        ):
            tensors[f"{name}.weight"] = pairs.view(torch.int8)
            tensors[f"{name}.scale"] = scales.view(torch.float8_e8m0fnu)
        return tensors
