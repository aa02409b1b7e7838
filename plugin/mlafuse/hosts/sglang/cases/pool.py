"""The cases for the hooks that all layers share: the pool's writers, and the staging buffer."""

from collections.abc import Iterator, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.mem_cache.memory_pool import KVWriteLoc
from torch import Tensor

from mlafuse.formats import CacheLayout
from mlafuse.fusions import Fusion
from mlafuse.hosts.sglang.cases.batch import Batch, batches
from mlafuse.hosts.sglang.rules.launch import everywhere
from mlafuse.plan import Plan
from mlafuse.prove.agreement import tolerance
from mlafuse.prove.proof import Case, Kinds, Results


def cases(runner: Any, decoders: Sequence[Any], plan: Plan) -> Iterator[Case]:
    """They read no weights, so the first MLA layer stands for all."""
    stores, gathers = (everywhere(plan, fusion) for fusion in (Fusion.STORE_KV, Fusion.GATHER_KV))
    if not (stores or gathers):
        return
    pairs = zip(decoders, plan.layers, strict=True)
    radix = next(decoder.self_attn.attn_mqa for decoder, planned in pairs if planned.layer.mla)
    layout = CacheLayout(plan.kv_cache()["layout"])
    # Rows that carry scales are divided by them, which may round either way. The others are cast.
    allowed = tolerance([], fp8_cache=True) if layout == CacheLayout.DS_MLA else 0.0
    for batch in batches(Kinds(), None, runner):
        label = f"the pool with {batch}"
        if stores:
            run = partial(_stored, radix, layout, batch)
            yield Case(label, frozenset({Fusion.STORE_KV}), allowed, run)
        if gathers:
            yield Case(label, frozenset({Fusion.GATHER_KV}), 0.0, partial(_read, radix, batch))


def _stored(radix: Any, layout: CacheLayout, batch: Batch) -> Results:
    """Keys in two parts, and whole rows where the pool takes them."""
    pool, slots = batch.runner.token_to_kv_pool, KVWriteLoc(batch.slots())
    rows = batch.rows(pool.kv_lora_rank + pool.qk_rope_head_dim, seed=0)[:, None]
    with batch.running() as scratch:
        cache = batch.lend_cache(scratch)
        pool.set_mla_kv_buffer(radix, slots, *rows.tensor_split([pool.kv_lora_rank], -1))
        results = batch.cached(cache, layout)
        if layout != CacheLayout.DS_MLA and pool._write_loc_dcp_span == 1:
            cache = batch.lend_cache(scratch)
            pool.set_kv_buffer(radix, slots, rows, None)
            whole = batch.cached(cache, layout)
            results |= {f"{name} of a whole row": part for name, part in whole.items()}
    return results


def _read(radix: Any, batch: Batch) -> Results:
    """The rows of one request's pages, as the back end hands them to its kernel."""
    backend, pool = batch.backend, batch.runner.token_to_kv_pool
    page = pool.page_size if batch.runner.decode_attention_backend_str == "fa3" else 1
    table = torch.arange(batch.capacity // page - 1, -1, -1, device=batch.device).int()
    slots = (table[:, None] * page + torch.arange(page, device=batch.device)).flatten()
    rows, live = batch.rows(pool.kv_cache_dim, seed=0), slots[: batch.tokens].long()
    with batch.running() as scratch:
        cache = batch.lend_cache(scratch)
        cache[live, 0] = rows.to(pool.dtype).view(cache.dtype)
        scratch.set(backend, forward_metadata=_metadata(batch, table), page_size=page)
        if getattr(backend, "staging", None) is not None:
            scratch.set(backend, staging=torch.zeros_like(cache, dtype=rows.dtype))
        keys = backend.kv_layers.read(radix.layer_id).key()
    return {"keys": keys.to(rows.dtype)[live, 0]}


def _metadata(batch: Batch, table: Tensor) -> Any:
    starts = table.new_tensor([0, batch.tokens])
    if batch.runner.decode_attention_backend_str == "fa3":
        return SimpleNamespace(page_table=table[None], cu_seqlens_k=starts)
    from sglang.srt.layers.attention.flashinfer_mla_backend import DecodeMetadata

    plan = {"_use_cuda_graph": False, "_kv_indptr_buf": starts, "_kv_indices_buf": table}
    return DecodeMetadata(SimpleNamespace(**plan))
