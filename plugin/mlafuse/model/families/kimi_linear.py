"""Kimi's hybrids of linear attention and MLA."""

from mlafuse.model.families.base import Family
from mlafuse.model.fields import Field


def _linear_attention(config: Field, layers: int) -> frozenset[int]:
    """Its lists count from 1."""
    hybrid = config["linear_attn_config"]
    linear = {entry.number() for entry in hybrid["kda_layers"].items()}
    if both := linear & {entry.number() for entry in hybrid["full_attn_layers"].items()}:
        raise hybrid.error(f"layer {min(both)} is in both kda_layers and full_attn_layers")
    return frozenset(number - 1 for number in linear)


KIMI_LINEAR = Family(
    architectures=(
        "KimiLinearForCausalLM",
        "KimiK3ForConditionalGeneration",
        "KimiK31ForConditionalGeneration",
    ),
    model_types=("kimi_linear",),
    linear_attention=_linear_attention,
    moe="block_sparse_moe",
    expert=("w1", "w3", "w2"),
)
