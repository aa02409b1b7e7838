"""A built layer of DeepSeek-V4, as facts for the guards."""

from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import torch

from mlafuse.formats import WindowedShape
from mlafuse.fusions import Fusion
from mlafuse.hardware import Gpu
from mlafuse.hosts.sglang import backends
from mlafuse.hosts.sglang.blocks import describe_mlp, linears
from mlafuse.hosts.sglang.blocks.norms import norm_fault
from mlafuse.hosts.sglang.foreign import replaced, watched
from mlafuse.hosts.sglang.rules import windowed as rules
from mlafuse.model.layer import HyperConnections, Indexer, Layer, Projection, Windowed
from mlafuse.model.obstacles import Obstacle, Trait, by_trait, only
from mlafuse.runtime.checks import name_of

_WINDOW = 128  # SGLang's back end has this size built in, whatever the config says.
_PROLOGUE = (
    *("forward", "_forward_prepare", "_forward_prepare_multi_stream", "_normalize_q_lora"),
    *("_compute_q_a", "_compute_q_b", "_compute_kv_to_cache"),
)
# What else reads the input norm, in 16 bits: its name in a plan, and its path within attention.
_SIDES = {
    "compressor.fused_wkv_wgate": "compressor.wkv_gate",
    "indexer.compressor.fused_wkv_wgate": "indexer.compressor.wkv_gate",
    "indexer.weights_proj": "indexer.weights_proj",
}
_IN_TWO_PARTS = "wq_a and wkv are not one projection"


def is_windowed(decoder: Any, gpu: Gpu) -> bool:
    """Whether `decoder` is a layer that we hook. DeepSeek-V4.1's are of the same classes."""
    attention = decoder.self_attn
    return (
        (type(decoder).__name__, type(attention).__name__) == (rules.DECODER, rules.ATTENTION)
        and gpu.architecture == rules.ARCHITECTURE
        and not (attention.is_dsv41 or decoder.hc_pre_from_prev_sublayer)
    )


def _named(attention: Any, *names: str) -> dict[str, Any]:
    return {name: attrgetter(name)(attention) for name in names}


def _latent_linears(attention: Any) -> dict[str, Any]:
    if attention.fuse_wqa_wkv:
        return {"fused_wqa_wkv": attention.wqkv_a}
    return _named(attention, "wq_a", "wkv")


def _side_linears(attention: Any) -> dict[str, Any]:
    count = 3 if attention.indexer else 1 if attention.compressor else 0
    return {name: attrgetter(_SIDES[name])(attention) for name in list(_SIDES)[:count]}


def query_linears(attention: Any) -> dict[str, Any]:
    """The projections that read the q norm."""
    return _named(attention, "wq_b", *["indexer.wq_b"] * bool(attention.indexer))


def scopes_of(decoder: Any) -> set[str]:
    """The scopes of the seams that this layer goes through."""
    attention = decoder.self_attn
    used = _latent_linears(attention) | query_linears(attention) | _named(attention, "wo_a", "wo_b")
    return {rules.ATTENTION}.union(
        describe_mlp.scopes_of(decoder), *map(linears.scopes_of, used.values())
    )


def describe_layer(decoder: Any, index: int, dtype: torch.dtype) -> Layer:
    """One decoder layer for which `is_windowed` holds."""
    attention = decoder.self_attn
    readers = _latent_linears(attention) | _side_linears(attention)
    mlp, after_attention = describe_mlp.describe(decoder, decoder.hidden_size, dtype)
    return Layer(
        index=index,
        hidden_size=decoder.hidden_size,
        dtype=name_of(dtype),
        inputs=tuple(linears.describe_projection(*named, dtype) for named in readers.items()),
        windowed=_windowed(attention, dtype),
        hyper=HyperConnections(decoder.hc_mult, sinkhorn_iterations=decoder.hc_sinkhorn_iters),
        obstacles=(*_obstacles(decoder, dtype), *after_attention),
        mlp=mlp,
    )


def runner_faults(runner: Any) -> Iterator[Obstacle]:
    """What the back end and the pool of a runner with such layers rule out."""
    for backend in backends.instances(runner):
        if (name := type(backend).__name__) != "DeepseekV4AttnBackend":
            yield by_trait(f"{name} is not a back end that mlafuse hooks", Trait.USES_SLOTS)
        elif rival := replaced(backend, "forward", "_forward_attention"):
            yield only(Fusion.WINDOW_ATTENTION, rival)
    pool = runner.token_to_kv_pool
    if not _has_plain_pages(pool):
        reason = f"this {type(pool).__name__} does not hold {rules.CACHE.layout} pages"
        yield by_trait(reason, Trait.USES_SLOTS)


def _has_plain_pages(pool: Any) -> bool:
    if type(pool).__name__ != "DeepSeekV4TokenToKVPool" or pool.uniform_fp8:
        return False
    pooled = (item.compress_kv_pool for item in pool.layer_mapping if item)
    layouts = {part.kv_layout.name for part in (pool, *pooled) if part is not None}
    return pool.request_window is None and layouts == {"V4"}


def _outputs(linear: Any) -> int:
    return getattr(linear, "base_layer", linear).output_size  # LoRA wraps it.


def _windowed(attention: Any, dtype: torch.dtype) -> Windowed:
    def projection(name: str) -> Projection:
        return linears.describe_projection(name, attrgetter(name)(attention), dtype)

    indexer = attention.indexer
    return Windowed(
        shape=WindowedShape(
            num_heads=attention.n_local_heads,
            q_lora_rank=attention.q_lora_rank,
            head_dim=attention.head_dim,
            qk_rope_head_dim=attention.qk_rope_head_dim,
            sliding_window=_WINDOW,
            compress_ratio=attention.compress_ratio or 1,
            o_groups=attention.n_local_groups,
            o_lora_rank=attention.o_lora_rank,
        ),
        cache=rules.CACHE,
        wq_b=projection("wq_b"),
        wo_a=projection("wo_a"),
        wo_b=projection("wo_b"),
        side_widths=tuple(map(_outputs, _side_linears(attention).values())),
        indexer=indexer and Indexer(indexer.n_heads, indexer.head_dim, projection("indexer.wq_b")),
        selected=indexer.index_topk if indexer else 0,
    )


def _obstacles(decoder: Any, dtype: torch.dtype) -> Iterator[Obstacle]:
    attention = decoder.self_attn
    if not attention.wo_a_fp8:
        yield rules.WIDENED_WO_A
    faults = {
        Fusion.HYPER_CONNECTION: _boundary_faults(decoder, dtype),
        Fusion.WINDOW_PROJECTIONS: _prologue_faults(attention, dtype),
        Fusion.GROUPED_OUTPUT: _output_faults(attention),
        # Code that we did not write may take quantised input for a tensor.
        Fusion.INPUT_NORM_QUANT: [
            linears.wrapped(attention.wqkv_a) if attention.fuse_wqa_wkv else _IN_TWO_PARTS,
            replaced(attention, *_PROLOGUE),
        ],
        Fusion.Q_NORM_QUANT: map(linears.wrapped, query_linears(attention).values()),
    }
    for fusion, reasons in faults.items():
        if reason := next(filter(None, reasons), None):
            yield only(fusion, reason)


def _boundary_faults(decoder: Any, dtype: torch.dtype) -> Iterator[str | None]:
    if not (decoder.boundary_mhc_fusions and decoder.use_fused_mhc_post_pre):
        yield "SGLang's own fused boundary, which ours replaces, is switched off"
    yield norm_fault(decoder.input_layernorm, "input", dtype)
    yield norm_fault(decoder.post_attention_layernorm, "post-attention", dtype)


def _prologue_faults(attention: Any, dtype: torch.dtype) -> Iterator[str | None]:
    if not attention.fuse_wqa_wkv:
        yield _IN_TWO_PARTS
        return
    if not attention.q_head_norm:
        yield "the query's heads have no norm"
    hidden, rank = attention.hidden_size, attention.q_lora_rank
    latents, queries = rank + attention.head_dim, attention.n_local_heads * attention.head_dim
    yield linears.raw_weights_refusal("wqkv_a", attention.wqkv_a, rows=latents, columns=hidden)
    yield linears.raw_weights_refusal("wq_b", attention.wq_b, rows=queries, columns=rank)
    for name, side in _side_linears(attention).items():
        yield linears.raw_weights_refusal(name, side, rows=_outputs(side), columns=hidden)
    yield norm_fault(attention.q_norm, "q", dtype) or norm_fault(attention.kv_norm, "kv", dtype)
    yield watched(attention) or replaced(attention, *_PROLOGUE)
    if attention.compressor:
        yield replaced(attention.compressor, "_compute_wkv_gate")
    if indexer := attention.indexer:
        yield replaced(indexer, "compute_weights")
        yield replaced(indexer.compressor, "_compute_wkv_gate")


def _output_faults(attention: Any) -> Iterator[str | None]:
    groups, hidden = attention.n_local_groups, attention.hidden_size
    inputs = attention.n_local_heads * attention.head_dim // groups
    grouped = groups * attention.o_lora_rank
    yield linears.raw_weights_refusal("wo_a", attention.wo_a, rows=grouped, columns=inputs)
    yield linears.raw_weights_refusal("wo_b", attention.wo_b, rows=hidden, columns=grouped)
    yield replaced(attention, "_project_wo_a", "_project_wo_b")
