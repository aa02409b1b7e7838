"""Rules of vLLM that the adapter and the prediction from files must agree on."""

from collections.abc import Iterable
from enum import StrEnum

from mlafuse.formats import CacheLayout
from mlafuse.plan.facts import Cache, Obstacle
from mlafuse.settings import Fusion

# In a compiled model the FX pass fuses the norms, and layer hooks do the rest.
NORMS = frozenset({Fusion.INPUT_NORM_QUANT, Fusion.INPUT_NORM, Fusion.Q_NORM_QUANT})
LAYER_HOOKS = frozenset(Fusion) - NORMS
AROUND_ATTENTION = frozenset({Fusion.ROPE_STORE, Fusion.DECODE_QUERY})


class Feature(StrEnum):
    """A way to launch vLLM under which some fusions have not been verified."""

    DATA_PARALLEL = "data parallelism"
    CONTEXT_PARALLEL = "context parallelism"
    SEQUENCE_PARALLEL_MOE = "sequence-parallel MoE"
    SPECULATION = "speculative decoding"
    KV_CONNECTOR = "a KV connector"
    MICRO_BATCHES = "micro-batch overlap"
    LORA = "LoRA"
    OFFLOAD = "weight offloading"
    BATCH_INVARIANT = "batch-invariant mode"
    AITER = "AITER"


# The FX pass only swaps ops for an equal one, so most features leave it alone.
_BREAK_THE_PASS = {Feature.LORA, Feature.BATCH_INVARIANT, Feature.AITER}


def feature_obstacles(features: Iterable[Feature], compiled: bool) -> tuple[Obstacle, ...]:
    """What stands down under `features`."""
    return tuple(
        Obstacle(
            f"not verified with {feature}",
            LAYER_HOOKS if compiled and feature not in _BREAK_THE_PASS else frozenset(Fusion),
        )
        for feature in sorted(features)
    )


# Back end: whether it takes the decode query as one dense tensor. Each uses the common KV write.
_ATTENTION_BACKENDS = {
    "FLASHMLA": True,
    "FLASH_ATTN_MLA": True,
    "TRITON_MLA": True,
    "FLASHINFER_MLA": True,
    "CPU_MLA": True,
    "CUTLASS_MLA": False,
}


def attention_obstacles(backend: str) -> tuple[Obstacle, ...]:
    """What stands down on the attention back end of this name."""
    if backend not in _ATTENTION_BACKENDS:
        reason = f"not verified with the {backend} attention back end"
        return (Obstacle(reason, LAYER_HOOKS),)
    if not _ATTENTION_BACKENDS[backend]:
        return (Obstacle(f"{backend} pads the query's heads", frozenset({Fusion.DECODE_QUERY})),)
    return ()


SPARSE = Obstacle("this kind of sparse attention layer is not hooked")
LLAMA_4_SCALING = Obstacle("not verified with llama_4_scaling", AROUND_ATTENTION)

_LAYOUTS = {
    "auto": CacheLayout.PLAIN,
    "bfloat16": CacheLayout.PLAIN,
    "float16": CacheLayout.PLAIN,
    "fp8": CacheLayout.FP8,
    "fp8_e4m3": CacheLayout.FP8,
    "fp8_ds_mla": CacheLayout.DS_MLA,
}


def cache_obstacles(kv_cache_dtype: str, dtype: str) -> tuple[Obstacle, ...]:
    """What stands down for this cache in a model of `dtype`."""
    if kv_cache_dtype in ("bfloat16", "float16") and kv_cache_dtype != dtype:
        return (Obstacle(f"the cache is {kv_cache_dtype} and the model is not", AROUND_ATTENTION),)
    return ()


def cache_of(kv_cache_dtype: str) -> Cache:
    """The cache of a layer whose own `kv_cache_dtype` is this."""
    layout = _LAYOUTS.get(kv_cache_dtype, kv_cache_dtype)
    return Cache(layout, f"the layer's KV cache dtype is {kv_cache_dtype}")
