"""What SGLang builds for each model family. The adapter and the prediction both go by this."""

from mlafuse.model import families
from mlafuse.model.obstacles import Obstacle

# These decoder layers hand their input norm's output straight to attention.
PLAIN_DECODERS = {
    families.DEEPSEEK: "DeepseekV2DecoderLayer",
    families.DEEPSEEK_SPARSE: "DeepseekV2DecoderLayer",
    families.GLM_LITE: "Glm4MoeLiteDecoderLayer",
    families.GLM_SPARSE: "DeepseekV2DecoderLayer",
}


def obstacles(architecture: str) -> tuple[Obstacle, ...]:
    """What a family rules out. Outside the list, as for drafts, the built layers alone decide."""
    if families.family_of(architecture) in (*PLAIN_DECODERS, families.UNKNOWN):
        return ()
    return (Obstacle(f"the attention layers of {architecture} are not hooked"),)
