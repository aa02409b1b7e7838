"""The hook for DeepSeek-V4's `window_attention`, which runs in the place of FlashMLA's decode call.

Our kernel is given the very lists of slots that FlashMLA would be, which SGLang rebuilds within
each replay of a graph. The patch is on the back end's class, as speculation builds further back
ends later. It does nothing for a layer without our mark.
"""

from typing import Any

import torch
from sglang.srt.layers.attention.deepseek_v4_backend import DeepseekV4AttnBackend
from sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph.context import (
    is_in_breakable_cuda_graph,
)
from torch import Tensor

from mlafuse import ops
from mlafuse.fusions.window_attention.limits import MAX_TOKENS
from mlafuse.hosts.patching import Function, Patch, install
from mlafuse.hosts.sglang.blocks import window_output
from mlafuse.prove.edits import Edits
from mlafuse.runtime.readback import v4_cache_in


def is_decoding(batch: Any) -> bool:
    """Whether `batch` decodes or verifies drafts, either eagerly or within one whole graph."""
    if torch.compiler.is_compiling() or is_in_breakable_cuda_graph():
        return False
    return batch.forward_mode.is_decode() or batch.forward_mode.is_target_verify()


def takes(layer: Any, backend: Any, batch: Any, tokens: int) -> bool:
    """Whether our kernel attends in `layer`, which is a RadixAttention.

    Where ranks pad their batches to one size, the lists may have rows for other tokens.
    """
    if not (hasattr(layer, "mlafuse_attention") and is_decoding(batch)):
        return False
    return 0 < tokens <= MAX_TOKENS and tokens == len(
        backend.forward_metadata.core_metadata.swa_page_indices
    )


def _attend(backend: Any, layer: Any, query: Tensor, sinks: Tensor) -> Tensor:
    attention, index, pool = layer.mlafuse_attention, layer.layer_id, backend.token_to_kv_pool
    lists, ratio = backend.forward_metadata.core_metadata, attention.compress_ratio
    window = ops.CacheRows(
        v4_cache_in(pool.get_swa_key_buffer_radix(index), pool.get_swa_key_page_size()),
        lists.swa_page_indices,
        lengths=lists.swa_topk_lengths,
    )
    pooled = None
    if ratio:
        pooled = ops.CacheRows(
            v4_cache_in(pool.get_extra_key_buffer(index), pool.get_extra_key_page_size(index)),
            lists.sparse_page_indices(ratio),
            lengths=lists.sparse_topk_lengths(ratio),
        )
    out, heads = query.new_empty(query.shape), attention.n_local_heads
    ops.window_attention(
        query[:, :heads],
        window,
        pooled,
        sinks=sinks[:heads],
        softmax_scale=backend.softmax_scale,
        out=out[:, :heads],
        # An indexer's top-k writes the pooled rows' slots, and is the kernel just before ours.
        settled=attention.indexer is None,
        overlap_next=window_output.takes(attention, len(query)),
    )
    return out


def _attending(original: Function) -> Function:
    def forward_attention(
        self: Any, q: Tensor, k: Tensor, v: Tensor, layer: Any, batch: Any, *args: Any, **call: Any
    ) -> Any:
        is_stored = call.get("save_kv_cache") is False
        if is_stored and takes(layer, self, batch, tokens=q.shape[0]):
            return _attend(self, layer, q, sinks=call["attn_sink"])
        return original(self, q, k, v, layer, batch, *args, **call)

    return forward_attention


def fuse_attention(attention: Any, edits: Edits) -> None:
    """Send small decode batches through `window_attention`."""
    parameters = "self", "q", "k", "v", "layer", "forward_batch", "save_kv_cache", "attn_sink"
    install([Patch(DeepseekV4AttnBackend, "_forward_attention", parameters, _attending)])
    edits.set(attention.attn_mqa, mlafuse_attention=attention)
