"""Rules of SGLang that the adapter and the prediction from files must agree on."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from enum import StrEnum

from mlafuse.formats import Activation, CacheLayout, MlaShape, Quant, Rule, mxfp4
from mlafuse.fusions import AROUND_ATTENTION, WINDOWED, Fusion, specs
from mlafuse.hardware import Gpu
from mlafuse.hardware.gpus import E4M3FN
from mlafuse.model.layer import Cache, Layer, Projection
from mlafuse.model.obstacles import Need, Obstacle, Trait, only
from mlafuse.plan.decisions import Plan
from mlafuse.plan.facts import Launch

# The fusions that the adapter has hooks for.
FUSIONS = specs(
    Fusion.HYPER_CONNECTION,
    Fusion.WINDOW_PROJECTIONS,
    Fusion.INPUT_NORM_QUANT,
    Fusion.INPUT_NORM,
    Fusion.Q_NORM_QUANT,
    Fusion.ROPE_STORE,
    Fusion.DECODE_QUERY,
    Fusion.CONCAT_K,
    Fusion.INDEXER,
    Fusion.PROJECTIONS,
    Fusion.INDEX_PROJECTIONS,
    Fusion.STORE_KV,
    Fusion.GATHER_KV,
    Fusion.DECODE_ATTENTION,
    Fusion.SPARSE_ATTENTION,
    Fusion.O_PROJ,
    Fusion.WINDOW_ATTENTION,
    Fusion.GROUPED_OUTPUT,
    Fusion.MOE_BLOCK,
    Fusion.INT4_MOE_BLOCK,
    Fusion.MXFP4_MOE_BLOCK,
    Fusion.DENSE_MLP,
    Fusion.MOE_NORM_QUANT,
)
NORMS = frozenset({Fusion.INPUT_NORM_QUANT, Fusion.Q_NORM_QUANT})
# `store_kv` only swaps the pool's writer for one with the same bytes, whoever calls it.
ALL_BUT_STORE = frozenset(Fusion) - {Fusion.STORE_KV}

DEEP_GEMM = "the deep_gemm block GEMM"
CUTLASS = "the CUTLASS FP8 GEMM"
TORCH_GEMM = "the torch FP8 GEMM"


def experts_gemm(backend: str) -> str:
    """The name of the routed experts' kernels, from that of SGLang's MoE runner."""
    return f"the {backend} MoE runner"


def block_fp8_experts(backend: str, rocm: bool) -> Projection:
    """Routed experts on this MoE runner. Only Triton's, on CUDA, takes quantised input."""
    takes = backend == "triton" and not rocm
    form = Activation(Quant.FP8_GROUP128, rule=Rule.FAST_GROUP) if takes else None
    return Projection("experts", Quant.FP8_GROUP128, experts_gemm(backend), form)


# On Hopper these leave weights and scales as the checkpoint has them.
_READABLE_GEMMS = (DEEP_GEMM, "the triton block GEMM", CUTLASS, experts_gemm("triton"))
_GATHERING = ("fa3", "flashinfer", "flashmla")
_BACKENDS = (*_GATHERING, "aiter", "dsa", "triton", "trtllm_mla")


class Feature(StrEnum):
    """A way to launch SGLang that some fusions cannot follow. Its value is the reason."""

    DECODE_CONTEXT = "under decode context parallelism, ranks exchange queries and keys here"
    PREFILL_CONTEXT = "under prefill context parallelism, ranks exchange keys here"
    TREE_DRAFTS = "with --speculative-eagle-topk above 1, attention reads a second page table"
    FLASHINFER_DRAFTS = "under speculation, FlashInfer's graphs do not say how many rows are live"
    DIFFUSION = "not verified with diffusion decoding"
    HISPARSE = "HiSparse keeps the cache on the CPU, under slots of its own"
    POOL_MODE = "the KV pool is unified, sharded, disabled, guarded or sized after graph capture"
    LORA = "LoRA adapters read 16-bit input and correct the absorbed query"
    GRAPH_MODE = "not verified with full prefill graphs or breakable decode graphs"
    COMPILE = "torch.compile or a megakernel runs the layer"
    OFFLOAD = "offloaded weights may still be on their way when a kernel starts to read them"
    DETERMINISTIC = "deterministic mode needs SGLang's own order of summation"
    SPREAD_EXPERTS = "under expert parallelism or EPLB, ranks exchange tokens or experts"


# A feature that is not listed here rules out every fusion.
_RULED_OUT = {
    Feature.DECODE_CONTEXT: [Trait.USES_SLOTS],
    Feature.PREFILL_CONTEXT: [Trait.USES_SLOTS],
    Feature.TREE_DRAFTS: [Trait.READS_PAGE_TABLE],
    Feature.FLASHINFER_DRAFTS: [Trait.READS_PAGE_TABLE],
    Feature.DIFFUSION: [Trait.USES_SLOTS],
    Feature.HISPARSE: [Trait.USES_SLOTS, Trait.WRITES_CACHE],
    Feature.POOL_MODE: [Trait.USES_SLOTS, Trait.WRITES_CACHE],
    Feature.LORA: [Trait.FEEDS_LINEAR, Trait.READS_WEIGHTS, Trait.REORDERS_SUMS],
    Feature.GRAPH_MODE: [Trait.USES_SLOTS],
    Feature.OFFLOAD: [Trait.STREAMS_WEIGHTS],
    Feature.DETERMINISTIC: [Trait.REORDERS_SUMS],
    Feature.SPREAD_EXPERTS: [Trait.ROUTES_TOKENS],
}


def _obstacle_of(feature: Feature) -> Obstacle:
    if feature not in _RULED_OUT:
        return Obstacle(feature.value)
    # Under this one, DeepSeek-V4's layers may cut their weights anew in each step.
    names = WINDOWED if feature == Feature.PREFILL_CONTEXT else frozenset()
    return Obstacle(feature.value, fusions=names, traits=frozenset(_RULED_OUT[feature]))


def launch(features: Iterable[Feature], aiter: bool, aiter_input_norm: bool) -> Launch:
    """SGLang with `features`. AITER always fuses the two latent norms, and may the input norm."""
    obstacles = tuple(map(_obstacle_of, features))
    left = {Fusion.Q_NORM_QUANT: aiter, Fusion.ROPE_STORE: aiter}
    left[Fusion.INPUT_NORM_QUANT] = aiter and aiter_input_norm
    left_to_aiter = frozenset(filter(left.get, left))
    return Launch(
        host="sglang",
        fusions=FUSIONS,
        obstacles=obstacles,
        left_to_aiter=left_to_aiter,
        readable_gemms=_READABLE_GEMMS,
        mxfp4_layouts=(mxfp4.INTERLEAVED_EXPERTS, mxfp4.TILED_EXPERTS),
    )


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


QUANTISED_W_UK = only(Fusion.DECODE_QUERY, "SGLang keeps this layer's W_UK quantised")
GATHERED_INPUT = only(Fusion.INPUT_NORM_QUANT, "ranks exchange the input norm's output in 16 bits")
HOSTS_INDEXER = only(Fusion.INDEXER, "SGLang fuses an indexer with interleaved RoPE itself")
SSMAX = only(Fusion.INDEX_PROJECTIONS, "SSMax scales the indexer's heads by position")


def completed(layer: Layer, backend: str, gpu: Gpu, aiter: bool) -> Layer:
    """`layer` on the attention back end of this name."""
    obstacles = (*layer.obstacles, *_obstacles(layer, backend, gpu))
    needs = []
    if aiter:  # SGLang hands the q norm's weight to AITER, and only our own path calls the module.
        needs.append(Need(base=Fusion.ROPE_STORE, fusions=frozenset({Fusion.Q_NORM_QUANT})))
    if layer.mla and layer.mla.indexer:  # SGLang runs q_b_proj beside its own indexer, at no cost.
        needs.append(Need(base=Fusion.INDEX_PROJECTIONS, fusions=frozenset({Fusion.PROJECTIONS})))
        if HOSTS_INDEXER not in obstacles:  # Then the hook goes in through that of `indexer`.
            needs.append(Need(base=Fusion.INDEXER, fusions=frozenset({Fusion.INDEX_PROJECTIONS})))
    return replace(layer, obstacles=obstacles, needs=tuple(needs))


def _obstacles(layer: Layer, backend: str, gpu: Gpu) -> Iterator[Obstacle]:
    mla = layer.mla
    if mla is None:
        return
    layout = mla.cache.layout
    if layer.dtype != "bfloat16":
        yield Obstacle(f"not verified in SGLang with a {layer.dtype} model", ALL_BUT_STORE)
    if backend not in _BACKENDS:
        reason = f"not verified with the {backend} attention back end"
        yield Obstacle(reason, frozenset({Fusion.CONCAT_K}), traits=frozenset({Trait.USES_SLOTS}))
    if backend not in _GATHERING and layout == CacheLayout.FP8:
        yield only(Fusion.GATHER_KV, f"the {backend} back end decodes from the FP8 cache itself")
    if backend not in ("fa3", "flashmla", "dsa"):
        yield only(Fusion.DECODE_ATTENTION, f"mlafuse does not read the tables of {backend}")
    if backend != "dsa":
        yield only(Fusion.SPARSE_ATTENTION, f"mlafuse does not read the selections of {backend}")
    if layout == CacheLayout.PLAIN:
        yield only(Fusion.STORE_KV, "SGLang's own 16-bit writer is faster")
    if not mla.shape.qk_rope_head_dim:
        yield Obstacle("not verified without RoPE", AROUND_ATTENTION)
    if backend == "fa3" and layout != CacheLayout.PLAIN:
        reason = "FA3 takes FP8 keys here, which SGLang joins and casts in one kernel"
        yield only(Fusion.CONCAT_K, reason)
    if mla.indexer and gpu.is_rocm:
        yield only(Fusion.INDEXER, "on ROCm, AITER lays out and writes the indexer's cache")
    if mla.indexer and not isinstance(layout, CacheLayout):
        yield only(Fusion.INDEXER, f"mlafuse does not write the {layout} cache")
    readers = {Fusion.INPUT_NORM_QUANT: layer.inputs[0], Fusion.Q_NORM_QUANT: mla.q_b_proj}
    for fusion, reader in readers.items():
        if reader and reader.accepts and reader.quant == Quant.FP8_STATIC:
            yield only(fusion, f"not verified with {reader.quant} input to {reader.gemm}")


def everywhere(plan: Plan, fusion: Fusion) -> bool:
    """Whether `fusion` is on in every MLA layer, as one in their pool or back end has to be."""
    verdicts = [planned.fusions[fusion].enabled for planned in plan.layers if planned.layer.mla]
    return bool(verdicts) and all(verdicts)


def advice(layer: Layer, gpu: Gpu, launch: Launch, backend: str, scaled: bool) -> str | None:
    """What to tell the operator about FlashMLA. `scaled` says that `k_scale` may not be 1."""
    mla = layer.mla
    if mla is None or mla.cache.layout != CacheLayout.FP8:
        return None
    if backend == "flashmla" and scaled:
        return (
            "without mlafuse, SGLang's flashmla back end gives wrong answers with an FP8 cache and "
            "a k_scale other than 1: it multiplies keys by a scale that it never divided them by. "
            "mlafuse has it read them as they are stored"
        )
    fits = (mla.shape.kv_lora_rank, mla.shape.qk_rope_head_dim) == (512, 64)
    safe = fits and gpu.architecture == "sm90" and not scaled and not launch.obstacles
    if backend in ("fa3", "flashinfer") and safe:
        return (
            f"{backend} reads a 16-bit copy of the FP8 cache; --attention-backend flashmla decodes "
            "from the cache itself, which is faster, and sets the page size to 64"
        )
    return None
