"""The attention of DeepSeek-V3.2 and GLM-5, which has no MLA wrapper, as facts for the guards."""

from collections.abc import Iterator
from typing import Any

from vllm.platforms import current_platform

from mlafuse.errors import StartupError
from mlafuse.formats import MlaShape
from mlafuse.hosts.vllm import sparse
from mlafuse.hosts.vllm.linears import describe_projection
from mlafuse.plan import Mla, Obstacle, vllm_sparse
from mlafuse.plan.facts import Indexer
from mlafuse.plan.vllm import cache_of

# By name, because importing the package would load the whole model's code into every engine.
_PACKAGE = "vllm.models.deepseek_v32."
_CLASSES = {
    "DeepseekV32DecoderLayer",
    "DeepseekV32Attention",
    "DeepseekV32Indexer",
    "DeepseekV32IndexerCache",
    "LayerNorm",
}


def attention_of(decoder: Any) -> Any:
    """The layer's attention, if it is of the sparse models' kind."""
    ancestors = type(decoder.self_attn).__mro__
    is_sparse = any(each.__module__.startswith(_PACKAGE) for each in ancestors)
    return decoder.self_attn if is_sparse else None


def describe_mla(attention: Any) -> Mla:
    """The attention, with its indexer unless it reuses an earlier layer's selection."""
    shape = MlaShape(*(getattr(attention, field) for field in MlaShape.__dataclass_fields__))
    built, indexer = attention.indexer, None
    if built is not None:
        indexer = Indexer(built.n_head, built.head_dim, describe_projection("wq_b", built.wq_b))
    q_b_proj = describe_projection("q_b_proj", attention.q_b_proj)
    return Mla(shape, cache_of(attention.kv_cache_dtype), q_b_proj, indexer)


def obstacles(decoder: Any, index: int, mla: Mla, dtype: str, config: Any) -> Iterator[Obstacle]:
    """What rules fusions out in one layer."""
    attention, parallel = decoder.self_attn, config.parallel_config
    architecture = current_platform.device_name
    if current_platform.is_cuda():
        architecture = f"sm{current_platform.get_device_capability().to_int()}"
    yield from vllm_sparse.obstacles(
        index,
        mla,
        dtype,
        architecture,
        attention.attn_backend.get_name(),
        parallel.tensor_parallel_size * parallel.pipeline_parallel_size,
    )
    if config.attention_config.hisparse_config is not None:
        yield Obstacle("not verified with HiSparse")
    indexer = attention.indexer
    parts = () if indexer is None else (indexer, indexer.k_cache, indexer.k_norm)
    for name in (type(each).__name__ for each in (decoder, attention, *parts)):
        if name not in _CLASSES:
            yield Obstacle(f"{name} is not a class that mlafuse hooks")
    if attention.topk_indices_buffer.shape[1] % 4:
        yield Obstacle("index_topk is not a multiple of 4")
    try:
        sparse.check(attention)
    except StartupError as error:
        yield Obstacle(str(error))
