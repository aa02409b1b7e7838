"""What vLLM builds for each model family. The adapter and the prediction both go by this."""

from mlafuse.model import families

# These decoder layers hand their input norm's output straight to the MLA wrapper.
PLAIN_DECODERS = {
    families.DEEPSEEK: "DeepseekV2DecoderLayer",
    families.GLM_LITE: "Glm4MoeLiteDecoderLayer",
}
WITH_WRAPPER = (*PLAIN_DECODERS, families.LING, families.LONGCAT)
COMPILED = (*WITH_WRAPPER, families.MINICPM3, families.LLAMA, families.MIXTRAL)
# These gate attention's output, and then project it outside vLLM's MLA wrapper.
OWN_O_PROJ = ("BailingMoeV3ForCausalLM",)
