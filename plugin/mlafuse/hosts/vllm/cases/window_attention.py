"""The case for `window_attention`: a decode step on scratch caches, with made-up metadata."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.ops import flashmla

from mlafuse.fusions.window_attention.trial import random_pages
from mlafuse.hosts.vllm.cases.batch import PAGE_SIZE, Batch
from mlafuse.prove.proof import Results, activations
from mlafuse.runtime.scratch import Scratch

_BLOCK_TOKENS = 256  # that a page of pooled rows stands for
_WINDOW_PAGES, _POOLED_ROWS = 4, 2048
_LISTED_ROWS = 256  # the width of the list in a layer without an indexer
_SCHEDULES = ("tile_sched_swaonly", "tile_sched_c4a", "tile_sched_c128a")


def _lists(scratch: Scratch, *, tokens: int, width: int, rows: int) -> tuple[Tensor, Tensor]:
    """For each token some of so many rows, followed by -1, and their number.

    The first token has them all. Every second one has so few that its heads' sinks weigh as much.
    """
    places, order = scratch.tensor(range(width)), scratch.tensor(range(tokens))
    lengths = torch.where(order % 2 == 0, width - order * 37 % width, 1 + order // 8)
    chosen = scratch.shuffled(rows)[(places + 101 * order[:, None]) % rows]
    return chosen.where(places < lengths[:, None], -1).int(), lengths.int()


def decode(decoder: Any, batch: Batch) -> Results:
    """Every token is a request. Each has a window and pooled rows of a length of its own."""
    attention, tokens, like = decoder.attn, batch.tokens, batch.like()
    scratch = Scratch(batch.device, like.dtype, torch.float8_e4m3fn, full=True)
    width = attention.padded_heads * attention.head_dim
    query = activations(tokens, width, like, seed=0).view(tokens, -1, attention.head_dim)
    output = torch.zeros_like(query)
    window_rows, window_lengths = _lists(
        scratch, tokens=tokens, width=attention.window_size, rows=_WINDOW_PAGES * PAGE_SIZE
    )
    window = SimpleNamespace(
        num_decodes=tokens,
        num_prefills=0,
        num_decode_tokens=tokens,
        decode_swa_indices=window_rows[:, None],
        decode_swa_lens=window_lengths,
        is_valid_token=torch.ones(tokens, dtype=torch.bool, device=batch.device),
        token_to_req_indices=scratch.tensor(range(tokens)).int(),
        **{name: flashmla.get_mla_metadata()[0] for name in _SCHEDULES},
    )
    with batch.running([]) as edits:
        cache = random_pages(scratch, pages=_WINDOW_PAGES, page_size=PAGE_SIZE)
        edits.set(attention.swa_cache_layer, kv_cache=cache)
        pooled = pooled_cache = None
        if attention.compressor:
            page_size = _BLOCK_TOKENS // attention.compress_ratio
            pages = _POOLED_ROWS // page_size
            pooled_cache = random_pages(scratch, pages=pages, page_size=page_size)
            listed = attention.indexer.topk_tokens if attention.indexer else _LISTED_ROWS
            rows, lengths = _lists(scratch, tokens=tokens, width=listed, rows=_POOLED_ROWS)
            table = torch.stack([scratch.shuffled(pages).roll(turn) for turn in range(tokens)])
            edits.set(attention, topk_indices_buffer=rows)
            pooled = SimpleNamespace(
                block_size=_BLOCK_TOKENS,
                block_table=table.int(),
                c128a_global_decode_topk_indices=rows[:, None],
                c128a_decode_topk_lens=lengths,
            )
        attention._forward_decode(
            q=query,
            kv_cache=pooled_cache,
            swa_metadata=window,
            attn_metadata=pooled,
            swa_only=pooled is None,
            output=output,
        )
    return {"output": output[:, : attention.n_local_heads]}
