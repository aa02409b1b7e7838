"""DeepSeek-V2 to V3.2, and the Kimi and Mistral models that are built as they are."""

from mlafuse.model.families.base import Family

DEEPSEEK = Family(
    architectures=(
        "DeepseekV2ForCausalLM",
        "DeepseekV3ForCausalLM",
        "MistralLarge3ForCausalLM",
        "KimiK25ForConditionalGeneration",
        "KimiVLForConditionalGeneration",
    ),
    model_types=("deepseek_v2", "deepseek_v3", "kimi_k2"),
)
DEEPSEEK_SPARSE = Family(
    architectures=("DeepseekV32ForCausalLM",), model_types=("deepseek_v32",), index_heads=64
)
