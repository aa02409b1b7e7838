"""The hook for `decode_attention`. It runs inside vLLM's attention op, in the back end's place.

So a KV connector's wait and save stay around it. Our kernel is given the very tables and lengths
that the back end's would be, which vLLM refreshes before each replay of a graph.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from mlafuse import ops
from mlafuse.formats import CacheLayout
from mlafuse.fusions.attention import limits
from mlafuse.hosts.vllm.blocks import o_proj
from mlafuse.prove.edits import Edits


def takes(layer: Any, metadata: Any) -> bool:
    """Whether our kernel serves this batch. All layers give the same answer."""
    if getattr(layer, "mlafuse_attends", None) is None or metadata is None:
        return False
    tokens = metadata.num_actual_tokens
    return (
        metadata.num_decode_tokens == tokens
        and limits.takes(
            tokens=tokens,
            requests=metadata.num_decodes,
            heads=layer.num_heads,
            sparse=layer.impl.is_sparse,
        )
        and metadata.causal
        and metadata.shardq is None
    )


def _context(layer: Any, metadata: Any) -> ops.Context:
    if layer.impl.is_sparse:
        tokens, first = metadata.num_actual_tokens, metadata.topk_start
        return ops.Context(
            table=metadata.block_table,
            selection=layer.impl.topk_indices_buffer[first : first + tokens],
            owners=metadata.req_id_per_token[:tokens],
        )
    decode = metadata.decode
    starts = getattr(decode, "query_start_loc", None)  # FlashMLA's requests have as many tokens.
    return ops.Context(table=decode.block_table, lengths=decode.seq_lens, starts=starts)


def attend(layer: Any, metadata: Any, *, query: Tensor, cache: Tensor, output: Tensor) -> None:
    """Attention and W_UV, from a 16-bit query. It and the output may have further padded rows."""
    layout, tokens = layer.mlafuse_attends, metadata.num_actual_tokens
    ops.decode_attention(
        query[:tokens],
        cache.view(torch.float8_e4m3fn) if layout == CacheLayout.FP8 else cache,
        _context(layer, metadata),
        layout=layout,
        scale=layer._k_scale,
        softmax_scale=layer.impl.scale,
        w_uv=layer.W_UV,
        out=output[:tokens].view(tokens, layer.num_heads, layer.v_head_dim),
        settled=True,
        overlap_next=o_proj.takes(layer, len(output)),
    )


def _forward_impl(layer: Any, /, *inputs: Any, **options: Any) -> Tensor:
    """Only our prologue makes a prepared query, and it asks for no quantised output."""
    (cache, metadata), query = inputs[3:5], options.get("mqa_q_prepared")
    if query is None or not takes(layer, metadata):
        return type(layer).forward_impl(layer, *inputs, **options)
    attend(layer, metadata, query=query, cache=cache, output=options["output"])
    return options["output"]


def fuse_attention(layer: Any, layout: CacheLayout, edits: Edits) -> None:
    """Send an attention layer's small decode batches through `decode_attention`."""
    edits.set(layer, mlafuse_attends=layout, forward_impl=partial(_forward_impl, layer))
