"""DeepSeek-V4."""

from mlafuse.formats import MlaShape
from mlafuse.model.families.base import Family, q_lora_rank
from mlafuse.model.fields import Field


def _shape(config: Field, heads: int) -> MlaShape:
    """One shared head serves as key and value, with its RoPE part inside."""
    query, width = q_lora_rank(config), config["head_dim"].number()
    rope = config["qk_rope_head_dim"].number(least=0, most=width - 1)
    return MlaShape(heads, query, width - rope, width - rope, rope, width)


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
