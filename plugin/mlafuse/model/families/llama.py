"""Models without MLA. Only their norms are fused, and only by the FX pass."""

from mlafuse.model.families.base import Family
from mlafuse.model.fields import Field


def _no_mla(config: Field, heads: int) -> None:
    return None


LLAMA = Family(
    architectures=(
        "LlamaForCausalLM",
        "MistralForCausalLM",
        "Ministral3ForCausalLM",
        "Qwen2ForCausalLM",
        "Qwen3ForCausalLM",
        "Qwen3MoeForCausalLM",
        "Glm4MoeForCausalLM",
    ),
    model_types=("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "glm4_moe"),
    shape=_no_mla,
)
MIXTRAL = Family(
    architectures=("MixtralForCausalLM",),
    model_types=("mixtral",),
    shape=_no_mla,
    moe="block_sparse_moe",
    expert=("w1", "w3", "w2"),
)
