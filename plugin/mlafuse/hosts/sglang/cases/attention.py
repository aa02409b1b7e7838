"""A layer from its input norm up to the attention kernel, which a recorder replaces.

The results are what that kernel would have been given, and what the cache then holds.
"""

import contextlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from sglang.srt.layers.layer_boundary import AttentionInputs, get_attn_tp_context
from sglang.srt.mem_cache.memory_pool import KVWriteLoc
from sglang.srt.utils import BumpAllocator
from torch import Tensor

from mlafuse.formats import CacheLayout
from mlafuse.fusions import Fusion
from mlafuse.hosts.sglang import describe
from mlafuse.hosts.sglang.cases import indexer, norms
from mlafuse.hosts.sglang.cases.batch import Batch
from mlafuse.plan import LayerPlan
from mlafuse.prove.edits import Edits
from mlafuse.prove.proof import Results, kept

# These read an FP8 cache with a 16-bit query. The others cast the query, or are given it cast.
_WIDE_QUERY = ("fa3", "flashinfer", "triton")
_Seen = dict[str, Tensor]


class _Reached(Exception):
    """The layer has called its attention kernel, after which nothing is ours."""


def prologue(decoder: Any, plan: LayerPlan, batch: Batch) -> Results:
    """The layer's own `forward_prepare` and `forward_core`, by whichever path SGLang picks."""
    assert plan.layer.mla
    layer, layout = decoder.self_attn, CacheLayout(plan.layer.mla.cache.layout)
    forward_batch, reuses = batch.for_host(), layer.use_dsa and not layer.indexer
    seen: _Seen = {}
    with batch.running([decoder.input_layernorm, layer]) as scratch:
        cache = batch.lend_cache(scratch)
        hidden = batch.rows(plan.layer.hidden_size, seed=0)
        if plan.fusions[Fusion.INPUT_NORM_QUANT].enabled:
            hidden = norms.normed_input(decoder, plan, batch, seen)
        inputs = AttentionInputs(hidden, forward_batch, layer.prepare_qkv_latent)
        get_attn_tp_context().set_attn_inputs(inputs)
        scratch.set(layer, current_attention_backend=None, mlafuse_attends=False)
        if layer.use_dsa:
            scratch.set(batch.backend, use_mha=batch.is_prompt)
        index_cache = None
        if plan.has(Fusion.INDEX_PROJECTIONS) and batch.may_be_projected:
            index_cache = indexer.record_scoring(layer.indexer, batch, seen, scratch)
        elif layer.indexer is not None:
            _record_selection(layer, batch, seen, scratch)
        _record_attention(layer, layout, batch, seen, scratch)
        state = layer.forward_prepare(
            positions=forward_batch.positions,
            hidden_states=hidden,
            forward_batch=forward_batch,
            zero_allocator=BumpAllocator(2, torch.float32, batch.device),
            llama_4_scaling=_query_scaling(batch),
            prev_topk_indices=batch.selection(mark=1) if reuses else None,
        )
        _, method, _, prepared = state
        if method.name.startswith("MHA"):  # Its core stores nothing, and no hook is in it.
            query, keys, seen["prefill values"], _ = prepared
            seen |= _parts("prefill query", query, layer.qk_nope_head_dim)
            seen |= _parts("prefill key", keys, layer.qk_nope_head_dim)
        else:
            with contextlib.suppress(_Reached):
                seen["output"] = layer.forward_core(state)
    keys = {} if index_cache is None else indexer.cached(index_cache)
    return kept(seen) | batch.cached(cache, layout) | keys


def joined_keys(layer: Any, batch: Batch) -> Results:
    """A prompt's keys for each head, from their own parts and the RoPE part that all share."""
    nope, heads = layer.qk_nope_head_dim, layer.num_local_heads
    expanded = batch.rows(heads * (nope + layer.v_head_dim), seed=0).unflatten(1, (heads, -1))
    parts = expanded[..., :nope], batch.rows(layer.qk_rope_head_dim, seed=1)[:, None]
    with batch.running() as scratch:
        scratch.set(layer, current_attention_backend=batch.runner.prefill_attention_backend_str)
        if describe.is_rocm():
            return kept({"prefill key": layer._concat_and_cast_mha_k_rocm(*parts)})
        return kept({"prefill key": layer._concat_and_cast_mha_k(*parts, batch.for_host())})


def _parts(name: str, rows: Tensor, edge: int) -> _Seen:
    """The RoPE part is judged apart, as it is a small share of a row."""
    return {name: rows[..., :edge], f"{name}'s RoPE part": rows[..., edge:]}


def _query_scaling(batch: Batch) -> Tensor | None:
    if getattr(batch.runner.model_config.hf_text_config, "llama_4_scaling", None) is None:
        return None
    return torch.linspace(1, 2, batch.tokens, device=batch.device)[:, None, None]


def _record_selection(layer: Any, batch: Batch, seen: _Seen, scratch: Edits) -> None:
    """In the indexer's place, only its projections run. The rest of it has cases of its own."""

    def select(x: Any, q_lora: Any, **_: Any) -> Tensor:
        for fusion, source in (Fusion.INPUT_NORM_QUANT, x), (Fusion.Q_NORM_QUANT, q_lora):
            seen.update(norms.read_by(describe.indexer_readers(layer, fusion), source))
        seen["indexer's input"] = x
        return batch.selection(mark=2)

    scratch.set(layer.indexer, forward=select)


def _record_attention(
    layer: Any, layout: CacheLayout, batch: Batch, seen: _Seen, scratch: Edits
) -> None:
    """Where we hook a back end's decode step, that runs too, up to its kernel."""
    backend, name = batch.backend, batch.runner.decode_attention_backend_str
    heads, latent = layer.num_local_heads, layer.kv_lora_rank

    def note(query: Tensor) -> None:
        query = query.float().reshape(batch.tokens, heads, -1)
        narrow = layout == CacheLayout.FP8 and name not in _WIDE_QUERY
        query = query.to(torch.float8_e4m3fn if narrow else batch.runner.model_config.dtype)
        seen.update(_parts("absorbed query", query, latent))

    def flash_mla(q: Tensor, softmax_scale: float, **given: Any) -> tuple[Tensor, None]:
        note(q)
        factors = [given.get(name) for name in ("descale_q", "descale_k")]
        scale = torch.full((1,), softmax_scale, device=q.device)
        seen["scales"] = torch.cat([scale, *(factor for factor in factors if factor is not None)])[
            :, None
        ]
        return batch.rows(heads * latent, seed=2).view(batch.tokens, 1, heads, latent), None

    def trtllm(query: Tensor, **_: Any) -> NoReturn:
        note(query)
        raise _Reached

    tables = SimpleNamespace(block_kv_indices=batch.slots()[:, None], seq_lens_k=None)
    if name == "flashmla" and not batch.is_prompt:
        tables.flashmla_metadata = tables.num_splits = None
        scratch.set(backend, forward_metadata=tables, _call_flash_mla_with_kvcache=flash_mla)
        scratch.set(layer.o_proj, forward=lambda attended: (attended, None))
    elif name == "trtllm_mla" and not batch.is_prompt:
        tables.max_seq_len_k = 1
        scratch.set(backend, _decode_metadata=lambda _: tables, _run_decode_kernel=trtllm)
    else:
        scratch.set(backend, forward=_back_end(layer, batch, seen, note))


def _back_end(
    layer: Any, batch: Batch, seen: _Seen, note: Callable[[Tensor], None]
) -> Callable[..., NoReturn]:
    """Does, by SGLang's RoPE and writer, whatever the layer has left to its back end."""

    def forward(
        query: Tensor, keys: Any, _: Any, radix: Any, forward_batch: Any, saves: bool, **given: Any
    ) -> NoReturn:
        q_rope, k_rope = given.get("q_rope"), given.get("k_rope")
        if given.get("cos_sin_cache") is not None:
            q_rope, k_rope = layer.rotary_emb(forward_batch.positions, q_rope, k_rope)
        if saves:
            writer = batch.backend.token_to_kv_pool.layer_router.layer(radix.layer_id)
            slots = KVWriteLoc.for_batch(forward_batch)
            if k_rope is None:
                writer.store(radix, slots, keys, None)
            else:
                writer.store_mla(radix, slots, keys, k_rope)
        if q_rope is not None:
            query = torch.cat([query.float(), q_rope.float()], -1)
        scaling = given.get("llama_4_scaling")
        note(query if scaling is None else query * scaling)
        if (selection := given.get("topk_indices")) is not None:
            seen["selection"] = selection
        raise _Reached

    return forward
