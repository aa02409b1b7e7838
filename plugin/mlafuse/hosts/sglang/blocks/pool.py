"""SGLang's KV pool: what it holds, and its two writers."""

from typing import Any

import torch
from sglang.srt.mem_cache.memory_pool import DSATokenToKVPool, MLATokenToKVPool
from sglang.srt.runtime_context import get_parallel
from torch import Tensor

from mlafuse import ops
from mlafuse.errors import InputError
from mlafuse.formats import CacheLayout, MlaShape, Ownership
from mlafuse.hardware import Gpu
from mlafuse.hosts.sglang.foreign import replaced
from mlafuse.hosts.sglang.rules.launch import cache_of
from mlafuse.model.layer import Cache
from mlafuse.prove.edits import Edits
from mlafuse.runtime.checks import name_of


def describe_cache(pool: Any, shape: MlaShape, dtype: torch.dtype, gpu: Gpu) -> Cache:
    """The pool of a model of `dtype`. Its subclasses write to other buffers, or by other slots."""
    if type(pool) not in (MLATokenToKVPool, DSATokenToKVPool):
        return Cache(type(pool).__name__, "the pool has a writer of its own")
    if rival := replaced(pool, "set_kv_buffer", "set_mla_kv_buffer", "_write_mla_kv_buffer"):
        return Cache(type(pool).__name__, rival)
    return cache_of(name_of(pool.dtype), pool.kv_cache_dim, shape, name_of(dtype), gpu)


def store_options(pool: Any, layout: CacheLayout) -> dict[str, Any]:
    """How the ops must write to `pool`. Padding goes to slot 0, which is never written."""
    ranks = pool._write_loc_dcp_span
    return {
        "layout": layout,
        "ue8m0": pool.kv_scale_ue8m0,
        "fast_math": True,
        "ownership": Ownership(1, ranks, get_parallel().attn_dcp_rank if ranks > 1 else 0),
    }


def fuse_store(pool: Any, layout: CacheLayout, edits: Edits) -> None:
    """Send `set_mla_kv_buffer` and `set_kv_buffer` through `store_kv`."""
    host = type(pool)

    def write(buffer: Tensor, slots: Tensor, latent: Tensor, rope: Tensor | None) -> None:
        rows = latent.flatten(1)
        parts = rows, rows[:, :0] if rope is None else rope.flatten(1)
        try:
            ops.store_kv(buffer.view(pool.dtype), slots, *parts, **store_options(pool, layout))
        except InputError:  # Some back ends bring rows that are FP8 already. Nothing was written.
            host._write_mla_kv_buffer(pool, buffer, slots, latent, rope)

    def set_kv_buffer(
        layer: Any, slots: Any, rows: Tensor, values: Any, layer_id_override: int | None = None
    ) -> None:
        # The host refuses whole rows for these two, and says why.
        if layout == CacheLayout.DS_MLA or pool._write_loc_dcp_span > 1 or rows.element_size() != 2:
            host.set_kv_buffer(pool, layer, slots, rows, values, layer_id_override)
        else:
            parts = rows.tensor_split([pool.kv_lora_rank], -1)
            pool.set_mla_kv_buffer(layer, slots, *parts, layer_id_override)

    edits.set(pool, _write_mla_kv_buffer=write, set_kv_buffer=set_kv_buffer)
