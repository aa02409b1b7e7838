"""An indexer up to its scoring kernel, which a recorder replaces."""

from typing import Any

import torch
from sglang.srt.layers.attention.dsa import dsa_indexer
from torch import Tensor

from mlafuse.formats.indexer import TOKEN_BYTES
from mlafuse.hosts.sglang.cases.batch import Batch
from mlafuse.prove.edits import Edits
from mlafuse.prove.proof import Results, kept
from mlafuse.runtime.readback import index_keys


def scored(layer: Any, batch: Batch) -> Results:
    """The query, weighted as scoring would weight it, and the keys in the indexer's cache."""
    indexer, forward_batch = layer.indexer, batch.for_host()
    seen: dict[str, Tensor] = {}
    with batch.running([indexer]) as scratch:
        cache = record_scoring(indexer, batch, seen, scratch)
        layer.run_mla_indexer(
            hidden_states=batch.rows(indexer.hidden_size, seed=0),
            q_lora=batch.rows(indexer.q_lora_rank, seed=1),
            positions=forward_batch.positions,
            forward_batch=forward_batch,
        )
    return kept(seen) | cached(cache)


def record_scoring(indexer: Any, batch: Batch, seen: dict[str, Tensor], scratch: Edits) -> Tensor:
    """Until `scratch` closes, the query goes to `seen` and the keys to the cache returned here."""
    pool = batch.runner.token_to_kv_pool
    size = batch.capacity // pool.index_page_size, pool.index_page_size, TOKEN_BYTES
    cache = torch.zeros(size, dtype=torch.uint8, device=batch.device)

    def score(_: Any, layer_id: int, query: Tensor, weights: Tensor, metadata: Any) -> Tensor:
        seen["weighted index query"] = query.float() * weights.squeeze(2)[..., None]
        return batch.selection(mark=2)

    scratch.set(pool, layer_transfer_counter=None)
    scratch.set(pool.index_key_cache, buffer=[cache.flatten(1)] * pool.layer_num)
    scratch.set(batch.backend, get_indexer_metadata=lambda *_: object())
    scratch.set(indexer, _get_topk_paged=score)
    scratch.set(dsa_indexer, _broadcast_indexer_topk_from_rank0=lambda selection: selection)
    return cache


def cached(cache: Tensor) -> dict[str, Tensor]:
    """What the slots hold. Nothing reads slot 0, to which padding goes."""
    keys, scales = index_keys(cache)
    return {"cached index key": (keys.view(torch.float8_e4m3fn).float() * scales[:, None])[1:]}
