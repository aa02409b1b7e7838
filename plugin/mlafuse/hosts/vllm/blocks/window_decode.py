"""The hooks for DeepSeek-V4's `window_attention` and `grouped_output`.

Attention runs in the place of FlashMLA's decode call, on the very lists and tables that vLLM
refreshes before each replay of a graph. A batch's prompts stay with the host.
"""

from functools import partial
from typing import Any

from torch import Tensor

from mlafuse import ops
from mlafuse.formats import Activation
from mlafuse.fusions.grouped_output import limits as output_limits
from mlafuse.fusions.window_attention.limits import MAX_TOKENS
from mlafuse.hosts.vllm.blocks import o_proj
from mlafuse.hosts.vllm.blocks.linears import kernel_of
from mlafuse.prove.edits import Edits


def takes(attention: Any, tokens: int) -> bool:
    """Whether our kernel attends for so many decoding tokens."""
    return "_forward_decode" in vars(attention) and tokens <= MAX_TOKENS


def _pooled_rows(attention: Any, cache: Tensor, window: Any, pooled: Any) -> ops.CacheRows:
    tokens = window.num_decode_tokens
    if attention.indexer is None:
        slots = pooled.c128a_global_decode_topk_indices[:, 0]
        return ops.CacheRows(cache, slots, lengths=pooled.c128a_decode_topk_lens)
    return ops.CacheRows(
        cache,
        attention.topk_indices_buffer[:tokens],
        valid=window.is_valid_token[:tokens],
        table=pooled.block_table[: window.num_decodes],
        owners=window.token_to_req_indices[:tokens],
    )


def _forward_decode(attention: Any, /, **call: Any) -> None:
    window, tokens, heads = call["swa_metadata"], len(call["q"]), attention.n_local_heads
    if not takes(attention, tokens):
        return type(attention)._forward_decode(attention, **call)
    pooled = None
    if not call["swa_only"]:
        pooled = _pooled_rows(attention, call["kv_cache"], window, call["attn_metadata"])
    ops.window_attention(
        call["q"][:, :heads],
        ops.CacheRows(
            attention.swa_cache_layer.kv_cache,
            window.decode_swa_indices[:, 0],
            lengths=window.decode_swa_lens,
        ),
        pooled,
        sinks=attention.attn_sink[:heads],
        softmax_scale=attention.scale,
        out=call["output"][:, :heads],
        settled=True,
        overlap_next=not window.num_prefills and o_proj.takes(attention, tokens),
    )


def _o_proj(attention: Any, heads: Tensor, positions: Tensor) -> Tensor:
    if len(heads) > output_limits.MAX_TOKENS:
        return type(attention)._o_proj(attention, heads, positions)
    held = kernel_of(attention.wo_a)._get_layer_params(attention.wo_a)
    grouped = ops.grouped_output(
        heads,
        held.weight,
        held.block_scale,
        positions=positions,
        cos_sin=attention.rotary_emb.cos_sin_cache,
        settled=True,
        overlap_next=True,
    )
    return attention.wo_b(grouped)


def fuse_attention(attention: Any, edits: Edits) -> None:
    """Send small decode batches through `window_attention`."""
    edits.set(attention, _forward_decode=partial(_forward_decode, attention))


def fuse_output(attention: Any, wo_b_form: Activation, edits: Edits) -> None:
    """Send small batches through `grouped_output` and `linear`. The all-reduce stays vLLM's."""
    edits.set(attention, _o_proj=partial(_o_proj, attention))
    o_proj.fuse_o_proj(
        attention.wo_b, wo_b_form, attention=attention, found_by=attention.prefix, edits=edits
    )
