"""FlashMLA: decode from a query that is FP8 already. Its prefill is FlashInfer's."""

from typing import Any

import torch
from sglang.srt.layers.attention.flashmla_backend import PAGE_SIZE
from sglang.srt.layers.attention.flashmla_backend import FlashMLABackend as Host
from sglang.srt.mem_cache.layout.paged_view import paged_view
from torch import Tensor

from mlafuse.hosts.sglang.backends import flashinfer
from mlafuse.hosts.sglang.naming import named_as_host


@named_as_host
class Fused(Host, flashinfer.Fused):
    """The host's back end, without the small kernels that it launches in every layer."""

    _lengths: Tensor
    _one: Tensor

    def added_state(self, staging: Tensor | None) -> dict[str, Any]:
        lengths = torch.ones_like(self.kv_indptr)
        one = torch.ones(1, dtype=torch.float32, device=lengths.device)
        return super().added_state(staging) | {"_lengths": lengths, "_one": one}

    def _decodes_alone(self, mode: Any) -> bool:
        """Draft and verify steps keep the host's own lengths and quantiser."""
        return mode.is_decode() and not self.is_draft_runner

    def fp8_query_scale(self, layer: Any, mode: Any) -> Tensor | None:
        """What the query is divided by, if this step's kernel takes it as FP8."""
        if self.data_type != torch.float8_e4m3fn or not self._decodes_alone(mode):
            return None
        return self._one if layer.k_scale is None else layer.k_scale.view(1)

    def decode_lengths(self, batch: Any) -> Tensor | None:
        """The int32 lengths that this step's kernel reads, if it is a decode step that has them."""
        if not batch.forward_mode.is_decode():
            return None
        lengths = self.forward_metadata.seq_lens_k
        if lengths is None and not self.is_draft_runner:
            return self._lengths[: batch.batch_size]
        return lengths

    def _call_get_mla_metadata(self, lengths: Tensor, *args: Any, **kwargs: Any) -> Any:
        # Once a step, with or without graphs, the host has the lengths as int32 here.
        self._lengths[: len(lengths)] = lengths
        return super()._call_get_mla_metadata(lengths, *args, **kwargs)

    def forward_decode(
        self, q: Tensor, k: Any, v: Any, layer: Any, forward_batch: Any, save_kv_cache: bool = True
    ) -> Tensor:
        if k is not None or not self._decodes_alone(forward_batch.forward_mode):
            return super().forward_decode(q, k, v, layer, forward_batch, save_kv_cache)
        metadata, requests = self.forward_metadata, forward_batch.batch_size
        scale = self.fp8_query_scale(layer, forward_batch.forward_mode)
        attended, _ = self._call_flash_mla_with_kvcache(
            q=q[:, None],
            k_cache=paged_view(self.kv_layers.read(layer.layer_id).key(), PAGE_SIZE),
            block_table=metadata.block_kv_indices[:requests],
            cache_seqlens=self._lengths[:requests],
            tile_scheduler_metadata=metadata.flashmla_metadata,
            num_splits=metadata.num_splits,
            head_dim_v=layer.v_head_dim,
            softmax_scale=layer.scaling,
            causal=True,
            descale_q=scale,
            descale_k=scale,
        )
        return attended.flatten(1)
