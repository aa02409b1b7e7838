"""DeepSeek-V4, whose layers attend to a window and to pooled rows."""

from mlafuse.formats import MlaShape, WindowedShape
from mlafuse.model.families.base import Family, q_lora_rank
from mlafuse.model.fields import Field

SELECTING_RATIO = 4  # Layers that pool so few tokens into a row have an indexer.
_RATIOS = {
    "sliding_attention": 1,
    "compressed_sparse_attention": SELECTING_RATIO,
    "heavily_compressed_attention": 128,
}


def _shape(config: Field, heads: int) -> MlaShape:
    """One shared head serves as key and value, with its RoPE part inside."""
    query, width = q_lora_rank(config), config["head_dim"].number()
    rope = config["qk_rope_head_dim"].number(least=0, most=width - 1)
    return MlaShape(heads, query, width - rope, width - rope, rope, width)


def _compress_ratio(config: Field, index: int) -> int:
    """A draft layer pools nothing."""
    if index >= (layers := config["num_hidden_layers"].number()):
        return 1
    listed = config.first("layer_types", "compress_ratios")
    if not listed:
        return SELECTING_RATIO if index > 2 and index % 2 else 128
    if len(entries := listed.items()) < layers:
        raise listed.expected(f"an entry for each of the {layers} layers")
    if config["layer_types"]:
        kind = entries[index].choice(_RATIOS)
        return config["compress_rates"][kind].number(_RATIOS[kind])
    return max(entries[index].number(least=0), 1)


def windowed_shape(config: Field, index: int, *, ranks: int) -> WindowedShape:
    """One rank's share of layer `index`."""
    if (groups := config["o_groups"].number(8)) % ranks:
        raise config["o_groups"].error(
            f"{groups} groups cannot be split by --tensor-parallel-size {ranks}"
        )
    return WindowedShape(
        num_heads=config["num_attention_heads"].number() // ranks,
        q_lora_rank=config["q_lora_rank"].number(),
        head_dim=config["head_dim"].number(),
        qk_rope_head_dim=config["qk_rope_head_dim"].number(least=0),
        sliding_window=config["sliding_window"].number(128),
        compress_ratio=_compress_ratio(config, index),
        o_groups=groups // ranks,
        o_lora_rank=config["o_lora_rank"].number(1024),
    )


DEEPSEEK_V4 = Family(
    architectures=(
        "DeepseekV4ForCausalLM",
        "DeepseekV4ForConditionalGeneration",
        "DeepseekV41ForCausalLM",
    ),
    model_types=("deepseek_v4", "deepseek_v41_text"),
    shape=_shape,
    attentions=("attn",),
    a_proj=("fused_wqa_wkv", "wq_a", "wkv"),
    q_b_proj="wq_b",
    moe="ffn",
    expert=("w1", "w3", "w2"),
    bare_paths=True,
)
