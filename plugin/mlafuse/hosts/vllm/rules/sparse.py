"""Where vLLM's sparse attention layers are fused, for the adapter and the prediction alike."""

from collections.abc import Iterator

from mlafuse.formats import CacheLayout
from mlafuse.formats.shape import norm_refusal
from mlafuse.fusions import AFTER_ATTENTION, ATTENTION, Fusion
from mlafuse.model.layer import Mla
from mlafuse.model.obstacles import Need, Obstacle, only

# The host does these, and the q norm, in two kernels that can only be replaced together.
BUNDLE = frozenset({Fusion.ROPE_STORE, Fusion.DECODE_QUERY, Fusion.INDEXER})
# These work in the host's own forward pass. All others rest on ours, which replaces it.
_STANDALONE = AFTER_ATTENTION | {Fusion.INPUT_NORM_QUANT, Fusion.CONCAT_K, Fusion.O_PROJ}
# Other GPUs lay the indexer's cache out differently, or quantise the query.
_ARCHITECTURES = ("sm90",)
_BACKENDS = {"FLASHMLA_SPARSE": CacheLayout.DS_MLA, "FLASH_ATTN_MLA_SPARSE": CacheLayout.PLAIN}


def needs(mla: Mla) -> tuple[Need, ...]:
    """Our forward pass goes in only with every fusion of BUNDLE that the layer has a use for."""
    bases = [Fusion.ROPE_STORE, Fusion.DECODE_QUERY, *([Fusion.INDEXER] if mla.indexer else [])]
    return tuple(Need(base, frozenset(Fusion) - _STANDALONE) for base in bases)


def obstacles(
    index: int, mla: Mla, dtype: str, architecture: str, backend: str, *, context_parallel: bool
) -> Iterator[Obstacle]:
    """What stands down in layer `index`."""
    layout = mla.cache.layout
    unverified = {
        f"on {architecture}": architecture not in _ARCHITECTURES,
        f"with {backend} and the {layout} cache layout": _BACKENDS.get(backend) != layout,
        f"in {dtype}": dtype != "bfloat16",
    }
    for where, applies in unverified.items():
        if applies:
            yield Obstacle(f"vLLM's own fused kernels stay in place {where}", BUNDLE)
    if against := norm_refusal("q_lora_rank", mla.shape.q_lora_rank or 0, None):
        yield Obstacle(against, BUNDLE)
    if context_parallel:
        yield Obstacle("under context parallelism a rank has only some rows", ATTENTION)
    if index == 0:
        yield only(Fusion.INPUT_NORM_QUANT, "vLLM fuses the first layer's norm with the embedding")
