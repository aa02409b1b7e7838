"""The hooks for DeepSeek-V4's `window_projections` and `q_norm_quant`.

The compressors, the scoring and the break in vLLM's graph around attention stay the host's.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.utils.multi_stream_utils import execute_in_parallel

from mlafuse import ops
from mlafuse.formats import Activation
from mlafuse.fusions.window_projections.limits import MAX_TOKENS
from mlafuse.hosts.vllm.blocks import norms, window_decode
from mlafuse.hosts.vllm.blocks.projections import weights_of
from mlafuse.model.layer import Layer
from mlafuse.prove.edits import Edits

# A graph that forks takes the CPU so much longer to launch that the smallest batches wait for it.
_ONE_STREAM_TOKENS = 4


@dataclass(frozen=True)
class _Prologue:
    """Stands in for the forward pass of `attention`. The forms say how each weight is scaled."""

    attention: Any
    input_form: Activation
    query_forms: tuple[Activation, ...]

    def forward(self, positions: Tensor, x: Tensor, llama_4_scaling: None = None) -> Tensor:
        attention = self.attention
        if len(x) > MAX_TOKENS:
            return type(attention).forward(attention, positions, x, llama_4_scaling)
        compressor, indexer = attention.compressor, attention.indexer
        out = attention._alloc_attn_out(len(x), x)
        latents, scores, index_scores, index_weights = ops.input_projections(
            x,
            weights_of(attention.fused_wqa_wkv, self.input_form),
            compressor=compressor and compressor.fused_wkv_wgate.weight,
            index_compressor=indexer and indexer.compressor.fused_wkv_wgate.weight,
            index_weights_proj=indexer and indexer.weights_proj.weight,
            settled=True,
            overlap_next=True,
        )
        beside = (
            [partial(compressor, scores, positions, attention.rotary_emb)] if compressor else []
        )
        if indexer:
            rotary = attention.indexer_rotary_emb
            beside.append(partial(indexer.compressor, index_scores, positions, rotary))
        streams, (start, *ends) = attention.aux_stream_list, attention.ln_events
        (query, index_query, head_weights), _ = execute_in_parallel(
            partial(self._query, latents, positions, index_weights),
            beside,
            start,
            ends[: len(beside)],
            streams and streams[: len(beside)],
            enable=bool(beside) and len(x) > _ONE_STREAM_TOKENS,
        )
        key = latents[:, attention.q_lora_rank :]  # Attention reads keys from the cache alone.
        attention._sparse_indexer_and_attn(
            x, index_query, None, head_weights, query, key, positions, out
        )
        return attention._o_proj(out[:, : attention.n_local_heads], positions)

    def _query(self, latents: Tensor, positions: Tensor, index_weights: Tensor | None) -> Any:
        attention, indexer = self.attention, self.attention.indexer
        metadata, window = get_forward_context().attn_metadata, attention.swa_cache_layer
        # A run that profiles memory has neither metadata nor a cache.
        step = metadata[window.prefix] if isinstance(metadata, dict) else None
        attends_next = step and not (indexer or step.num_prefills)
        index = {}
        if indexer:
            index = {
                "index_wq_b": weights_of(indexer.wq_b, self.query_forms[1]),
                "index_weights": index_weights,
                "index_softmax_scale": indexer.softmax_scale,
            }
        return ops.window_query(
            latents,
            attention.q_norm.weight,
            attention.kv_norm.weight,
            attention.eps,
            weights_of(attention.wq_b, self.query_forms[0]),
            positions=positions,
            cos_sin=attention.rotary_emb.cos_sin_cache,
            padded_heads=attention.padded_heads,
            cache=window.kv_cache if step else None,
            slots=step.slot_mapping if step else None,
            settled=True,
            overlap_next=bool(attends_next) and window_decode.takes(attention, len(latents)),
            **index,
        )


def _norm_latents(attention: Any, emit: norms.Emitter, latents: Tensor) -> Any:
    query, key = latents.split([attention.q_lora_rank, attention.head_dim], dim=-1)
    normed_key = norms.plain(key, attention.kv_norm.weight, attention.eps, None)
    return emit(query, attention.q_norm.weight, attention.eps, None), None, normed_key


def fuse_projections(attention: Any, layer: Layer, edits: Edits) -> None:
    """Send small batches through `input_projections` and `window_query`."""
    forms = tuple(reader.form for reader in layer.query_readers)
    prologue = _Prologue(attention, input_form=layer.inputs[0].form, query_forms=forms)
    edits.set(attention, forward=prologue.forward)


def fuse_q_norm(attention: Any, emit: norms.Emitter, edits: Edits) -> None:
    """In the other batches, quantise the q latent once for attention and for the indexer."""
    edits.set(attention, _split_qkv_and_norm=partial(_norm_latents, attention, emit))
