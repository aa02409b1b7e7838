"""The forward pass of a sparse attention layer (DeepSeek-V3.2, GLM-5).

vLLM does not compile these. Its piecewise CUDA graphs capture all of `_forward`, for a padded batch
of unknown make-up, and break only for `_attend`.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers import sparse_attn_indexer as scoring
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.attention.kv_transfer_utils import maybe_transfer_kv_layer
from vllm.models.common.ops.sequence_parallel import sp_all_gather
from vllm.utils.multi_stream_utils import maybe_execute_in_parallel
from vllm.utils.torch_utils import aux_stream

from mlafuse import ops
from mlafuse.formats import Activation, CacheLayout, Quant
from mlafuse.hosts.vllm.blocks import decode, norms, prefill
from mlafuse.hosts.vllm.blocks.projections import Input, Projections, input_of, is_small, weights_of
from mlafuse.prove.edits import Edits

# Up to here the indexer leaves most of the GPU idle, and `rope_store` needs no cuBLAS workspace.
_SIDE_BY_SIDE_TOKENS = 32


def fuse_forward(
    layer: Any,
    layout: CacheLayout,
    q_norm_quantises: bool,
    projections: Projections | None,
    edits: Edits,
) -> None:
    """Send a layer's forward pass through our ops."""
    norm = layer.q_a_layernorm
    q_norm = norm if q_norm_quantises else partial(_plain_norm, norm)
    if projections:
        edits.set(layer, forward=partial(_choose, layer, layout, projections))
    else:
        edits.set(layer, forward=partial(_forward, layer, layout, q_norm))


def _plain_norm(norm: Any, x: Tensor) -> Tensor:
    """Rounds once, as the kernel that we replace does. The module's own forward pass may not."""
    return norms.plain(x, norm.weight, norm.variance_epsilon, None)


def _choose(
    layer: Any, layout: CacheLayout, projections: Projections, positions: Tensor, hidden_states: Any
) -> Tensor:
    given, tokens = input_of(hidden_states), positions.shape[0]
    metadata = get_attention_context(layer.layer_name)[0]
    split = layer.sequence_parallel_moe or len(given.x) < tokens or _spans_ranks(layer, metadata)
    if split or not is_small(metadata, tokens):
        return _forward(layer, layout, projections.q_normed, positions, projections.normed(given))
    return _forward_small(layer, layout, projections, positions, given)


def _forward_small(
    layer: Any, layout: CacheLayout, projections: Projections, positions: Tensor, given: Input
) -> Tensor:
    x, heads = given.x, layer.num_heads
    metadata, tokens = get_attention_context(layer.layer_name)[0], len(x)
    absorbed = _absorbed_query(layer, metadata, x, tokens)
    options = _store_options(layer, layout, positions)
    prologue = partial(projections.fused, given, decode_query=absorbed[:, :heads], **options)
    indexed = None
    if not _selects(layer):
        prologue(overlap_next=decode.takes(layer, metadata))
    elif projections.index_form:
        index = _projected_index(layer, projections.index_form, like=x)
        prologue(index=index)
        indexed = index.query_out, index.weights_out
    else:
        normed = None if given.weight is None else torch.empty_like(x)
        q_latent = x.new_empty(tokens, layer.q_lora_rank)
        prologue(normed_out=normed, q_latent_out=q_latent)
        inputs = layer.indexer.wk_weights_proj(x if normed is None else normed)[0]
        indexed = _index(layer, positions, inputs, q_latent)
    output = x.new_empty(tokens, heads * layer.v_head_dim)
    _attend_alone(layer.layer_name, absorbed, indexed, None, output)
    return layer.o_proj(output)[0]


def _selects(layer: Any) -> bool:
    # The later steps of an MTP draft may reuse its first selection.
    return layer.indexer is not None and not layer.skip_topk


def _slots(layer: Any, name: str, tokens: int) -> Tensor | None:
    """Where the cache of this name takes the batch. Memory profiling has no cache."""
    slots = get_forward_context().slot_mapping.get(name)
    stores = slots is not None and get_attention_context(layer.layer_name)[0] is not None
    return slots[:tokens] if stores else None


def _store_options(layer: Any, layout: CacheLayout, positions: Tensor) -> dict[str, Any]:
    """The arguments that `rope_store` and `decode_prologue` share."""
    slots = _slots(layer, layer.layer_name, positions.shape[0])
    return {
        "positions": positions,
        "cos_sin": layer.rotary_emb.cos_sin_cache,
        "neox": False,
        "cache": None if slots is None else layer.kv_cache,
        "slots": slots,
        "layout": layout,
        "w_uk": layer.W_UK_T,
        "round_latent": False,
    }


def _forward(
    layer: Any, layout: CacheLayout, q_norm: Any, positions: Tensor, hidden_states: Any
) -> Tensor:
    tokens, heads = positions.shape[0], layer.num_heads
    widths = layer.q_lora_rank, layer.kv_lora_rank, layer.qk_rope_head_dim
    latents, index_inputs = _project(layer, hidden_states, tokens)
    q_latent, latent, rope = latents.split_with_sizes(widths, 1)
    q_latent = q_norm(q_latent)
    query = layer.q_b_proj(q_latent)[0].view(tokens, heads, layer.qk_head_dim)

    metadata = get_attention_context(layer.layer_name)[0]
    keys = latent.new_empty(latent.shape), rope.new_empty(rope.shape)

    def index() -> tuple[Tensor | None, Tensor | None]:
        if index_inputs is None:
            return None, None
        return _index(layer, positions, index_inputs, q_latent)

    def rope_store() -> Tensor:
        absorbed, norm = _absorbed_query(layer, metadata, query, tokens), layer.kv_a_layernorm
        ops.rope_store(
            query,
            latent,
            rope,
            weight=norm.weight,
            eps=norm.variance_epsilon,
            latent_out=keys[0],
            rope_out=keys[1],
            decode_query=absorbed[:, :heads],
            **_store_options(layer, layout, positions),
        )
        return absorbed

    small = tokens <= _SIDE_BY_SIDE_TOKENS and index_inputs is not None
    if small and query.is_cuda and torch.cuda.is_current_stream_capturing():
        events = torch.cuda.Event(), torch.cuda.Event()
        indexed, absorbed = maybe_execute_in_parallel(index, rope_store, *events, aux_stream())
    else:
        absorbed, indexed = rope_store(), index()
    output = query.new_empty(tokens, heads * layer.v_head_dim)
    _attend(layer, positions, query, absorbed, *keys, *indexed, output)
    return layer.o_proj(output)[0]


def _project(layer: Any, hidden_states: Any, tokens: int) -> tuple[Tensor, Tensor | None]:
    """All tokens' latents and, if this pass selects, the indexer's keys and head weights."""
    parts = [layer.fused_qkv_a_proj(hidden_states)[0]]
    if selects := _selects(layer):
        parts.append(layer.indexer.wk_weights_proj(hidden_states)[0])
    # Under sequence parallelism a rank has only its share of the tokens, up to here.
    if layer.sequence_parallel_moe or len(parts[0]) < tokens:
        gathered = sp_all_gather(torch.cat(parts, 1) if selects else parts[0])[:tokens]
        parts = gathered.split_with_sizes([part.shape[1] for part in parts], 1)
    return parts[0], parts[1] if selects else None


def _spans_ranks(layer: Any, metadata: Any) -> bool:
    """Whether ranks exchange this batch's queries."""
    return layer.dcp_manager is not None or getattr(metadata, "shardq", None) is not None


def _absorbed_query(layer: Any, metadata: Any, like: Tensor, tokens: int) -> Tensor:
    """Memory for the query of the leading tokens, which may attend to the cache directly."""
    heads = layer.num_heads
    if not layer._should_prepare_mqa_query(metadata, get_forward_context().cudagraph_runtime_mode):
        decodes = 0 if _spans_ranks(layer, metadata) else metadata.num_decode_tokens
        return like.new_empty(decodes, heads, layer.head_size)
    # FlashMLA's FP8 kernel would copy a query of few heads into zeros, a chunk at a time.
    is_ours = decode.takes(layer, metadata) or prefill.takes(layer, metadata)
    pads = getattr(metadata, "fp8_use_mixed_batch", False) and not is_ours
    if pads and not _spans_ranks(layer, metadata):
        from vllm.v1.attention.backends.mla.flashmla_sparse import fp8_mixed_batch_chunk_tokens

        if tokens <= fp8_mixed_batch_chunk_tokens(heads):
            padded = layer.impl._compute_fp8_decode_padded_heads(heads)
            return like.new_zeros(tokens, padded, layer.head_size)
    return like.new_empty(tokens, heads, layer.head_size)


def _index_options(layer: Any, tokens: int) -> dict[str, Any]:
    """The arguments that `indexer` and `decode_prologue`'s Index share."""
    indexer, rotary = layer.indexer, layer.indexer_rope_emb
    norm, slots = indexer.k_norm, _slots(layer, indexer.k_cache.prefix, tokens)
    return {
        "norm_weight": norm.weight,
        "norm_bias": norm.bias,
        "eps": norm.eps,
        "softmax_scale": indexer.softmax_scale,
        "cos_sin": rotary.cos_sin_cache,
        "neox": rotary.is_neox_style,
        "cache": None if slots is None else indexer.k_cache.kv_cache,
        "slots": slots,
        "selection": layer.topk_indices_buffer[:tokens],
    }


def _projected_index(layer: Any, form: Activation, *, like: Tensor) -> ops.Index:
    indexer, tokens = layer.indexer, len(like)
    size = tokens, indexer.n_head, indexer.head_dim
    key, weights = indexer.wk_weights_proj.weight.split_with_sizes(
        (indexer.head_dim, indexer.n_head)
    )
    return ops.Index(
        key_proj=(key, None, Quant.NONE),
        weights_proj=weights,
        query_proj=weights_of(indexer.wq_b, form),
        query_out=like.new_empty(size, dtype=torch.float8_e4m3fn),
        weights_out=like.new_empty(size[:2], dtype=torch.float32),
        **_index_options(layer, tokens),
    )


def _index(layer: Any, positions: Tensor, inputs: Tensor, q_latent: Any) -> tuple[Tensor, Tensor]:
    indexer, tokens = layer.indexer, positions.shape[0]
    key, weights = inputs.split_with_sizes((indexer.head_dim, indexer.n_head), 1)
    query = indexer.wq_b(q_latent)[0].view(tokens, indexer.n_head, indexer.head_dim)
    return ops.indexer(query, key, weights, positions=positions, **_index_options(layer, tokens))


def _select(layer: Any, query: Tensor, weights: Tensor) -> None:
    """Have the host score the stored keys and fill the cleared selection."""
    indexer = layer.indexer
    scoring.sparse_attn_indexer(
        hidden_states=query,  # for its length and device
        k_cache_prefix=indexer.k_cache.prefix,
        kv_cache=indexer.k_cache.kv_cache,
        q_quant=query,
        q_scale=None,
        k=None,
        weights=weights,
        quant_block_size=indexer.quant_block_size,
        scale_fmt=indexer.scale_fmt,
        topk_tokens=indexer.topk_tokens,
        head_dim=indexer.head_dim,
        max_model_len=indexer.max_model_len,
        total_seq_lens=indexer.max_total_seq_len,
        topk_indices_buffer=layer.topk_indices_buffer,
        skip_k_cache_insert=True,
        use_pcp=False,
        pcp_shard_decode_requests=False,
        dense_mha_metadata_layer_name=layer._dense_mha_metadata_layer_name,
        skip_topk_buffer_clear=True,
        topk_backend=indexer.indexer_op.topk_backend,
        logits_dtype=indexer.indexer_op.logits_dtype,
    )


@eager_break_during_capture
def _attend(
    layer: Any,
    positions: Tensor,
    query: Tensor,
    absorbed: Tensor,
    latent: Tensor,
    rope: Tensor,
    index_query: Tensor | None,
    index_weights: Tensor | None,
    output: Tensor,
) -> None:
    metadata = get_attention_context(layer.layer_name)[0]
    if not _spans_ranks(layer, metadata):
        selects = index_query is not None and index_weights is not None
        indexed = (index_query, index_weights) if selects else None
        _attend_alone(layer.layer_name, absorbed, indexed, (query, latent, rope), output)
        return
    # Every collective is the host's own, and so are the connector's wait and save.
    parts = query.tensor_split([layer.qk_nope_head_dim], -1)
    ready = absorbed[:, : layer.num_heads].tensor_split([layer.kv_lora_rank], -1)
    layer._sparse_indexer_and_attn(
        positions,
        query,
        *parts,
        index_query,
        None,
        index_weights,
        latent,
        rope,
        *(ready if len(absorbed) else parts),
        output,
        layer.layer_name,
    )


@maybe_transfer_kv_layer
def _attend_alone(
    layer_name: str,
    absorbed: Tensor,
    indexed: tuple[Tensor, Tensor] | None,
    by_head: tuple[Tensor, Tensor, Tensor] | None,
    output: Tensor,
) -> None:
    """Select and attend, between a KV connector's wait for this layer and its save.

    `indexed` has the indexer's query and weights. `by_head` has the query before absorption, the
    latent and the RoPE key, which a batch of decodes does without.
    """
    metadata, layer, cache, _ = get_attention_context(layer_name)
    if indexed:
        _select(layer, *indexed)
    layer.impl.record_logical_topk_ready()
    if metadata is None:
        prefill.claim_scratch(layer, output)
    if metadata is None or not metadata.num_actual_tokens:
        output.zero_()
        return
    layer.impl.prepare_for_batch(metadata)
    if decode.takes(layer, metadata):
        query = absorbed[:, : layer.num_heads]
        decode.attend(layer, metadata, query=query, cache=cache, output=output)
        return
    if by_head is None or not layer._use_sparse_mha(metadata):
        tokens = metadata.num_actual_tokens
        attended, _ = layer.impl.forward_mqa(absorbed[:tokens], cache, metadata, layer)
        layer._v_up_proj(attended[:, : layer.num_heads], output[:tokens])
        return
    # Prompts too short to need a selection attend head by head.
    (query, latent, rope), absorbed = by_head, absorbed[:, : layer.num_heads]
    if len(absorbed) > metadata.num_decode_tokens:  # a graph rotated their query into `absorbed`
        query[..., layer.qk_nope_head_dim :] = absorbed[..., layer.kv_lora_rank :]
    layer.forward_impl(
        query, latent, rope[:, None], cache, metadata, output=output, mqa_q_prepared=absorbed
    )
