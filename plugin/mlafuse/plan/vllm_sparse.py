"""Where vLLM's sparse attention layers are fused, for the adapter and the prediction alike."""

from collections.abc import Iterator

from mlafuse.formats import CacheLayout
from mlafuse.formats.shape import norm_refusal
from mlafuse.plan.facts import Mla, Obstacle
from mlafuse.settings import Fusion

# The host does these, and the q norm, in two kernels that can only be replaced together.
BUNDLE = frozenset({Fusion.ROPE_STORE, Fusion.DECODE_QUERY, Fusion.INDEXER})
# Other GPUs lay the indexer's cache out differently, or quantise the query.
_ARCHITECTURES = ("sm90",)
_BACKENDS = {"FLASHMLA_SPARSE": CacheLayout.DS_MLA, "FLASH_ATTN_MLA_SPARSE": CacheLayout.PLAIN}
# To be removed once test_sparse_engine_gpu.py has passed. Tests and benchmarks empty it.
UNPROVEN: tuple[Obstacle, ...] = (Obstacle("sparse attention is not verified in an engine"),)


def obstacles(
    index: int, mla: Mla, dtype: str, architecture: str, backend: str, ranks: int
) -> Iterator[Obstacle]:
    """What stands down in layer `index`. `ranks` counts tensor- and pipeline-parallel ones."""
    layout = mla.cache.layout
    unverified = {
        f"on {architecture}": architecture not in _ARCHITECTURES,
        f"with {backend} and the {layout} cache layout": _BACKENDS.get(backend) != layout,
        f"in {dtype}": dtype != "bfloat16",
        "with tensor or pipeline parallelism": ranks > 1,
    }
    for where, applies in unverified.items():
        if applies:
            yield Obstacle(f"sparse attention is not verified {where}")
    if against := norm_refusal("q_lora_rank", mla.shape.q_lora_rank or 0, None):
        yield Obstacle(against)
    yield from UNPROVEN
    if index == 0:
        reason = "vLLM fuses the first layer's norm with the embedding"
        yield Obstacle(reason, frozenset({Fusion.INPUT_NORM_QUANT}))
