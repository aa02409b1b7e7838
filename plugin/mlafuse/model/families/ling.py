"""Ling 2.5 and 3, in which each group of linear attention layers ends in one with MLA."""

from mlafuse.model.families.base import Family
from mlafuse.model.fields import Field


def _linear_attention(config: Field, layers: int) -> frozenset[int]:
    """Ling 3 also gives MLA to the layers after its last whole group."""
    group = config["layer_group_size"].number(1)
    older = "BailingMoeV2_5ForCausalLM" in config["architectures"].names()
    grouped = layers if older else layers - layers % group
    return frozenset(index for index in range(grouped) if (index + 1) % group)


LING = Family(
    architectures=("BailingMoeV2_5ForCausalLM", "BailingMoeV3ForCausalLM"),
    model_types=("bailing_hybrid",),
    linear_attention=_linear_attention,
    stored_attention="attention",
)
