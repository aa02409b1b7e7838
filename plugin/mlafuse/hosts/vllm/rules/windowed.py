"""Which of DeepSeek-V4's layers the adapter hooks. The prediction goes by this too."""

from mlafuse.formats import PageLayout
from mlafuse.hardware import Gpu
from mlafuse.model import families
from mlafuse.model.checkpoint import Model
from mlafuse.model.layer import Cache

DECODER, ATTENTION = "DeepseekV4DecoderLayer", "DeepseekV4FlashMLAAttention"
PACKAGE = "vllm.models.deepseek_v4.nvidia"  # V4.1 and other GPUs have classes of the same names.
BACKEND, STORED_DTYPE = "FLASHMLA_SPARSE_DSV4", "fp8_ds_mla"
# What else reads the input norm, in 16 bits: the modules' paths within attention.
SIDE_PROJECTIONS = (
    "compressor.fused_wkv_wgate",
    "indexer.compressor.fused_wkv_wgate",
    "indexer.weights_proj",
)


def cache_of(kv_cache_dtype: str) -> Cache:
    """The cache of a layer whose own `kv_cache_dtype` is this. ATTENTION turns any FP8 into it."""
    layout = PageLayout.DS_V4 if kv_cache_dtype == STORED_DTYPE else kv_cache_dtype
    return Cache(layout, f"the layer's KV cache dtype is {kv_cache_dtype}")


def is_hooked(model: Model, gpu: Gpu, attention_backend: str) -> bool:
    """Whether vLLM builds this model of DECODER and ATTENTION."""
    return (
        model.family == families.DEEPSEEK_V4
        and model.architecture != "DeepseekV41ForCausalLM"
        and gpu.architecture in ("sm90", "sm100", "sm103")
        and attention_backend.upper() in ("AUTO", "FLASHMLA_SPARSE", BACKEND)
    )
