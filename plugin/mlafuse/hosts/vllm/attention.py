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
from mlafuse.hosts import patching
from mlafuse.hosts.vllm.norms import Normed
from mlafuse.ops.registry import LIBRARY, shortcut

_HOST_OP = "vllm::unified_mla_attention_with_output"
_OUR_OP = "mlafuse::vllm_attention"


def check_rope_store() -> None:
    """Raise StartupError unless the host's attention op is one that we can call."""
    leading = "q", "kv_c_normed", "k_pe", "output", "layer_name"
    op = {"unified_mla_attention_with_output": (*leading, "q_dcp_replicated", "mqa_q_prepared")}
    patching.check_seams({mla_attention: op})


@dataclass(frozen=True)
class _Prologue:
    """What the op needs beside the attention layer: modules and verdicts, never their tensors."""

    eps: float
    rotary: Any
    layout: CacheLayout
    query_dtype: torch.dtype | None  # None leaves the decode query to the host
    replicated_by: Any  # the projection, if it makes the heads of a whole context-parallel group


@eager_break_during_capture
def _attend(
    query: Tensor,
    latent: Tensor,
    rope: Tensor,
    weight: Tensor | None,
    positions: Tensor,
    output: Tensor,
    layer_name: LayerNameType,
) -> None:
    metadata, layer, cache, slots = get_attention_context(_resolve_layer_name(layer_name))
    prologue: _Prologue = layer.mlafuse
    (tokens, width), rotary = query.shape, prologue.rotary
    query = query.view(tokens, width // layer.qk_head_dim, layer.qk_head_dim)
    # Memory profiling and graph warm-up run with no cache, slots or metadata.
    if slots is None or not cache.numel():
        cache = slots = None
    elif prologue.layout == CacheLayout.FP8:
        cache = cache.view(current_platform.fp8_dtype())
    decodes = min(metadata.num_decode_tokens, tokens) if metadata and prologue.query_dtype else 0
    decode_query = None
    if decodes:
        size = decodes, layer.num_heads, layer.head_size
        decode_query = query.new_empty(size, dtype=prologue.query_dtype)
    latent_out, rope_out = latent.new_empty(latent.shape), rope.new_empty(rope.shape)
    ops.rope_store(
        query,
        latent,
        rope,
        weight,
        prologue.eps,
        positions=positions,
        cos_sin=rotary and rotary.cos_sin_cache,
        neox=bool(rotary and rotary.is_neox_style),
        cache=cache,
        slots=slots,
        layout=prologue.layout,
        scale=layer._k_scale,
        latent_out=latent_out,
        rope_out=rope_out,
        w_uk=layer.W_UK_T if decodes else None,
        decode_query=decode_query,
        query_scale=None if prologue.query_dtype == query.dtype else layer._q_scale,
    )
    replicated = None
    if prologue.replicated_by is not None:
        replicated, query = query, prologue.replicated_by._local_view(query)
    mla_attention.unified_mla_attention_with_output(
        *(query, latent_out, rope_out[:, None], output, layer_name),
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
shortcut("vllm_attention", _attend)


class FusedAttention(MultiHeadLatentAttentionWrapper):
    """The host's wrapper, with everything between the projections and attention in one op."""

    mlafuse_norms_latent: bool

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
        width = self.kv_lora_rank + self.qk_rope_head_dim
        if self.q_lora_rank is None:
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
        name = _encode_layer_name(self.mla_attn.layer_name)
        attend = torch.ops.mlafuse.vllm_attention.default
        attend(query, latent, rope, weight, positions, output, name)
        return output


def fuse_rope_store(
    wrapper: Any, layout: CacheLayout, decode_query: bool, norms_latent: bool
) -> None:
    """Send a wrapper's forward pass through our op, with the kv norm if `norms_latent`."""
    layer, norm, query_dtype = wrapper.mla_attn, wrapper.kv_a_layernorm, None
    if decode_query:
        quantised = layout != CacheLayout.PLAIN and layer.impl.supports_quant_query_input
        query_dtype = current_platform.fp8_dtype() if quantised else norm.weight.dtype
    projection = wrapper.q_proj if wrapper.q_lora_rank is None else wrapper.q_b_proj
    replicated_by = projection if wrapper.dcp_q_replicate else None
    facts = norm.variance_epsilon, wrapper.rotary_emb, layout, query_dtype, replicated_by
    layer.mlafuse, wrapper.mlafuse_norms_latent = _Prologue(*facts), norms_latent
    wrapper.__class__ = FusedAttention


def split_graphs_at_our_op(config: Any) -> None:
    """Wherever the host's attention op would have split them."""
    splitting_ops = config.compilation_config.splitting_ops or []
    if _HOST_OP in splitting_ops and _OUR_OP not in splitting_ops:
        splitting_ops.append(_OUR_OP)


def fuse_concat_k(layer: Any) -> None:
    """Build a layer's prefill keys with our op."""
    impl = layer.impl

    def concat(nope: Tensor, rope: Tensor) -> Tensor:
        if nope.dtype != rope.dtype or nope.element_size() != 2:  # FP8 prefill
            return type(impl)._concat_k_nope_k_pe(impl, nope, rope)
        return ops.concat_k(nope, rope.flatten(1))

    impl._concat_k_nope_k_pe = concat
