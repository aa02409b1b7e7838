"""The hooks around attention: `rope_store` with the decode query, and `concat_k`.

A prefill graph captures `rope_store` for a padded batch. SGLang sends padding to slot 0.
"""

from typing import Any

import torch
from sglang.srt.layers.layer_boundary import get_attn_tp_context
from sglang.srt.model_executor.forward_context import get_attn_backend, get_token_to_kv_pool
from sglang.srt.models.deepseek_common.attention_forward_methods import forward_mla
from sglang.srt.models.deepseek_v2 import DeepseekV2AttentionMLA
from torch import Tensor

from mlafuse import ops
from mlafuse.formats import CacheLayout
from mlafuse.hosts.sglang.pool import store_options

_PREPARE = ("positions", "hidden_states", "forward_batch", "zero_allocator")
SEAMS = {
    DeepseekV2AttentionMLA: {
        "forward_normal_prepare": _PREPARE,
        "forward_absorb_prepare": (*_PREPARE, "llama_4_scaling", "prev_topk_indices"),
        "forward_absorb_core": (
            *("q_pe", "k_pe", "q_nope_out", "k_nope", "forward_batch", "zero_allocator"),
            *("positions", "topk_indices", "llama_4_scaling"),
        ),
        "q_b_proj_forward": ("q_lora",),
        "project_mla_values": ("attn_output", "zero_allocator"),
        "_concat_and_cast_mha_k": ("k_nope", "k_pe", "forward_batch"),
    }
}


def rope_store(
    layer: Any, query: Tensor, keys: Tensor, positions: Tensor, batch: Any, **outputs: Any
) -> None:
    """The op, for a layer's query and its latent and RoPE `keys`, into the pool in use."""
    pool, norm = get_token_to_kv_pool(), layer.kv_a_layernorm
    latent, rope = keys.tensor_split([layer.kv_lora_rank], -1)
    ops.rope_store(
        query,
        latent,
        rope,
        norm.weight,
        norm.variance_epsilon,
        positions=positions,
        cos_sin=layer.rotary_emb.cos_sin_cache,
        neox=layer.rotary_emb.is_neox_style,
        cache=pool.get_key_buffer(layer.layer_id),
        slots=batch.out_cache_loc,
        **store_options(pool, layer.mlafuse_layout),
        **outputs,
    )


class FusedAttention(DeepseekV2AttentionMLA):
    """The host's layer, with the kv norm, both RoPEs and the store in one op."""

    save_kv_cache = False  # `rope_store` has done it
    mlafuse_layout: CacheLayout

    def forward_normal_prepare(
        self, positions: Tensor, hidden_states: Any, forward_batch: Any, zero_allocator: Any
    ) -> Any:
        # With a prefix in the same pass, every key is read back from the cache.
        if forward_batch.mha_one_shot and any(forward_batch.extend_prefix_lens_cpu):
            return super().forward_normal_prepare(
                positions, hidden_states, forward_batch, zero_allocator
            )
        query, latent, rope = self._rotated(positions, hidden_states, forward_batch)
        heads = self.kv_b_proj(latent)[0].unflatten(1, (self.num_local_heads, -1))
        nope, values = heads.tensor_split([self.qk_nope_head_dim], -1)
        keys = self._concat_and_cast_mha_k(nope, rope[:, None], forward_batch)
        return query, keys, values, forward_batch

    def forward_absorb_prepare(
        self,
        positions: Tensor,
        hidden_states: Any,
        forward_batch: Any,
        zero_allocator: Any,
        llama_4_scaling: Tensor | None = None,
        prev_topk_indices: Tensor | None = None,
    ) -> Any:
        query, latent, rope = self._rotated(positions, hidden_states, forward_batch)
        nope, rotated = query.tensor_split([self.qk_nope_head_dim], -1)
        absorbed = self._times_w_uk(nope.transpose(0, 1)).transpose(0, 1)
        tensors = rotated, rope[:, None], absorbed, latent[:, None]
        return *tensors, forward_batch, zero_allocator, positions, None, llama_4_scaling

    def _times_w_uk(self, nope: Tensor) -> Tensor:
        if self.w_kc.dtype == nope.dtype:
            return nope @ self.w_kc
        largest = nope.new_zeros(1, dtype=torch.float32)
        values, scale = forward_mla.per_tensor_quant_mla_fp8(nope, largest)
        return forward_mla.bmm_fp8(values, self.w_kc, scale, self.w_scale, nope.dtype)

    def _rotated(
        self, positions: Tensor, hidden_states: Any, batch: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The query, the normed latent and the RoPE key, with the last two stored."""
        query, keys = self._projected(hidden_states)
        latent = keys.new_empty(len(keys), self.kv_lora_rank)
        rope = keys.new_empty(len(keys), self.qk_rope_head_dim)
        rope_store(self, query, keys, positions, batch, latent_out=latent, rope_out=rope)
        return query, latent, rope

    def _projected(self, hidden_states: Any) -> tuple[Tensor, Tensor]:
        if self.q_lora_rank is None:
            query = self.q_proj(hidden_states)[0].unflatten(1, (self.num_local_heads, -1))
            return query, self.kv_a_proj_with_mqa(hidden_states)[0]
        latents = get_attn_tp_context().fetch_qkv_latent()
        q_latent, keys = latents.tensor_split([self.q_lora_rank], -1)
        return self.q_b_proj_forward(self.q_a_layernorm(q_latent)), keys


class AbsorbingAttention(FusedAttention):
    """As FusedAttention, and the same op writes the query that absorbed attention reads."""

    def forward_absorb_prepare(
        self,
        positions: Tensor,
        hidden_states: Any,
        forward_batch: Any,
        zero_allocator: Any,
        *_: Any,
    ) -> Any:
        query, keys = self._projected(hidden_states)
        backend, scale = get_attn_backend(), None
        if hasattr(backend, "fp8_query_scale") and forward_batch.forward_mode.is_decode():
            scale = backend.fp8_query_scale(self.attn_mqa)
        absorbed = query.new_empty(
            (len(query), self.num_local_heads, keys.shape[1]),
            dtype=query.dtype if scale is None else torch.float8_e4m3fn,
        )
        outputs = {"w_uk": self.w_kc, "decode_query": absorbed, "query_scale": scale}
        rope_store(self, query, keys, positions, forward_batch, **outputs)
        return absorbed, forward_batch, zero_allocator

    def forward_absorb_core(self, query: Tensor, forward_batch: Any, zero_allocator: Any) -> Tensor:
        attended = self.attn_mqa(query, None, None, forward_batch, save_kv_cache=False)
        attended = attended.view(-1, self.num_local_heads, self.kv_lora_rank)
        return self.o_proj(self.project_mla_values(attended, zero_allocator))[0]


def fuse_rope_store(layer: Any, layout: CacheLayout, decode_query: bool) -> None:
    """Send a layer's prologue through our op."""
    layer.mlafuse_layout = layout
    layer.__class__ = AbsorbingAttention if decode_query else FusedAttention


def fuse_concat_k(layer: Any) -> None:
    """Build a layer's prefill keys with our op."""
    layer._concat_and_cast_mha_k = lambda nope, rope, _: ops.concat_k(nope, rope.flatten(1))
