"""The hooks around attention: `rope_store`, `decode_prologue` and `concat_k`.

A prefill graph captures `rope_store` for a padded batch. SGLang sends padding to slot 0.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from sglang.srt.layers.layer_boundary import get_attn_tp_context
from sglang.srt.model_executor.forward_context import get_attn_backend, get_token_to_kv_pool
from sglang.srt.model_executor.runner import get_is_capture_mode
from sglang.srt.models.deepseek_common.attention_forward_methods import (
    forward_mla,
    forward_mla_rocm,
)
from sglang.srt.models.deepseek_v2 import DeepseekV2AttentionMLA
from sglang.srt.runtime_context import get_platform
from sglang.srt.state_capturer.indexer_topk import maybe_capture_indexer_topk
from torch import Tensor

from mlafuse import ops
from mlafuse.formats import Activation, CacheLayout
from mlafuse.formats.projections import MAX_TOKENS
from mlafuse.hosts.sglang.blocks import decode
from mlafuse.hosts.sglang.blocks.indexer import Prepared
from mlafuse.hosts.sglang.blocks.linears import weights_of
from mlafuse.hosts.sglang.blocks.pool import store_options
from mlafuse.hosts.sglang.naming import named_as_host
from mlafuse.hosts.sglang.streams import side_stream
from mlafuse.prove.edits import Edits

JOINING = ("_concat_and_cast_mha_k", "_concat_and_cast_mha_k_rocm")
REPLACED = (
    *("forward_normal_prepare", "forward_absorb_prepare", "forward_absorb_core"),
    *("forward_normal_rocm_prepare", "forward_absorb_rocm_prepare", "forward_absorb_rocm_core"),
    *("prepare_mla_qkv", "_split_latent_cache", "_set_mla_kv_buffer"),
)
PROJECTING = ("prepare_qkv_latent", "q_b_proj_forward")
_FP8 = torch.float8_e4m3fn
_FUSED_HEADS = 1 << 14  # over all tokens
_Keys = tuple[Tensor, Tensor]  # the normed latent and the RoPE key, as one head
# The RoPE parts of query and keys, then the others. A whole query is among the others.
_Absorbed = tuple[Tensor | None, Tensor, Tensor, Tensor]


@named_as_host
class FusedAttention(DeepseekV2AttentionMLA):
    """The host's layer, with the kv norm, both RoPEs and the store in one op.

    The host's core then runs on keys that are stored and a query that is rotated, so every switch
    by which it would do either is off.
    """

    save_kv_cache = False
    mlafuse_layout: CacheLayout
    mlafuse_absorbs: bool  # whether the op also multiplies by W_UK
    mlafuse_attends = False  # whether `decode_attention` takes the batches that it can
    mlafuse_one: Tensor
    mlafuse_forms: tuple[Activation, ...] = ()  # the projections' inputs, if they are ours

    def _fuse_rope_for_trtllm_mla(self, forward_batch: Any) -> bool:
        return False

    def _skip_rope_for_aiter_fused_mla(self) -> bool:
        return False

    def _skip_rope_for_dsa_tilelang_fused(self) -> bool:
        return False

    def forward_normal_prepare(
        self, positions: Tensor, hidden_states: Any, forward_batch: Any, zero_allocator: Any
    ) -> Any:
        rocm = get_platform().is_hip
        # With a prefix in the same pass, every key is read back from the cache.
        if self.use_dsa or (
            forward_batch.mha_one_shot and any(forward_batch.extend_prefix_lens_cpu)
        ):
            host = super().forward_normal_rocm_prepare if rocm else super().forward_normal_prepare
            return host(positions, hidden_states, forward_batch, zero_allocator)
        source, keys = self._latents(hidden_states)
        query = self._query(source)
        latent, rope = self._rope_store(query, keys, positions, forward_batch)
        heads = self.kv_b_proj(latent[:, 0])[0].unflatten(1, (self.num_local_heads, -1))
        nope, values = heads.tensor_split([self.qk_nope_head_dim], -1)
        if rocm:
            return query, self._concat_and_cast_mha_k_rocm(nope, rope), values, forward_batch
        return query, self._concat_and_cast_mha_k(nope, rope, forward_batch), values, forward_batch

    def forward_absorb_prepare(
        self,
        positions: Tensor,
        hidden_states: Any,
        forward_batch: Any,
        zero_allocator: Any,
        llama_4_scaling: Tensor | None = None,
        prev_topk_indices: Tensor | None = None,
    ) -> Any:
        state = positions, forward_batch, llama_4_scaling
        selects = self.use_dsa and self.should_run_indexer(prev_topk_indices)
        if self._projects(hidden_states, forward_batch, selects=selects):
            index = prepared = None
            if selects:
                index = self.indexer.mlafuse_index(
                    forward_batch, layer_id=self.layer_id, like=hidden_states
                )
                prepared = Prepared(index)
            rows = decode.rows_of(
                self, forward_batch, tokens=len(positions), selection=prev_topk_indices
            )
            overlaps = rows is not None and not selects
            prologue = partial(
                self._decode_prologue, hidden_states, index=index, overlap_next=overlaps
            )
            tensors = self._absorbed(prologue, *state)
            selection = self._selection(hidden_states, prepared, *state[:2], prev_topk_indices)
        else:
            source, keys = self._latents(hidden_states)
            overlaps = self.use_dsa and forward_batch.forward_mode.is_decode()
            with side_stream(self.alt_stream if overlaps else None) as beside:
                selection = self._selection(hidden_states, source, *state[:2], prev_topk_indices)
                with beside:
                    query = self._query(source)
                    if self.mlafuse_absorbs and not self._wants_parts(query):
                        tensors = self._absorbed(partial(self._rope_store, query, keys), *state)
                    else:
                        tensors = self._absorbed_by_host(query, keys, *state)
        return *tensors, forward_batch, zero_allocator, positions, selection, llama_4_scaling

    forward_normal_rocm_prepare = forward_normal_prepare
    forward_absorb_rocm_prepare = forward_absorb_prepare

    def forward_absorb_core(self, q_pe: Tensor | None, *state: Any) -> Any:
        _, query, _, forward_batch, zero_allocator, _, selection, scaling, *others = state
        rows = decode.rows_of(self, forward_batch, tokens=len(query), selection=selection)
        if rows and scaling is None and not others:
            attended = decode.attend(self, _joined(query, q_pe), *rows)
            return forward_mla._finish_absorb_output(self, attended, None, selection)
        if q_pe is not None or self.current_attention_backend != "flashmla":
            return super().forward_absorb_core(q_pe, *state)
        # The host would join the two parts of a query that is whole already, and of the keys.
        attended = self.attn_mqa(query, None, None, forward_batch, save_kv_cache=False)
        attended = attended.view(-1, self.num_local_heads, self.kv_lora_rank)
        return self.o_proj(self.project_mla_values(attended, zero_allocator))[0]

    def _latents(self, hidden_states: Any) -> tuple[Any, Tensor]:
        """What the query is projected from, and the keys before their norm and RoPE."""
        if self.q_lora_rank is None:
            return hidden_states, self.kv_a_proj_with_mqa(hidden_states)[0]
        latents = get_attn_tp_context().fetch_qkv_latent()
        q_latent, keys = latents.tensor_split([self.q_lora_rank], -1)
        return self.q_a_layernorm(q_latent), keys

    def _query(self, source: Any) -> Tensor:
        if self.q_lora_rank is None:
            return self.q_proj(source)[0].unflatten(1, (self.num_local_heads, -1))
        return self.q_b_proj_forward(source)

    def _projects(self, hidden_states: Any, batch: Any, *, selects: bool) -> bool:
        """Whether `decode_prologue` takes this batch. Scattered input is gathered later."""
        small = isinstance(hidden_states, Tensor) and 0 < len(hidden_states) <= MAX_TOKENS
        if not (small and self.mlafuse_forms) or get_attn_tp_context().input_scattered:
            return False
        return not selects or self.indexer.mlafuse_takes(batch)

    def _wants_parts(self, query: Tensor) -> bool:
        """FA3 takes a query in two parts. A large product is cuBLAS's anyway, and 6% faster when it
        has a tensor to itself."""
        return self.current_attention_backend == "fa3" and query.shape[:2].numel() > _FUSED_HEADS

    def _selection(
        self, hidden_states: Any, source: Any, positions: Tensor, batch: Any, previous: Any
    ) -> Tensor | None:
        if not self.use_dsa:
            return None
        if self.should_run_indexer(previous):
            return self.run_mla_indexer(hidden_states, source, positions, batch)
        return maybe_capture_indexer_topk(self.layer_id, previous)

    def _absorbed(
        self, op: Callable[..., _Keys], positions: Tensor, batch: Any, scaling: Tensor | None
    ) -> _Absorbed:
        """Have `op` store the keys and make the query."""
        casts = self._casts(batch)
        whole = scaling is None and (casts or self.current_attention_backend == "flashmla")
        scale = self._fp8_query_scale(batch, len(positions), casts) if whole else None
        size = len(positions), self.num_local_heads, self.kv_lora_rank + self.qk_rope_head_dim
        joined = self.w_kc.new_empty(size, dtype=self.w_kc.dtype if scale is None else _FP8)
        latent, rope = op(positions, batch, w_uk=self.w_kc, decode_query=joined, query_scale=scale)
        if whole or casts:
            return self._whole(joined if whole else (joined * scaling).to(_FP8))
        absorbed, rotated = joined.tensor_split([self.kv_lora_rank], -1)
        return rotated, rope, absorbed, latent

    def _absorbed_by_host(
        self, query: Tensor, keys: Tensor, positions: Tensor, batch: Any, scaling: Tensor | None
    ) -> _Absorbed:
        latent, rope = self._rope_store(query, keys, positions, batch)
        nope, rotated = query.tensor_split([self.qk_nope_head_dim], -1)
        absorbed = self._times_w_uk(nope).transpose(0, 1)
        if not self._casts(batch):
            return rotated, rope, absorbed, latent
        joined = torch.cat([absorbed, rotated], -1)
        return self._whole((joined if scaling is None else joined * scaling).to(_FP8))

    def _casts(self, batch: Any) -> bool:
        """Whether a back end would rotate, scale and cast the query in one step, which we now do.

        On an idle rank none runs, and SGLang makes up an output of the query's dtype.
        """
        return super()._fuse_rope_for_trtllm_mla(batch) and not batch.forward_mode.is_idle()

    def _whole(self, query: Tensor) -> _Absorbed:
        """Nothing reads these keys, but they must have the query's dtype."""
        return None, query[:, :1, self.kv_lora_rank :], query, query[:, :1, : self.kv_lora_rank]

    def _fp8_query_scale(self, batch: Any, tokens: int, casts: bool) -> Tensor | None:
        if casts:
            return self.mlafuse_one
        if decode.rows_of(self, batch, tokens=tokens, selection=None):  # Ours takes 16 bits.
            return None
        backend = get_attn_backend().resolve(batch.forward_mode)
        ask = getattr(backend, "fp8_query_scale", None)
        return ask(self.attn_mqa, batch.forward_mode) if ask else None

    def _times_w_uk(self, nope: Tensor) -> Tensor:
        """By the host's kernels, as [heads, tokens, latent]."""
        if get_platform().is_hip:
            capturing = get_is_capture_mode()
            return forward_mla_rocm.rocm_absorb_q_bmm(self, nope, is_capture_mode=capturing)
        nope = nope.transpose(0, 1)
        if self.w_kc.dtype == nope.dtype:
            return nope @ self.w_kc
        largest = nope.new_zeros(1, dtype=torch.float32)
        values, scale = forward_mla.per_tensor_quant_mla_fp8(nope, largest)
        return forward_mla.bmm_fp8(values, self.w_kc, scale, self.w_scale, nope.dtype)

    def _rope_store(self, query: Tensor, keys: Tensor, *step: Any, **outputs: Any) -> _Keys:
        norm, (latent, rope) = self.kv_a_layernorm, keys.tensor_split([self.kv_lora_rank], -1)
        op = partial(ops.rope_store, query, latent, rope, norm.weight, norm.variance_epsilon)
        return self._store(partial(op, **outputs), keys, *step)

    def _decode_prologue(self, x: Tensor, *step: Any, **outputs: Any) -> _Keys:
        norms = self.q_a_layernorm, self.kv_a_layernorm
        q_norm, kv_norm = ((norm.weight, norm.variance_epsilon) for norm in norms)
        linears = self.fused_qkv_a_proj_with_mqa, self.q_b_proj
        a, q_b = map(weights_of, linears, self.mlafuse_forms)
        op = partial(ops.decode_prologue, x, a, q_norm, q_b, kv_norm, **outputs)
        return self._store(op, x, *step)

    def _store(self, op: Callable[..., None], like: Tensor, positions: Tensor, batch: Any) -> _Keys:
        """Run either op into the pool in use."""
        pool, widths = get_token_to_kv_pool(), (self.kv_lora_rank, self.qk_rope_head_dim)
        latent, rope = (like.new_empty(len(like), width) for width in widths)
        options = store_options(pool, self.mlafuse_layout)
        if not batch.forward_mode.is_idle():  # An idle rank's tokens are padding, without slots.
            # Fetching the buffer waits for the pages that HiCache is still loading.
            options |= {"cache": pool.get_key_buffer(self.layer_id), "slots": batch.out_cache_loc}
        op(
            positions=positions,
            cos_sin=_table(self.rotary_emb, like.device),
            neox=self.rotary_emb.is_neox_style,
            latent_out=latent,
            rope_out=rope,
            **options,
        )
        return latent[:, None], rope[:, None]


def _joined(absorbed: Tensor, rotated: Tensor | None) -> Tensor:
    """The whole query. Where our op made it, its two parts lie side by side already."""
    if rotated is None:
        return absorbed
    *size, latent = absorbed.shape
    follows = rotated.data_ptr() == absorbed.data_ptr() + latent * absorbed.itemsize
    if follows and rotated.stride() == absorbed.stride():
        return absorbed.as_strided((*size, latent + rotated.shape[2]), absorbed.stride())
    return torch.cat([absorbed, rotated], -1)


def _table(rotary: Any, device: torch.device) -> Tensor:
    table = getattr(rotary, "cos_sin_cache", None)
    return _joined_table(rotary, device) if table is None else table


@cache
def _joined_table(rotary: Any, device: torch.device) -> Tensor:
    """AITER's RoPE keeps its cosines and sines apart. They follow from the config alone."""
    return torch.cat([rotary.cos_cache, rotary.sin_cache], -1).flatten(1).to(device)


def fuse_rope_store(
    layer: Any, layout: CacheLayout, absorbs: bool, device: torch.device, edits: Edits
) -> None:
    """Send a layer's prologue through our op."""
    _table(layer.rotary_emb, device)  # made now, and not in a graph
    one = torch.ones(1, dtype=torch.float32, device=device)
    edits.set(layer, mlafuse_layout=layout, mlafuse_absorbs=absorbs, mlafuse_one=one)
    edits.set_class(layer, FusedAttention)


def fuse_projections(layer: Any, a: Activation, q_b: Activation, edits: Edits) -> None:
    """After `fuse_rope_store`. The input norm stays apart: SGLang may copy its sum at once."""
    edits.set(layer, mlafuse_forms=(a, q_b))


def fuse_concat_k(layer: Any, edits: Edits) -> None:
    """Build a layer's prefill keys with our op."""
    edits.set(layer, **dict.fromkeys(JOINING, _joined_keys))


def _joined_keys(nope: Tensor, rope: Tensor, *_: Any) -> Tensor:
    return ops.concat_k(nope, rope.flatten(1))
