"""The hook for DeepSeek-V4's `window_projections`.

The compressors and the indexer stay SGLang's, less their projections of the layer's input. That
includes the indexer's query, which must go through the same Hadamard transform as its keys.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

from sglang.srt.model_executor.forward_context import get_attn_backend, get_token_to_kv_pool
from sglang.srt.model_executor.runner import get_is_capture_mode
from torch import Tensor

from mlafuse import ops
from mlafuse.formats import Activation
from mlafuse.fusions.window_projections.limits import MAX_TOKENS
from mlafuse.hosts.sglang.blocks import window_decode
from mlafuse.hosts.sglang.blocks.linears import weights_of
from mlafuse.hosts.sglang.streams import side_stream
from mlafuse.model.layer import Layer
from mlafuse.prove.edits import Edits
from mlafuse.runtime.readback import v4_cache_in


def takes(attention: Any, batch: Any, tokens: int) -> bool:
    """Whether our kernels make the query and the key of this batch."""
    is_hooked = "forward" in vars(attention) and window_decode.is_decoding(batch)
    return is_hooked and 0 < tokens <= MAX_TOKENS


@dataclass(frozen=True)
class _Prologue:
    """Stands in for the forward pass of `attention`. The forms say how each weight is scaled."""

    attention: Any
    input_form: Activation
    query_form: Activation
    cos_sin: Tensor

    def forward(
        self,
        x: Tensor,
        positions: Tensor,
        forward_batch: Any,
        x_quant: Any = None,
        defer_all_reduce: bool = False,
    ) -> Any:
        attention, batch = self.attention, forward_batch
        if not takes(attention, batch, tokens=x.shape[0]):
            host = type(attention).forward
            return host(attention, x, positions, batch, x_quant, defer_all_reduce)
        padded_heads = attention._kernel_num_heads(len(x))
        sinks = attention._local_attn_sink(padded_heads)
        query = self._prepare(x, positions, batch, padded_heads=padded_heads)
        attended = get_attn_backend().forward(
            q=query,
            k=query,  # Attention reads its keys from the cache alone.
            v=query,
            layer=attention.attn_mqa,
            forward_batch=batch,
            compress_ratio=attention.compress_ratio,
            attn_sink=sinks,
            save_kv_cache=False,
        )
        grouped = attention._project_wo_a(
            attended[:, : attention.n_local_heads],
            positions=positions,
            forward_batch=batch,
            inv_rope=None,
            wo_a_quant_freqs=None,
        )
        return attention._project_wo_b(grouped, defer_all_reduce)

    def _prepare(self, x: Tensor, positions: Tensor, batch: Any, *, padded_heads: int) -> Tensor:
        """The query. The caches have the new rows, and the indexer has made its selection."""
        attention, backend, pool = self.attention, get_attn_backend(), get_token_to_kv_pool()
        compressor, indexer = attention.compressor, attention.indexer
        slots = backend.get_swa_out_cache_loc(batch)
        cache = v4_cache_in(pool.get_swa_raw_buffer(attention.layer_id), pool.swa_page_size)
        attends_next = not compressor and window_decode.takes(
            attention.attn_mqa, backend, batch, tokens=len(x)
        )
        latents, x = self._project(x)
        _, compressing, indexing = attention.alt_streams or (None, None, None)
        with (
            side_stream(compressor and compressing) as on_the_compressors,
            side_stream(indexer and indexing) as on_the_indexers,
        ):
            query, _, _ = ops.window_query(
                latents,
                attention.q_norm.weight,
                attention.kv_norm.weight,
                attention.eps,
                weights_of(attention.wq_b, self.query_form),
                positions=positions,
                cos_sin=self.cos_sin,
                padded_heads=padded_heads,
                cache=cache,
                slots=slots,
                settled=True,
                overlap_next=attends_next,
            )
            if indexer:
                with on_the_indexers:
                    indexer(
                        x=x,
                        q_lora=attention.q_norm(latents[:, : attention.q_lora_rank]),
                        forward_batch=batch,
                        attn_backend=backend,
                        enable_multi_stream=indexing is not None and get_is_capture_mode(),
                    )
            if compressor:
                with on_the_compressors:
                    backend.forward_core_compressor(x, batch, attention.layer_id, compressor)
        return query

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The latents, and a view of `x` that carries its other projections to their readers.

        SGLang's compressors and norms wait for the kernel before them, and only then read these.
        """
        compressor, indexer = self.attention.compressor, self.attention.indexer
        latents, scores, index_scores, index_weights = ops.input_projections(
            x,
            weights_of(self.attention.wqkv_a, self.input_form),
            compressor=compressor and compressor.wkv_gate.weight,
            index_compressor=indexer and indexer.compressor.wkv_gate.weight,
            index_weights_proj=indexer and indexer.weights_proj.weight,
            settled=True,
            overlap_next=True,
        )
        carrier: Any = x.view_as(x)
        carrier.mlafuse_projected = {compressor: scores}
        if indexer:
            carrier.mlafuse_projected |= {indexer.compressor: index_scores, indexer: index_weights}
        return latents, carrier


def _scores(compressor: Any, x: Any) -> Tensor:
    if hasattr(x, "mlafuse_projected"):
        return x.mlafuse_projected[compressor]
    return type(compressor)._compute_wkv_gate(compressor, x)


def _head_weights(indexer: Any, x: Any, skip_scale: bool = False) -> Tensor:
    if skip_scale and hasattr(x, "mlafuse_projected"):
        return x.mlafuse_projected[indexer]
    return type(indexer).compute_weights(indexer, x, skip_scale)


def fuse_projections(attention: Any, layer: Layer, *, cos_sin: Tensor, edits: Edits) -> None:
    """Send small decode batches through `input_projections` and `window_query`."""
    forms = {"input_form": layer.inputs[0].form, "query_form": layer.query_readers[0].form}
    edits.set(attention, forward=_Prologue(attention, **forms, cos_sin=cos_sin).forward)
    indexer = attention.indexer
    for compressor in filter(None, (attention.compressor, indexer and indexer.compressor)):
        edits.set(compressor, _compute_wkv_gate=partial(_scores, compressor))
    if indexer:
        edits.set(indexer, compute_weights=partial(_head_weights, indexer))
