"""The 16-bit copy of an FP8 pool that FA3 and FlashInfer read, with only its live rows filled.

Both back ends cast whatever `kv_layers.read(layer).key()` returns to the query's dtype. Here it has
that dtype already. Live rows are taken from the very tensors that the attention kernel is given,
which the host refreshes before each replay of a graph.
"""

from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.layers.attention.flashattention_backend import FlashAttentionBackend
from sglang.srt.layers.attention.flashinfer_mla_backend import (
    DecodeMetadata,
    FlashInferMLAAttnBackend,
    PrefillMetadata,
)
from sglang.srt.mem_cache.kv.router import KVLayer, KVLayerRouter
from torch import Tensor

from mlafuse import ops

SEAMS = {KVLayerRouter: {"read": ("layer_id",)}, KVLayer: {"key": ("self",)}}


@dataclass(slots=True)
class _Through:
    """A view of `host` through which keys are read by way of `backend`'s staging buffer."""

    host: Any
    backend: "Staged"

    def __getattr__(self, name: str) -> Any:
        return getattr(self.host, name)

    def read(self, layer_id: int) -> "_Through":
        return _Through(self.host.read(layer_id), self.backend)

    def key(self) -> Tensor:
        return self.backend.staged(self.host.key())


class Staged:
    """A back end with one staging buffer, which every layer overwrites in its turn."""

    staging: Tensor | None = None

    @property
    def kv_layers(self) -> Any:
        router = super().kv_layers  # type: ignore[misc]
        return router if self.staging is None else _Through(router, self)

    def live_pages(self) -> tuple[Tensor, Tensor, int] | None:
        """`gather_kv`'s table and starts, and the page size. None if this step reads FP8."""
        raise NotImplementedError

    def staged(self, keys: Tensor) -> Tensor:
        """What attention is to read in place of a layer's `keys` [slots, 1, row]."""
        if self.staging is None or (live := self.live_pages()) is None:
            return keys
        table, starts, page_size = live
        paged = (-1, page_size, keys.shape[-1])
        ops.gather_kv(keys.view(paged), table, starts, self.staging.view(paged))
        return self.staging


class StagedFlashAttention(Staged, FlashAttentionBackend):
    """FA3."""

    def live_pages(self) -> tuple[Tensor, Tensor, int]:
        metadata = self.forward_metadata
        return metadata.page_table, metadata.cu_seqlens_k, self.page_size


class StagedFlashInfer(Staged, FlashInferMLAAttnBackend):
    """FlashInfer, which lists the slots of all requests one after another."""

    def live_pages(self) -> tuple[Tensor, Tensor, int] | None:
        metadata = self.forward_metadata
        if isinstance(metadata, DecodeMetadata):
            wrapper = metadata.decode_wrapper
        elif isinstance(metadata, PrefillMetadata):
            wrapper = metadata.prefill_wrapper
        else:
            return None
        # A graph's replay refreshes the back end's running sum, but not the wrapper's.
        requests = len(wrapper._kv_indptr_buf) - 1
        return wrapper._kv_indices_buf[None], self.kv_indptr[: requests + 1 : requests], 1


def allocate(pool: Any, dtype: torch.dtype) -> Tensor:
    """The buffer for `pool`. Zeros, since kernels load dead rows beside live ones and mask them."""
    return torch.zeros_like(pool.get_key_buffer(pool.start_layer), dtype=dtype)
