"""The hook for `decode_attention`, which runs in the place of a back end's kernel and of W_UV.

Our kernel is given the very tables and lengths that the back end's would be, which SGLang refreshes
before each replay of a graph. It reads the pool itself, and so needs no 16-bit copy of an FP8 one.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.model_executor.forward_context import get_attn_backend, get_token_to_kv_pool
from torch import Tensor

from mlafuse import ops
from mlafuse.fusions.attention import limits
from mlafuse.hosts.sglang.blocks import o_proj
from mlafuse.prove.edits import Edits

_Rows = tuple[ops.Context, int] | None  # with the size of a page; None leaves the batch to SGLang
# These attend to the selected slots, and to nothing else.
_SPARSE_KERNELS = ("fa3", "flashmla_kv", "flashmla_sparse")


def _fa3(backend: Any, batch: Any, tokens: int, selection: Tensor | None) -> _Rows:
    metadata = backend.forward_metadata
    context = ops.Context(metadata.page_table, metadata.cache_seqlens_int32, metadata.cu_seqlens_q)
    return context, backend.page_size


def _flashmla(backend: Any, batch: Any, tokens: int, selection: Tensor | None) -> _Rows:
    """Only our subclass keeps the lengths, and a draft's back end may not be one."""
    lengths = backend.decode_lengths(batch) if hasattr(backend, "decode_lengths") else None
    if lengths is None or len(lengths) != tokens:
        return None
    table = backend.forward_metadata.block_kv_indices[:tokens]
    return ops.Context(table, lengths), backend.page_size


def selects_slots(backend: Any, kernel: str) -> bool:
    """Whether the sparse back end's fused top-k turns positions into slots for this kernel."""
    return backend.use_fused_topk and backend.dsa_index_kpool == 1 and kernel in _SPARSE_KERNELS


def _dsa(backend: Any, batch: Any, tokens: int, selection: Tensor | None) -> _Rows:
    kernel, lengths = backend.dsa_decode_impl, backend.forward_metadata.dsa_cache_seqlens_int32
    whole = selection is not None and len(selection) == len(lengths) == tokens
    if not (whole and selects_slots(backend, kernel)):
        return None
    return ops.Context(selection=selection, lengths=None if kernel == "flashmla_kv" else lengths), 1


# By the name of the back end's class. A draft's may be of another kind than its runner's.
_READERS: dict[str, Callable[[Any, Any, int, Tensor | None], _Rows]] = {
    "FlashAttentionBackend": _fa3,
    "FlashMLABackend": _flashmla,
    "DeepseekSparseAttnBackend": _dsa,
}


def rows_of(layer: Any, batch: Any, *, tokens: int, selection: Tensor | None) -> _Rows:
    """What the batch attends to, if our kernel serves it."""
    mode = batch.forward_mode
    if not (
        layer.mlafuse_attends
        and (mode.is_decode() or mode.is_target_verify())
        and limits.takes(
            tokens=tokens,
            requests=batch.batch_size,
            heads=layer.num_local_heads,
            sparse=layer.use_dsa,
        )
    ):
        return None
    backend = get_attn_backend().resolve(mode)
    read = _READERS.get(type(backend).__name__)
    return read(backend, batch, tokens, selection) if read else None


def attend(layer: Any, query: Tensor, context: ops.Context, page_size: int) -> Tensor:
    """Attention and W_UV, from a whole 16-bit query."""
    keys = get_token_to_kv_pool().get_key_buffer(layer.layer_id)
    out = query.new_empty(len(query), layer.num_local_heads, layer.v_head_dim)
    ops.decode_attention(
        query,
        keys.view(-1, page_size, keys.shape[-1]),
        context,
        layout=layer.mlafuse_layout,
        softmax_scale=layer.attn_mqa.scaling,
        w_uv=layer.w_vc,
        out=out,
        settled=True,
        overlap_next=o_proj.takes(layer.o_proj, len(query)),
    )
    return out.flatten(1)


def fuse_attention(layer: Any, edits: Edits) -> None:
    """After `fuse_rope_store`, whose class calls the functions above."""
    edits.set(layer, mlafuse_attends=True)
