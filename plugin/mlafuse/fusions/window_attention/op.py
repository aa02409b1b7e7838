"""`window_attention`: DeepSeek-V4's decode attention, over the window and the pooled rows."""

from torch import Tensor

from mlafuse.fusions.window_attention import launch, reference
from mlafuse.fusions.window_attention.call import CacheRows, WindowAttention, check
from mlafuse.runtime import arguments, checks
from mlafuse.runtime.op import Op
from mlafuse.runtime.registry import Built, TorchOp

OP = Op(
    name="window_attention",
    entry="window_attention",
    reference=reference.window_attention,
    launch=launch.window_attention,
    triton=None,
)


def window_attention(
    query: Tensor,
    window: CacheRows,
    pooled: CacheRows | None = None,
    *,
    sinks: Tensor,
    softmax_scale: float,
    out: Tensor,
    settled: bool = False,
    overlap_next: bool = False,
) -> None:
    """`query` [tokens, heads, 512] attends to the `window`'s rows and the `pooled` ones together.

    A row is both key and value, so the RoPE part of `out` [tokens, heads, 512] is still rotated.
    Each head's softmax has one more score, from `sinks` [heads], whose value is zero. A row outside
    the table or the cache is left out, and a token with no rows gives zeros. Only the pooled rows
    may come through a table.

    With `settled` the caller promises that no kernel which may still be running writes anything
    but the query, the caches, and the indices beside a table. The rest is then read while that
    kernel ends. `overlap_next` lets the next kernel start early. Set it only before
    `grouped_output`.
    """
    arguments.tensor("query", query)
    _vet_rows("window", window)
    if window.table is not None or window.owners is not None:
        raise checks.mismatch("window", "slots", "a table or owners")
    if pooled is not None:
        _vet_rows("pooled", pooled)
    _WINDOW_ATTENTION(
        query=query,
        window_cache=window.cache,
        window_indices=window.indices,
        window_lengths=window.lengths,
        window_valid=window.valid,
        pooled_cache=None if pooled is None else pooled.cache,
        pooled_indices=None if pooled is None else pooled.indices,
        pooled_lengths=None if pooled is None else pooled.lengths,
        pooled_valid=None if pooled is None else pooled.valid,
        pooled_table=None if pooled is None else pooled.table,
        pooled_owners=None if pooled is None else pooled.owners,
        sinks=sinks,
        softmax_scale=softmax_scale,
        out=out,
        settled=settled,
        overlap_next=overlap_next,
    )


def _vet_rows(name: str, rows: object) -> None:
    if not isinstance(rows, CacheRows):
        raise checks.mismatch(name, "a CacheRows", type(rows).__name__)
    arguments.tensor(f"{name}'s cache", rows.cache)
    arguments.tensor(f"{name}'s indices", rows.indices)


def _build(
    query: Tensor,
    window_cache: Tensor,
    window_indices: Tensor,
    window_lengths: Tensor | None,
    window_valid: Tensor | None,
    pooled_cache: Tensor | None,
    pooled_indices: Tensor | None,
    pooled_lengths: Tensor | None,
    pooled_valid: Tensor | None,
    pooled_table: Tensor | None,
    pooled_owners: Tensor | None,
    sinks: Tensor,
    softmax_scale: float,
    out: Tensor,
    settled: bool,
    overlap_next: bool,
) -> Built:
    pooled = None
    if pooled_cache is not None and pooled_indices is not None:
        pooled = CacheRows(
            pooled_cache,
            pooled_indices,
            lengths=pooled_lengths,
            valid=pooled_valid,
            table=pooled_table,
            owners=pooled_owners,
        )
    call = WindowAttention(
        query=query,
        window=CacheRows(window_cache, window_indices, lengths=window_lengths, valid=window_valid),
        pooled=pooled,
        sinks=sinks,
        softmax_scale=softmax_scale,
        out=out,
        settled=settled,
        overlap_next=overlap_next,
    )
    check(call)
    return Built(call, size=query.shape[0])


_WINDOW_ATTENTION = TorchOp("window_attention", op=OP, build=_build, mutates=["out"])
