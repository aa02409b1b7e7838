"""An indexer up to its scoring kernel, which a recorder replaces."""

from typing import Any

import torch
from torch import Tensor

from mlafuse.formats.indexer import TOKEN_BYTES
from mlafuse.hosts.sglang.cases.batch import Batch
from mlafuse.prove.proof import Results, kept
from mlafuse.runtime.readback import index_keys


def scored(layer: Any, batch: Batch) -> Results:
    """The query, weighted as scoring would weight it, and the keys in the indexer's cache."""
    indexer, pool, seen = layer.indexer, batch.runner.token_to_kv_pool, {}
    size = batch.capacity // pool.index_page_size, pool.index_page_size, TOKEN_BYTES
    cache = torch.zeros(size, dtype=torch.uint8, device=batch.device)

    def score(_: Any, layer_id: int, query: Tensor, weights: Tensor, metadata: Any) -> None:
        """With no selection to return, there is none that SGLang could broadcast."""
        seen["weighted index query"] = query.float() * weights.view(*query.shape[:2], 1)

    forward_batch = batch.for_host()
    with batch.running([indexer]) as scratch:
        scratch.set(pool, layer_transfer_counter=None)
        scratch.set(pool.index_key_cache, buffer=[cache.flatten(1)] * pool.layer_num)
        scratch.set(batch.backend, get_indexer_metadata=lambda *_: object())
        scratch.set(indexer, _get_topk_paged=score)
        layer.run_mla_indexer(
            hidden_states=batch.rows(indexer.hidden_size, seed=0),
            q_lora=batch.rows(indexer.q_lora_rank, seed=1),
            positions=forward_batch.positions,
            forward_batch=forward_batch,
        )
    keys, scales = index_keys(cache)
    stored = keys.view(torch.float8_e4m3fn).float() * scales[:, None]
    return kept(seen) | {"cached index key": stored[1:]}
