"""A built layer of DeepSeek-V4, as facts for the guards."""

from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import torch

from mlafuse.formats import WindowedShape
from mlafuse.fusions import Fusion
from mlafuse.hosts.vllm import foreign
from mlafuse.hosts.vllm.blocks import describe_mlp, linears, norms
from mlafuse.hosts.vllm.rules import windowed as rules
from mlafuse.model.layer import HyperConnections, Indexer, Layer, Windowed
from mlafuse.model.obstacles import Obstacle, only
from mlafuse.runtime.checks import name_of

_PROLOGUE = (
    *("_run_parallel_input_projections", "_fused_wqa_wkv_gemm", "_split_qkv_and_norm"),
    *("_prepare_and_attn", "_wq_b_proj", "_fused_qnorm_rope_kv_insert"),
)


def is_windowed(module: Any) -> bool:
    """Whether `module` is a decoder layer of the classes that we hook."""
    kinds = type(module), type(getattr(module, "attn", None))
    found = [(kind.__module__.rpartition(".")[0], kind.__name__) for kind in kinds]
    return found == [(rules.PACKAGE, rules.DECODER), (rules.PACKAGE, rules.ATTENTION)]


def side_linears(attention: Any) -> dict[str, Any]:
    """The 16-bit projections that read the input norm."""
    count = 3 if attention.indexer else 1 if attention.compressor else 0
    return {name: attrgetter(name)(attention) for name in rules.SIDE_PROJECTIONS[:count]}


def query_linears(attention: Any) -> dict[str, Any]:
    """The projections that read the q norm."""
    indexer = attention.indexer
    return {"wq_b": attention.wq_b} | ({"indexer.wq_b": indexer.wq_b} if indexer else {})


def describe_layer(decoder: Any, index: int, dtype: torch.dtype) -> Layer:
    """One decoder layer for which `is_windowed` holds."""
    attention = decoder.attn
    readers = {"fused_wqa_wkv": attention.fused_wqa_wkv} | side_linears(attention)
    mlp, after_attention = describe_mlp.describe(decoder, decoder.hidden_size)
    return Layer(
        index=index,
        hidden_size=decoder.hidden_size,
        dtype=name_of(dtype),
        inputs=tuple(linears.describe_projection(*named) for named in readers.items()),
        windowed=_windowed(attention),
        hyper=HyperConnections(decoder.hc_mult, sinkhorn_iterations=decoder.hc_sinkhorn_iters),
        mlp=mlp,
        obstacles=(*_obstacles(decoder), *after_attention),
    )


def _outputs(linear: Any) -> int:
    return linears.size_of(getattr(linear, "base_layer", linear))[0]  # LoRA wraps it.


def _windowed(attention: Any) -> Windowed:
    def projection(name: str) -> Any:
        return linears.describe_projection(name, attrgetter(name)(attention))

    indexer = attention.indexer
    return Windowed(
        shape=WindowedShape(
            num_heads=attention.n_local_heads,
            q_lora_rank=attention.q_lora_rank,
            head_dim=attention.head_dim,
            qk_rope_head_dim=attention.rope_head_dim,
            sliding_window=attention.window_size,
            compress_ratio=attention.compress_ratio,
            o_groups=attention.n_local_groups,
            o_lora_rank=attention.o_lora_rank,
        ),
        cache=rules.cache_of(attention.kv_cache_dtype),
        wq_b=projection("wq_b"),
        wo_a=projection("wo_a"),
        wo_b=projection("wo_b"),
        side_widths=tuple(map(_outputs, side_linears(attention).values())),
        indexer=indexer and Indexer(indexer.n_head, indexer.head_dim, projection("indexer.wq_b")),
        selected=indexer.topk_tokens if indexer else 0,
    )


def _obstacles(decoder: Any) -> Iterator[Obstacle]:
    attention = decoder.attn
    faults = {
        Fusion.WINDOW_PROJECTIONS: _prologue_faults(attention),
        Fusion.WINDOW_ATTENTION: [foreign.hooked(attention, "forward_mqa", "_forward_decode")],
        Fusion.GROUPED_OUTPUT: _output_faults(attention),
        # Code that we do not know might change the norm's output in place, before its readers.
        Fusion.INPUT_NORM_QUANT: [
            foreign.hooked(attention, *_PROLOGUE) or linears.wrapped(attention.fused_wqa_wkv)
        ],
    }
    for fusion, reasons in faults.items():
        if reason := next(filter(None, reasons), None):
            yield only(fusion, reason)


def _prologue_faults(attention: Any) -> Iterator[str | None]:
    indexer, hidden, rank = attention.indexer, attention.hidden_size, attention.q_lora_rank
    sizes = {
        "fused_wqa_wkv": (rank + attention.head_dim, hidden),
        "wq_b": (attention.n_local_heads * attention.head_dim, rank),
    }
    sizes |= {name: (_outputs(side), hidden) for name, side in side_linears(attention).items()}
    if indexer:
        sizes["indexer.wq_b"] = indexer.n_head * indexer.head_dim, rank
        yield foreign.hooked(indexer, "_wq_b_proj", "_q_rope_quant")
        yield "the indexer's cache is in MXFP4" if indexer.use_fp4_kv else None
    for name, size in sizes.items():
        yield linears.raw_weights_refusal(name, attrgetter(name)(attention), *size)
    if not (norms.is_plain(attention.q_norm) and norms.is_plain(attention.kv_norm)):
        yield "a latent's norm is not a plain RMSNorm"
    yield foreign.hooked(attention, *_PROLOGUE)


def _output_faults(attention: Any) -> Iterator[str | None]:
    groups = attention.n_local_groups
    inputs = attention.n_local_heads * attention.head_dim // groups
    grouped = groups * attention.o_lora_rank
    yield linears.raw_weights_refusal("wo_a", attention.wo_a, grouped, inputs)
    yield linears.raw_weights_refusal("wo_b", attention.wo_b, attention.hidden_size, grouped)
    yield foreign.hooked(attention, "_o_proj") or foreign.hooked(attention.wo_a, "grouped_forward")
