"""The hook for `sparse_attention`, in the place of the sparse back end's `forward_extend`.

A prefill graph breaks around that call, so the hook sees each batch as it is, without padding.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any

from torch import Tensor

from mlafuse import ops
from mlafuse.formats import CacheLayout
from mlafuse.fusions.prefill import limits
from mlafuse.hosts.sglang.blocks.decode import selects_slots
from mlafuse.prove.edits import Edits

_UNDERSTOOD = frozenset({"q_rope", "k_rope", "topk_indices"})


def _takes(backend: Any, batch: Any, tokens: int, options: dict[str, Any]) -> bool:
    """With an FP8 pool, some kernels have the top-k give places in a copy of it, and not slots."""
    mode, metadata = batch.forward_mode, backend.forward_metadata
    return (
        mode.is_extend_without_speculative()
        and {name for name, value in options.items() if value is not None} == _UNDERSTOOD
        and len(options["topk_indices"]) == len(metadata.dsa_cache_seqlens_int32) == tokens
        and options["topk_indices"].shape[1] <= limits.MAX_SELECTION
        and limits.takes(
            tokens=tokens, requests=len(metadata.cu_seqlens_q) - 1, longest=metadata.max_seq_len_q
        )
        and backend.token_to_kv_pool.size + backend.token_to_kv_pool.page_size <= limits.MAX_SLOTS
        and not backend.use_mha
        and selects_slots(backend, backend.dsa_prefill_impl)
        and backend.get_topk_transform_method(mode).name == "PAGED"
    )


def _forward_extend(
    backend: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layer: Any,
    forward_batch: Any,
    save_kv_cache: bool = True,
    **options: Any,
) -> Tensor:
    """`layer` is the RadixAttention. Our prologue has stored the keys, and so asks for no store."""
    layout, metadata = getattr(layer, "mlafuse_prefills", None), backend.forward_metadata
    if not layout or save_kv_cache or not _takes(backend, forward_batch, len(q), options):
        host = type(backend).forward_extend
        return host(backend, q, k, v, layer, forward_batch, save_kv_cache, **options)
    counts_all = backend.dsa_prefill_impl == "flashmla_kv"
    return ops.sparse_attention(
        q,
        options["q_rope"],
        backend.token_to_kv_pool.get_key_buffer(layer.layer_id),
        selection=options["topk_indices"],
        starts=metadata.cu_seqlens_q,
        lengths=None if counts_all else metadata.dsa_cache_seqlens_int32,
        layout=layout,
        softmax_scale=layer.scaling,
    )


def fuse_backends(backends: Iterable[Any], edits: Edits) -> None:
    """Have these back ends look for the layers that `fuse_prefill` has marked."""
    for backend in backends:
        edits.set(backend, forward_extend=partial(_forward_extend, backend))


def fuse_prefill(layer: Any, layout: CacheLayout, edits: Edits) -> None:
    """Send a sparse layer's large batches through `sparse_attention`."""
    edits.set(layer.attn_mqa, mlafuse_prefills=layout)
