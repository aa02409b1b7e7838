"""The case for `window_attention`: a decode step on scratch caches, with made-up lists of slots."""

from typing import Any

import torch
from sglang.srt.layers.attention.deepseek_v4_backend import DSV4AttnMetadata, DSV4Metadata
from torch import Tensor

from mlafuse.fusions.window_attention.trial import listed, random_pages
from mlafuse.hosts.sglang.cases.batch import Batch
from mlafuse.prove.proof import Results
from mlafuse.runtime.scratch import Scratch

_WINDOW, _CACHED_ROWS = 128, 1024
_LISTED_ROWS = 256  # the width of the pooled rows' list in a layer without an indexer


def metadata_of(batch: Batch) -> Any:
    """A step's metadata, in which no token attends to anything yet."""
    step = batch.for_host()
    integers: dict[str, Any] = {"dtype": torch.int32, "device": batch.device}
    core = DSV4AttnMetadata(
        page_size=batch.backend.page_size,
        page_table=None,
        raw_out_loc=step.out_cache_loc,
        cuda_int32_kwargs=integers,
        seq_lens_casual=step.positions.int() + 1,
        positions_casual=step.positions.int(),
        swa_page_indices=torch.full((batch.tokens, _WINDOW), -1, **integers),
        swa_topk_lengths=torch.zeros(batch.tokens, **integers),
        index_topk=batch.backend.index_topk,
        present_ratios=(),
        swa_out_cache_loc=step.out_cache_loc.int(),
    )
    return DSV4Metadata(core, indexer_metadata=None)


def _rows(scratch: Scratch, *, tokens: int, width: int, page_size: int) -> tuple[Tensor, ...]:
    """A pool's buffer, and for each token some of its slots followed by -1, and their number.

    The first token has `width` rows. Every second one has so few that its sinks weigh as much.
    """
    cache = random_pages(scratch, pages=_CACHED_ROWS // page_size, page_size=page_size)
    counts = [
        1 + token // 8 if token % 2 else width - token * 37 % width for token in range(tokens)
    ]
    _, slots, lengths, *_ = listed(scratch, cache, lengths=counts, width=width)
    assert lengths is not None
    is_listed = scratch.tensor(range(width)) < lengths[:, None]
    return cache.flatten(1).view(torch.float8_e4m3fn), slots.where(is_listed, -1), lengths


def decode(decoder: Any, batch: Batch) -> Results:
    """Every token is a request. Each has a window and pooled rows of a length of its own."""
    attention, tokens, pool = decoder.self_attn, batch.tokens, batch.runner.token_to_kv_pool
    ratio, padded_heads = attention.compress_ratio, attention._kernel_num_heads(tokens)
    query = batch.rows(padded_heads * attention.head_dim, seed=0).view(tokens, padded_heads, -1)
    scratch = Scratch(batch.device, query.dtype, torch.float8_e4m3fn, full=True)
    page_size = pool.get_swa_key_page_size()
    window, slots, lengths = _rows(scratch, tokens=tokens, width=_WINDOW, page_size=page_size)
    metadata, pooled = metadata_of(batch), None
    lists = metadata.core_metadata
    lists.swa_page_indices, lists.swa_topk_lengths = slots, lengths
    if ratio:
        width = lists.index_topk if attention.indexer else _LISTED_ROWS
        page_size = pool.get_extra_key_page_size(attention.layer_id)
        pooled, slots, lengths = _rows(scratch, tokens=tokens, width=width, page_size=page_size)
        slots[3:4] = -1  # A context too short to pool still has a length of 1.
        lists.present_ratios, lists.c128_page_indices = (ratio,), slots
        lists.c4_topk_lengths_clamp1 = lists.c128_topk_lengths_clamp1 = lengths
    lists.init_flashmla_related()
    if attention.indexer:
        lists.c4_sparse_page_indices.copy_(slots)
    with batch.running() as edits:
        edits.set(batch.backend, forward_metadata=metadata)
        edits.set(pool, get_swa_key_buffer_radix=lambda _: window)
        edits.set(pool, get_extra_key_buffer=lambda _: pooled)
        attended = batch.backend.forward(
            q=query,
            k=query,
            v=query,
            layer=attention.attn_mqa,
            forward_batch=batch.for_host(),
            compress_ratio=ratio,
            attn_sink=attention._local_attn_sink(padded_heads),
            save_kv_cache=False,
        )
    return {"output": attended[:, : attention.n_local_heads].clone()}
