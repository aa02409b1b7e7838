"""GLM-5.3-Flash, a hybrid of linear attention and sparse MLA without RoPE."""

from mlafuse.model.families.base import Family
from mlafuse.model.fields import Field


def _linear_attention(config: Field, layers: int) -> frozenset[int]:
    """Unlike Kimi's, its lists count from 0."""
    listed = config["linear_attn_config"]["kda_layers"].items()
    kinds = enumerate(config["layer_types"].names())
    typed = frozenset(index for index, kind in kinds if kind == "linear_attention")
    return typed or frozenset(entry.number(least=0) for entry in listed)


GLM_NEXT = Family(
    architectures=("Glm5NextForCausalLM", "Glm5NextForConditionalGeneration"),
    model_types=("glm5_next", "glm5_next_text"),
    linear_attention=_linear_attention,
)
