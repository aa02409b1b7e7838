"""The hook for `sparse_attention`, in the place of a sparse back end's `forward_mqa`.

vLLM sends prompts that are too short to need a selection down another path, which stays its own.
"""

from typing import Any

from torch import Tensor

from mlafuse import ops
from mlafuse.formats import CacheLayout
from mlafuse.fusions.prefill import launch, limits
from mlafuse.prove.edits import Edits


def takes(layer: Any, metadata: Any) -> bool:
    """Whether our kernel serves this batch. All layers give the same answer."""
    if getattr(layer, "mlafuse_prefills", None) is None or metadata is None:
        return False
    return (
        limits.takes(
            tokens=metadata.num_actual_tokens,
            requests=metadata.num_reqs,
            longest=metadata.max_query_len,
        )
        and layer.kv_cache.shape[:2].numel() <= limits.MAX_SLOTS
        and layer.topk_indices_buffer.shape[1] <= limits.MAX_SELECTION
        and metadata.shardq is None
    )


def claim_scratch(layer: Any, output: Tensor) -> None:
    """Memory profiling skips attention. This shows it what a batch as large as `output` takes."""
    if (layout := getattr(layer, "mlafuse_prefills", None)) and len(output):
        tokens, width = len(output), layer.topk_indices_buffer.shape[1]
        attended = output.new_empty(tokens, layer.num_heads, layer.kv_lora_rank)
        launch.new_scratch(tokens=tokens, width=width, layout=layout, device=attended.device)


def _forward_mqa(
    query: Tensor | tuple[Tensor, Tensor], cache: Tensor, metadata: Any, layer: Any
) -> tuple[Tensor, Tensor | None]:
    """Where prompts have taken that other path, the query is only that of the batch's decodes."""
    impl, tokens = layer.impl, metadata.num_actual_tokens
    if isinstance(query, tuple) or len(query) != tokens or not takes(layer, metadata):
        return type(impl).forward_mqa(impl, query, cache, metadata, layer)
    requests, first = metadata.num_reqs, metadata.topk_start
    absorbed, rotated = query[:, : layer.num_heads].tensor_split([layer.kv_lora_rank], -1)
    attended = ops.sparse_attention(
        absorbed,
        rotated,
        cache,
        selection=impl.topk_indices_buffer[first : first + tokens],
        starts=metadata.query_start_loc[: requests + 1],
        table=metadata.block_table[:requests],
        layout=layer.mlafuse_prefills,
        softmax_scale=impl.scale,
    )
    return attended, None


def fuse_prefill(layer: Any, layout: CacheLayout, edits: Edits) -> None:
    """Send a sparse layer's large batches through `sparse_attention`."""
    edits.set(layer, mlafuse_prefills=layout)
    edits.set(layer.impl, forward_mqa=_forward_mqa)
