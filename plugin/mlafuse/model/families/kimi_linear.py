"""Kimi's hybrids of linear attention and MLA."""

from mlafuse.model.families.base import Family

KIMI_LINEAR = Family(
    architectures=(
        "KimiLinearForCausalLM",
        "KimiK3ForConditionalGeneration",
        "KimiK31ForConditionalGeneration",
    ),
    model_types=("kimi_linear",),
    moe="block_sparse_moe",
    expert=("w1", "w3", "w2"),
)
