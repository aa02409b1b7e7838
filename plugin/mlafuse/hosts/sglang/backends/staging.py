"""The 16-bit copy of an FP8 pool that FA3 and FlashInfer read, with only its live rows filled.

Both back ends cast whatever `kv_layers.read(layer).key()` returns to the query's dtype. Here it has
that dtype already. Live rows are taken from the very tensors that the attention kernel is given,
which the host refreshes before each replay of a graph.
"""

from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from torch import Tensor

from mlafuse import ops

_BUFFERS: WeakValueDictionary[tuple[Any, ...], Tensor] = WeakValueDictionary()


def buffer_for(pool: Any, dtype: torch.dtype) -> Tensor:
    """One buffer for all pools of a size, a draft model's included.

    Its rows are filled and read within one call of a back end, and all calls share a stream.
    """
    keys = pool.get_key_buffer(pool.start_layer)
    kind = keys.shape, keys.device, dtype
    if (buffer := _BUFFERS.get(kind)) is None:
        # Zeros, since kernels load dead rows beside live ones and multiply them by 0. So it also
        # stays out of the memory saver's regions, which come back with other contents.
        buffer = _BUFFERS[kind] = torch.zeros_like(keys, dtype=dtype)
    return buffer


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


class Staged(AttentionBackend):
    """A back end with one staging buffer, which every layer overwrites in its turn."""

    staging: Tensor | None = None

    def added_state(self, staging: Tensor | None) -> dict[str, Any]:
        """What our `__init__` would set, for an object that the host has built."""
        return {"staging": staging}

    @property
    def kv_layers(self) -> Any:
        router = super().kv_layers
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
