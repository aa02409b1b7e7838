"""The attention of DeepSeek-V3.2 and GLM-5, which has no MLA wrapper, as facts for the guards."""

from collections.abc import Iterator
from typing import Any

from mlafuse.formats import MlaShape
from mlafuse.fusions import Fusion
from mlafuse.hosts.vllm import foreign
from mlafuse.hosts.vllm.blocks.linears import describe_projection, raw_weights_refusal
from mlafuse.hosts.vllm.platform import current_gpu
from mlafuse.hosts.vllm.rules import sparse as sparse_rules
from mlafuse.hosts.vllm.rules.launch import cache_of
from mlafuse.model.layer import Indexer, Mla
from mlafuse.model.obstacles import Obstacle, only

# By name, because importing the package would load the whole model's code into every engine.
_PACKAGE = "vllm.models.deepseek_v32."
# These hand the input norm's output to the projections, and read no more of it than its shape.
_READERS = {"DeepseekV32DecoderLayer", "DeepseekV32Attention", "DeepseekV32MLAAttention"}
# Our forward pass does what these do.
_REPLACED = {
    "DeepseekV32Attention",
    "DeepseekV32Indexer",
    "DeepseekV32IndexerCache",
    "LayerNorm",
}


def attention_of(decoder: Any) -> Any:
    """The layer's attention, if it is of the sparse models' kind."""
    ancestors = type(decoder.self_attn).__mro__
    is_sparse = any(ancestor.__module__.startswith(_PACKAGE) for ancestor in ancestors)
    return decoder.self_attn if is_sparse else None


def describe_mla(attention: Any) -> Mla:
    """The attention, with its indexer unless it reuses an earlier layer's selection."""
    shape = MlaShape(*(getattr(attention, field) for field in MlaShape.__dataclass_fields__))
    built, indexer = attention.indexer, None
    if built is not None:
        indexer = Indexer(built.n_head, built.head_dim, describe_projection("wq_b", built.wq_b))
    q_b_proj = describe_projection("q_b_proj", attention.q_b_proj)
    o_proj = describe_projection("o_proj", attention.o_proj)
    return Mla(shape, cache_of(attention.kv_cache_dtype), q_b_proj, indexer, o_proj, sparse=True)


def obstacles(decoder: Any, index: int, mla: Mla, dtype: str) -> Iterator[Obstacle]:
    """What rules fusions out in one layer."""
    attention, bundle = decoder.self_attn, sparse_rules.BUNDLE
    for name in (type(module).__name__ for module in (decoder, attention)):
        if name not in _READERS:
            yield Obstacle(f"{name} is not a class that mlafuse hooks")
    yield from foreign.taken(frozenset(Fusion), attention, "_sparse_indexer_and_attn")
    backend = attention.attn_backend.get_name()
    yield from sparse_rules.obstacles(
        index,
        mla,
        dtype=dtype,
        architecture=current_gpu().architecture,
        backend=backend,
        context_parallel=attention.impl.dcp_world_size > 1,
    )
    indexer = attention.indexer
    parts = () if indexer is None else (indexer, indexer.k_cache, indexer.k_norm)
    for name in (type(part).__name__ for part in (attention, *parts)):
        if name not in _REPLACED:
            yield Obstacle(f"{name} is not a class that mlafuse hooks", bundle)
    if indexer is not None:
        yield from _index_projections_obstacles(indexer, attention.fused_qkv_a_proj.input_size)
    if getattr(attention, "use_sp_shardq", False):
        yield Obstacle("sparse_mla_shard_q_mode fuse_sp splits the query by token", bundle)
    if attention.topk_indices_buffer.shape[1] % 4:
        yield Obstacle("index_topk is not a multiple of 4", bundle)
    yield from foreign.taken(bundle, attention, "_forward_sparse_mqa")
    for finder in foreign.taken, foreign.overridden:
        yield from finder(frozenset({Fusion.CONCAT_K}), attention.impl, "_concat_k_nope_k_pe")


def _index_projections_obstacles(indexer: Any, hidden_size: int) -> Iterator[Obstacle]:
    sizes = {
        "wk_weights_proj": (indexer.head_dim + indexer.n_head, hidden_size),
        "wq_b": (indexer.head_dim * indexer.n_head, indexer.q_lora_rank),
    }
    for name, (rows, columns) in sizes.items():
        if reason := raw_weights_refusal(name, getattr(indexer, name), rows=rows, columns=columns):
            yield only(Fusion.INDEX_PROJECTIONS, reason)
