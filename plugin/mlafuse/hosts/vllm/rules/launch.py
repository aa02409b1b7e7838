"""Rules of vLLM that the adapter and the prediction from files must agree on."""

from collections.abc import Iterable
from enum import StrEnum

from mlafuse.formats import Activation, CacheLayout, Quant
from mlafuse.fusions import AROUND_ATTENTION, Fusion, specs
from mlafuse.model.layer import Cache, Projection
from mlafuse.model.obstacles import Obstacle, Trait, by_trait, only

# The fusions that the adapter has hooks for.
FUSIONS = specs(
    Fusion.HYPER_CONNECTION,
    Fusion.WINDOW_PROJECTIONS,
    Fusion.WINDOW_ATTENTION,
    Fusion.GROUPED_OUTPUT,
    Fusion.INPUT_NORM_QUANT,
    Fusion.INPUT_NORM,
    Fusion.Q_NORM_QUANT,
    Fusion.ROPE_STORE,
    Fusion.DECODE_QUERY,
    Fusion.CONCAT_K,
    Fusion.INDEXER,
    Fusion.PROJECTIONS,
    Fusion.INDEX_PROJECTIONS,
    Fusion.DECODE_ATTENTION,
    Fusion.SPARSE_ATTENTION,
    Fusion.O_PROJ,
    Fusion.MOE_BLOCK,
    Fusion.INT4_MOE_BLOCK,
    Fusion.MXFP4_MOE_BLOCK,
    Fusion.DENSE_MLP,
    Fusion.MOE_NORM_QUANT,
    Fusion.MOE_SILU_QUANT,
    Fusion.MOE_SUM,
)
# Layers that share a selection leave its conversion to the first of them, which ours does not make.
ALL_OR_NONE = (Fusion.DECODE_ATTENTION, Fusion.SPARSE_ATTENTION)
# In a compiled model the FX pass fuses the norms, and layer hooks do the rest.
NORMS = frozenset({Fusion.INPUT_NORM_QUANT, Fusion.INPUT_NORM, Fusion.Q_NORM_QUANT})
LAYER_HOOKS = frozenset(Fusion) - NORMS
# AITER has passes for norm + quant, and its back ends for the rest. None does RoPE with the store.
LEFT_TO_AITER = NORMS | {Fusion.DECODE_QUERY, Fusion.CONCAT_K}


class Feature(StrEnum):
    """A way to launch vLLM under which some fusions stand down."""

    PREFILL_CONTEXT_PARALLEL = "prefill context parallelism gathers the keys before it stores them"
    HISPARSE = "HiSparse stores the keys in buffers of its own"
    LORA = "LoRA reads 16-bit input, and adds to the absorbed query"
    OFFLOAD = "offloaded weights may still be on their way when a kernel starts to read them"
    BATCH_INVARIANT = "batch-invariant mode needs vLLM's own order of summation"
    SPREAD_EXPERTS = "under expert or data parallelism, or EPLB, ranks exchange tokens or experts"


_RULED_OUT = {
    Feature.PREFILL_CONTEXT_PARALLEL: [Trait.USES_SLOTS, Trait.WRITES_CACHE, Trait.ROUTES_TOKENS],
    Feature.HISPARSE: [Trait.USES_SLOTS, Trait.WRITES_CACHE],
    Feature.LORA: [Trait.FEEDS_LINEAR, Trait.READS_WEIGHTS],
    Feature.OFFLOAD: [Trait.STREAMS_WEIGHTS],
    Feature.BATCH_INVARIANT: [Trait.REORDERS_SUMS],
    Feature.SPREAD_EXPERTS: [Trait.ROUTES_TOKENS],
}


def feature_obstacles(features: Iterable[Feature]) -> tuple[Obstacle, ...]:
    """What stands down under `features`."""
    return tuple(by_trait(feature.value, *_RULED_OUT[feature]) for feature in sorted(features))


# Each of these uses the common KV write, and takes the decode query as one tensor.
_ATTENTION_BACKENDS = (
    *("FLASHMLA", "FLASH_ATTN_MLA", "TRITON_MLA", "FLASHINFER_MLA", "TOKENSPEED_MLA"),
    *("CUTLASS_MLA", "ROCM_AITER_MLA", "CPU_MLA"),
)


def attention_obstacles(backend: str, context_parallel: bool, aiter_bmm: bool) -> list[Obstacle]:
    """What stands down on the attention back end of this name."""
    if backend not in _ATTENTION_BACKENDS:
        return [Obstacle(f"not verified with the {backend} attention back end", LAYER_HOOKS)]
    reasons = {
        f"{backend} pads the query's heads": backend == "CUTLASS_MLA",
        "decode context parallelism gathers the query as it prepares it": context_parallel,
        "AITER keeps W_UK in FP8 or FP4": aiter_bmm,
    }
    found = [only(Fusion.DECODE_QUERY, reason) for reason in reasons if reasons[reason]]
    if backend not in ("FLASHMLA", "FLASH_ATTN_MLA"):
        reason = f"mlafuse does not read the tables of {backend}"
        found.append(only(Fusion.DECODE_ATTENTION, reason))
    return found


# GEMM classes come in pairs: the name in vLLM 0.36, then that in 0.35.
SWAP_AB_KERNELS = (
    "FlashInferFp8DeepGemmDynamicBlockLinearKernel",
    "FlashInferFp8DeepGEMMDynamicBlockScaledKernel",
)
TRITON_EXPERTS = "TritonExperts"
# These leave weights and scales as the checkpoint has them, in blocks of 128 x 128 or by row.
READABLE_GEMMS = (
    *SWAP_AB_KERNELS,
    *("DeepGemmFp8BlockLinearKernel", "DeepGemmFp8BlockScaledMMKernel"),
    *("CutlassFp8BlockLinearKernel", "CutlassFp8BlockScaledMMKernel"),
    *("CutlassFp8LinearKernel", "CutlassFP8ScaledMMLinearKernel"),
    TRITON_EXPERTS,
)
SCALED_QUERY = only(Fusion.PROJECTIONS, "llama_4_scaling comes between q_b_proj and RoPE")
TRANSFORMED = only(Fusion.PROJECTIONS, "a projection's input or output is transformed")
TRANSFORMED_INDEX = only(Fusion.INDEX_PROJECTIONS, "wq_b's input or output is transformed")
TRANSFORMED_OUTPUT = only(Fusion.O_PROJ, "o_proj's input or output is transformed")
SPARSE = Obstacle("this kind of sparse attention layer is not hooked")
GATHERED_INPUT = only(Fusion.INPUT_NORM_QUANT, "ranks gather the input norm's output in 16 bits")

_LAYOUTS = {
    "auto": CacheLayout.PLAIN,
    "bfloat16": CacheLayout.PLAIN,
    "float16": CacheLayout.PLAIN,
    "fp8": CacheLayout.FP8,
    "fp8_e4m3": CacheLayout.FP8,
    "fp8_ds_mla": CacheLayout.DS_MLA,
}


def block_fp8_experts(gemm: str, ue8m0: bool) -> Projection:
    """Routed experts that run on `gemm`. Scales are powers of two wherever DeepGEMM is usable."""
    form = Activation(Quant.FP8_GROUP128, ue8m0=ue8m0) if gemm == TRITON_EXPERTS else None
    return Projection("experts", Quant.FP8_GROUP128, gemm, form)


def cache_obstacles(kv_cache_dtype: str, dtype: str) -> tuple[Obstacle, ...]:
    """What stands down for this cache in a model of `dtype`."""
    if kv_cache_dtype in ("bfloat16", "float16") and kv_cache_dtype != dtype:
        return (Obstacle(f"the cache is {kv_cache_dtype} and the model is not", AROUND_ATTENTION),)
    return ()


def cache_of(kv_cache_dtype: str) -> Cache:
    """The cache of a layer whose own `kv_cache_dtype` is this."""
    layout = _LAYOUTS.get(kv_cache_dtype, kv_cache_dtype)
    return Cache(layout, f"the layer's KV cache dtype is {kv_cache_dtype}")
