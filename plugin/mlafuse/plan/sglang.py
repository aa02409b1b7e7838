"""Rules of SGLang that the adapter and the prediction from files must agree on."""

from collections.abc import Iterable, Iterator
from enum import StrEnum

from mlafuse.formats import CacheLayout, MlaShape, Quant
from mlafuse.hardware import Gpu
from mlafuse.hardware.gpus import E4M3FN
from mlafuse.plan.facts import Cache, Launch, Layer, Obstacle
from mlafuse.settings import Fusion

AROUND_ATTENTION = frozenset({Fusion.ROPE_STORE, Fusion.DECODE_QUERY})
# `store_kv` only swaps the pool's writer for one with the same bytes, whoever calls it.
ALL_BUT_STORE = frozenset(Fusion) - {Fusion.STORE_KV}

DEEP_GEMM = "the deep_gemm block GEMM"
CUTLASS = "the CUTLASS FP8 GEMM"
TORCH_GEMM = "the torch FP8 GEMM"
_VERIFIED_GEMMS = {(DEEP_GEMM, Quant.FP8_GROUP128), (CUTLASS, Quant.FP8_TOKEN)}
_VERIFIED_BACKENDS = ("fa3", "flashinfer", "flashmla", "dsa")
# To be removed once hosts/sglang/test_engine.py has passed. Tests and benchmarks empty it.
UNPROVEN: tuple[Obstacle, ...] = (
    Obstacle("its answers are not verified in an SGLang engine on a GPU", ALL_BUT_STORE),
)


class Feature(StrEnum):
    """A way to launch SGLang under which the prologue has not been verified."""

    DP_ATTENTION = "DP attention"
    CONTEXT_PARALLEL = "context parallelism"
    SCATTERED_INPUT = "sequence-parallel norms or scattered attention input"
    SPECULATION = "speculative decoding"
    DIFFUSION = "diffusion decoding"
    HOST_CACHE = "HiCache, HiSparse or an external KV cache"
    DISAGGREGATION = "disaggregated prefill"
    POOL_MODE = "a unified, sharded, disabled or late-sized KV pool"
    MICRO_BATCHES = "two-batch overlap"
    LORA = "LoRA"
    OFFLOAD = "weight offloading"
    MEMORY_SAVER = "the memory saver"
    GRAPH_MODE = "full prefill graphs or breakable decode graphs"
    COMPILE = "torch.compile or a megakernel"
    DETERMINISTIC = "deterministic mode"


_REPLACE_THE_WRITER = {Feature.COMPILE, Feature.DETERMINISTIC, Feature.POOL_MODE}


def launch(gpu: Gpu, features: Iterable[Feature]) -> Launch:
    """SGLang on `gpu`, with what stands down under `features`."""
    obstacles = [
        Obstacle(
            f"not verified with {feature}",
            frozenset(Fusion) if feature in _REPLACE_THE_WRITER else ALL_BUT_STORE,
        )
        for feature in sorted(features)
    ]
    if gpu.known and gpu.architecture != "sm90":
        obstacles.append(Obstacle(f"not verified in SGLang on {gpu.architecture}", ALL_BUT_STORE))
    return Launch("sglang", obstacles=(*obstacles, *UNPROVEN), pooled=True)


def cache_of(dtype: str, row: int, shape: MlaShape, model_dtype: str, gpu: Gpu) -> Cache:
    """The layout of a pool whose rows hold `row` elements of `dtype`. No flag has a say."""
    widths = shape.kv_lora_rank, shape.qk_rope_head_dim
    if row == sum(widths) and dtype == model_dtype:
        return Cache(CacheLayout.PLAIN, f"the pool holds {dtype}")
    if row == sum(widths) and dtype == gpu.fp8_dtype:
        return Cache(CacheLayout.FP8, f"the pool holds {dtype} and applies no scale")
    if row == CacheLayout.DS_MLA.row_bytes(*widths) and dtype == E4M3FN:
        return Cache(CacheLayout.DS_MLA, "the pool holds FP8 rows with their scales")
    return Cache(dtype, f"the pool's rows hold {row} values of {dtype}")


LLAMA_4_SCALING = Obstacle("not verified with llama_4_scaling", AROUND_ATTENTION)


def fp8_w_uk(sparse: bool) -> Obstacle:
    """For a layer whose W_UK stays FP8. A sparse one has `rope_store` only with the query."""
    fusions = AROUND_ATTENTION if sparse else frozenset({Fusion.DECODE_QUERY})
    return Obstacle("SGLang multiplies by this layer's W_UK in FP8", fusions)


def layer_obstacles(layer: Layer, backend: str, sparse: bool) -> Iterator[Obstacle]:
    """What stands down in `layer` on the attention back end of this name."""
    mla = layer.mla
    if mla is None:
        return
    if backend not in _VERIFIED_BACKENDS or sparse != (backend == "dsa"):
        yield Obstacle(f"not verified with the {backend} attention back end", ALL_BUT_STORE)
    if sparse:
        yield Obstacle("SGLang's own indexer stays in place", frozenset({Fusion.INDEXER}))
    if backend == "dsa":
        yield Obstacle("not verified with sparse attention", frozenset({Fusion.CONCAT_K}))
        if mla.cache.layout != CacheLayout.DS_MLA:
            reason = f"not verified with sparse attention and the {mla.cache.layout} cache layout"
            yield Obstacle(reason, ALL_BUT_STORE)
    if layer.dtype != "bfloat16":
        yield Obstacle(f"not verified in SGLang with a {layer.dtype} model", ALL_BUT_STORE)
    if mla.cache.layout == CacheLayout.PLAIN:
        yield Obstacle("SGLang's own 16-bit writer is faster", frozenset({Fusion.STORE_KV}))
    if not mla.shape.qk_rope_head_dim:
        yield Obstacle("not verified without RoPE", AROUND_ATTENTION)
    if backend == "fa3" and mla.cache.layout != CacheLayout.PLAIN:
        reason = "FA3 takes FP8 keys here, which SGLang joins and casts in one kernel"
        yield Obstacle(reason, frozenset({Fusion.CONCAT_K}))
    readers = {Fusion.INPUT_NORM_QUANT: layer.inputs[0], Fusion.Q_NORM_QUANT: mla.q_b_proj}
    for fusion, each in readers.items():
        if each and each.accepts and (each.gemm, each.quant) not in _VERIFIED_GEMMS:
            reason = f"not verified with {each.quant} input to {each.gemm}"
            yield Obstacle(reason, frozenset({fusion}))


def advice(layer: Layer, gpu: Gpu, launch: Launch, backend: str, scaled: bool) -> str | None:
    """What to tell the operator about FlashMLA. `scaled` says that `k_scale` may not be 1."""
    mla = layer.mla
    if mla is None or mla.cache.layout != CacheLayout.FP8:
        return None
    if backend == "flashmla" and scaled:
        return (
            "SGLang's flashmla back end gives wrong answers with an FP8 cache and a k_scale other "
            "than 1: it multiplies keys by a scale that it never divided them by. "
            "Use --attention-backend fa3"
        )
    fits = (mla.shape.kv_lora_rank, mla.shape.qk_rope_head_dim) == (512, 64)
    ordinary = launch.obstacles == UNPROVEN
    safe = fits and gpu.architecture == "sm90" and not scaled and ordinary
    if backend in ("fa3", "flashinfer") and safe:
        return (
            f"{backend} reads a 16-bit copy of the FP8 cache; --attention-backend flashmla decodes "
            "from the cache itself, which is faster, and sets the page size to 64"
        )
    return None
