"""Which of DeepSeek-V4's layers the adapter hooks. The prediction goes by this too."""

from mlafuse.formats import PageLayout, Quant, mxfp4
from mlafuse.fusions import Fusion
from mlafuse.hardware import Gpu
from mlafuse.model import families
from mlafuse.model.checkpoint import Model
from mlafuse.model.layer import Cache, Projection
from mlafuse.model.obstacles import only

DECODER, ATTENTION = "DeepseekV4CudaDecoderLayer", "MQALayer"
ARCHITECTURE = "sm90"  # Elsewhere SGLang has other weights, kernels and cache layouts.
BACKEND = "dsv4"
CACHE = Cache(PageLayout.DS_V4, "FlashMLA reads FP8 rows with their scales")
MARLIN_EXPERTS = Projection("experts", Quant.NONE, mxfp4.TILED_EXPERTS)
FLASHINFER_EXPERTS = Projection("experts", Quant.NONE, mxfp4.INTERLEAVED_EXPERTS)
FP8_WO_A = "SGLANG_OPT_FP8_WO_A_GEMM"
WIDENED_WO_A = only(Fusion.GROUPED_OUTPUT, f"SGLang widens wo_a to 16 bits, unless {FP8_WO_A}=1")


def is_hooked(model: Model, gpu: Gpu) -> bool:
    """Whether the adapter takes this model's layers for DeepSeek-V4's."""
    return (
        model.family == families.DEEPSEEK_V4
        and model.architecture == "DeepseekV4ForCausalLM"
        and model.config["model_type"].word("deepseek_v4") == "deepseek_v4"
        and gpu.architecture == ARCHITECTURE
    )
