"""GLM-4.7-Flash and GLM-5."""

from mlafuse.model.families.base import Family

GLM_LITE = Family(
    architectures=("Glm4MoeLiteForCausalLM",),
    model_types=("glm4_moe_lite",),
)
GLM_SPARSE = Family(
    architectures=("GlmMoeDsaForCausalLM",), model_types=("glm_moe_dsa",), index_heads=32
)
