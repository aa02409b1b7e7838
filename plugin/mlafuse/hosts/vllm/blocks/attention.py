"""The hooks around attention: `rope_store` with the decode query, and `concat_k`.

How many tokens decode is known only at run time, and the query for them must not be allocated for
the whole batch. So one op does `rope_store` and then calls the host's attention op, with its
connector waits and saves, and it splits the compiled graph just where the host's would have.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.model_executor.layers.attention import mla_attention
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper
from vllm.platforms import current_platform
from vllm.utils.torch_utils import (
    LayerNameType,
    _encode_layer_name,
    _resolve_layer_name,
    direct_register_custom_op,
)

from mlafuse import ops
from mlafuse.formats import CacheLayout
from mlafuse.formats.projections import MAX_TOKENS
from mlafuse.hosts.vllm.blocks import decode
from mlafuse.hosts.vllm.blocks.norms import Normed
from mlafuse.hosts.vllm.blocks.projections import Input, Projections, input_of, is_small
from mlafuse.prove.edits import Edits
from mlafuse.runtime.registry import LIBRARY

_HOST_OP = "vllm::unified_mla_attention_with_output"
_OUR_OP = "mlafuse::vllm_attention"


@dataclass(frozen=True)
class _Prologue:
    """What the op needs beside the attention layer: modules and verdicts, never their tensors."""

    eps: float
    rotary: Any
    layout: CacheLayout
    query_dtype: torch.dtype | None  # None leaves the decode query to the host
    replicated_by: Any  # the projection, if it makes the heads of a whole context-parallel group


def _query_dtype(layer: Any, metadata: Any) -> torch.dtype | None:
    """Our attention takes 16 bits where the back end's would take FP8."""
    return layer.W_UK_T.dtype if decode.takes(layer, metadata) else layer.mlafuse.query_dtype


def _store_options(
    layer: Any, positions: Tensor, cache: Any, slots: Any, dtype: torch.dtype | None
) -> dict[str, Any]:
    """The arguments that `rope_store` and `decode_prologue` share, for a query of `dtype`."""
    prologue: _Prologue = layer.mlafuse
    # Memory profiling and graph warm-up run with no cache, slots or metadata.
    if slots is None or not cache.numel():
        cache = slots = None
    elif prologue.layout == CacheLayout.FP8:
        cache = cache.view(current_platform.fp8_dtype())
    rotary = prologue.rotary
    return {
        "positions": positions,
        "cos_sin": rotary and rotary.cos_sin_cache,
        "neox": bool(rotary and rotary.is_neox_style),
        "cache": cache,
        "slots": slots,
        "layout": prologue.layout,
        "scale": layer._k_scale,
        "query_scale": layer._q_scale if dtype and dtype.itemsize == 1 else None,
    }


def _ready_query(layer: Any, ready: Tensor, tokens: int, dtype: Any) -> Tensor:
    return ready.view(dtype).view(-1, layer.num_heads, layer.head_size)[:tokens]


def _project(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    eps: float,
    positions: Tensor,
    layer_name: LayerNameType,
    sizes: list[int],
    folds: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The query and the latents; or, for a small batch, the bytes of its finished query.

    `sizes` has those three's widths. `folds` tells the FX pass whether the norm may be ours.
    """
    metadata, layer, cache, slots = get_attention_context(_resolve_layer_name(layer_name))
    projections: Projections = layer.mlafuse_projections
    given = Input(x, residual, weight, eps)
    if is_small(metadata, x.shape[0]):
        query, latents, ready = _unset(
            x, residual, weight, eps, positions, layer_name, sizes, folds
        )
        dtype = _query_dtype(layer, metadata)
        options = _store_options(layer, positions, cache, slots, dtype)
        options["overlap_next"] = decode.takes(layer, metadata)
        decode_query = _ready_query(layer, ready, x.shape[0], dtype)
        projections.fused(given, w_uk=layer.W_UK_T, decode_query=decode_query, **options)
        return query, latents, ready
    query, latents = projections.separate(given)
    return query, latents, x.new_empty(sizes[2], dtype=torch.uint8)


def _unset(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    *widths, size = arguments[-2]
    query, latents = (x.new_empty(x.shape[0], width) for width in widths)
    return query, latents, x.new_empty(size, dtype=torch.uint8)


@eager_break_during_capture
def _attend(
    query: Tensor,
    latent: Tensor,
    rope: Tensor,
    weight: Tensor | None,
    ready: Tensor | None,
    positions: Tensor,
    output: Tensor,
    layer_name: LayerNameType,
) -> None:
    metadata, layer, cache, slots = get_attention_context(_resolve_layer_name(layer_name))
    prologue: _Prologue = layer.mlafuse
    (tokens, width), dtype = query.shape, _query_dtype(layer, metadata)
    query = query.view(tokens, width // layer.qk_head_dim, layer.qk_head_dim)
    decode_query = replicated = None
    if ready is not None and is_small(metadata, tokens):
        decode_query = _ready_query(layer, ready, tokens, dtype)
    else:
        if metadata and dtype and metadata.num_decode_tokens:
            size = min(metadata.num_decode_tokens, tokens), layer.num_heads, layer.head_size
            decode_query = query.new_empty(size, dtype=dtype)
        inputs = query, latent, rope, weight, prologue.eps
        latent, rope = latent.new_empty(latent.shape), rope.new_empty(rope.shape)
        ops.rope_store(
            *inputs,
            latent_out=latent,
            rope_out=rope,
            w_uk=None if decode_query is None else layer.W_UK_T,
            decode_query=decode_query,
            **_store_options(layer, positions, cache, slots, dtype),
        )
    if prologue.replicated_by is not None:
        replicated, query = query, prologue.replicated_by._local_view(query)
    mla_attention.unified_mla_attention_with_output(
        query,
        latent,
        rope[:, None],
        output,
        layer_name,
        q_dcp_replicated=replicated,
        mqa_q_prepared=decode_query,
    )


direct_register_custom_op(
    "vllm_attention",
    _attend,
    mutates_args=["query", "output"],
    target_lib=LIBRARY,
    dispatch_key="CompositeExplicitAutograd",
    fake_impl=lambda *_, **__: None,
)
for _name, _mutated in ("vllm_project", []), ("vllm_add_project", ["residual"]):
    direct_register_custom_op(
        _name,
        _project,
        mutates_args=_mutated,
        target_lib=LIBRARY,
        dispatch_key="CompositeExplicitAutograd",
        fake_impl=_unset,
    )


class FusedAttention(MultiHeadLatentAttentionWrapper):
    """The host's wrapper, with everything between the projections and attention in one op."""

    mlafuse_norms_latent: bool
    mlafuse_projects = False  # whether `vllm_project` does the projections
    mlafuse_folds = False

    def forward(
        self,
        positions: Tensor,
        hidden_states: Any,
        llama_4_scaling: Tensor | None = None,
        skip_o_proj: bool = False,
    ) -> Tensor:
        output = self._attention(positions, hidden_states, llama_4_scaling)
        return output if skip_o_proj else self.o_proj(output)[0]

    def _attention(self, positions: Tensor, hidden_states: Any, scaling: Tensor | None) -> Tensor:
        """A method of its own, so that its tensors are freed before o_proj allocates."""
        width, ready = self.kv_lora_rank + self.qk_rope_head_dim, None
        name = _encode_layer_name(self.mla_attn.layer_name)
        if self.mlafuse_projects:
            given, ours = input_of(hidden_states), torch.ops.mlafuse
            op = ours.vllm_project if given.residual is None else ours.vllm_add_project
            heads = self.num_heads
            sizes = [
                heads * self.qk_head_dim,
                self.q_lora_rank + width,
                2 * MAX_TOKENS * heads * width,
            ]
            query, latents, ready = op.default(*given, positions, name, sizes, self.mlafuse_folds)
            keys = latents[:, self.q_lora_rank :]
        elif self.q_lora_rank is None:
            keys, _ = self.kv_a_proj_with_mqa(hidden_states)
            query, _ = self.q_proj(hidden_states)
        else:
            latents, _ = self.fused_qkv_a_proj(hidden_states)
            q_latent, keys = latents.split_with_sizes((self.q_lora_rank, width), -1)
            query, _ = self.q_b_proj(self.q_a_layernorm(q_latent))
        if isinstance(hidden_states, Normed):
            hidden_states.release()
        if scaling is not None:  # One factor a token, so it may precede RoPE.
            query *= scaling.view(-1, 1)
        latent, rope = keys.split_with_sizes((self.kv_lora_rank, self.qk_rope_head_dim), -1)
        # An argument, since an offloader lends a layer its weights only for this call.
        weight = self.kv_a_layernorm.weight
        if not self.mlafuse_norms_latent:
            latent, weight = self.kv_a_layernorm(latent), None
        output = query.new_empty(query.shape[0], self.num_heads * self.v_head_dim)
        attend = torch.ops.mlafuse.vllm_attention.default
        attend(query, latent, rope, weight, ready, positions, output, name)
        return output


def fuse_rope_store(
    wrapper: Any, layout: CacheLayout, decode_query: bool, norms_latent: bool, edits: Edits
) -> None:
    """Send a wrapper's forward pass through our op, with the kv norm if `norms_latent`."""
    layer, norm, query_dtype = wrapper.mla_attn, wrapper.kv_a_layernorm, None
    if decode_query:
        quantised = layout != CacheLayout.PLAIN and layer.impl.supports_quant_query_input
        query_dtype = current_platform.fp8_dtype() if quantised else norm.weight.dtype
    projection = wrapper.q_proj if wrapper.q_lora_rank is None else wrapper.q_b_proj
    replicated_by = projection if wrapper.dcp_q_replicate else None
    facts = norm.variance_epsilon, wrapper.rotary_emb, layout, query_dtype, replicated_by
    edits.set(layer, mlafuse=_Prologue(*facts))
    edits.set(wrapper, mlafuse_norms_latent=norms_latent)
    edits.set_class(wrapper, FusedAttention)


def fuse_projections(wrapper: Any, projections: Projections, folds: bool, edits: Edits) -> None:
    """After `fuse_rope_store`. With `folds`, the FX pass may move the input norm in too."""
    edits.set(wrapper.mla_attn, mlafuse_projections=projections)
    edits.set(wrapper, mlafuse_projects=True, mlafuse_folds=folds)


def split_graphs_at_our_op(config: Any, edits: Edits) -> None:
    """Wherever the host's attention op would have split them."""
    splitting_ops = config.compilation_config.splitting_ops or []
    if _HOST_OP in splitting_ops and _OUR_OP not in splitting_ops:
        splitting_ops.append(_OUR_OP)
        edits.callback(splitting_ops.remove, _OUR_OP)


def fuse_concat_k(layer: Any, edits: Edits) -> None:
    """Build a layer's prefill keys with our op."""
    impl = layer.impl

    def concat(nope: Tensor, rope: Tensor) -> Tensor:
        if nope.dtype != rope.dtype or nope.element_size() != 2:  # FP8 prefill
            return type(impl)._concat_k_nope_k_pe(impl, nope, rope)
        return ops.concat_k(nope, rope.flatten(1))

    edits.set(impl, _concat_k_nope_k_pe=concat)
