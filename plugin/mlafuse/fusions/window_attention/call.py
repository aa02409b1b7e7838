"""One call of `window_attention`, and the checks that hold for every back end."""

from typing import NamedTuple

import torch
from torch import Tensor

from mlafuse.errors import InputError
from mlafuse.formats import PageLayout
from mlafuse.formats.cache import V4_LATENT, V4_ROPE
from mlafuse.fusions.window_attention.limits import WIDTH
from mlafuse.runtime import checks
from mlafuse.runtime.checks import expect, mismatch


class CacheRows(NamedTuple):
    """The rows that each token attends to in one `cache` [blocks, block_size, 584] of DeepSeek-V4.

    `indices` [tokens, width] are slots, among which a negative one stands for none. With `lengths`
    [tokens], only that many leading entries count. A token that is not `valid` [tokens] has none.

    With a `table` [requests, pages] the indices are a selection: positions in each token's request,
    and `owners` [tokens] names those requests. `valid` is bool, and the others are int32.
    """

    cache: Tensor
    indices: Tensor
    lengths: Tensor | None = None
    valid: Tensor | None = None
    table: Tensor | None = None
    owners: Tensor | None = None


class WindowAttention(NamedTuple):
    """`query` attends to the `window`'s rows, the `pooled` ones and its head's sink, into `out`."""

    query: Tensor
    window: CacheRows
    pooled: CacheRows | None
    sinks: Tensor
    softmax_scale: float
    out: Tensor
    settled: bool
    overlap_next: bool


def check(call: WindowAttention) -> None:
    """Vet a call."""
    query, device = call.query, call.query.device
    expect("query", query, ("tokens", "heads", WIDTH), checks.HALVES, device)
    if not query.shape[1]:
        raise mismatch("query", "one head or more", list(query.shape))
    _check_rows("window", call.window, query=query)
    if call.pooled:
        _check_rows("pooled", call.pooled, query=query)
    expect("sinks", call.sinks, (query.shape[1],), (torch.float32,), device)
    if not abs(call.softmax_scale) <= checks.FLOAT32.max:
        raise mismatch("softmax_scale", "a number that is finite in float32", call.softmax_scale)
    expect("out", call.out, query.shape, (query.dtype,), device)
    checks.writable("out", call.out)


def _check_rows(name: str, rows: CacheRows, *, query: Tensor) -> None:
    try:
        checks.pages(rows.cache, PageLayout.DS_V4, latent=V4_LATENT, rope=V4_ROPE, like=query)
    except InputError as error:
        raise InputError(f"{name}'s {error}") from None
    if not rows.cache.numel():
        raise mismatch(f"{name}'s cache", "one slot or more", list(rows.cache.shape))
    if (rows.table is None) != (rows.owners is None):
        alone = "owners" if rows.table is None else "a table"
        raise mismatch(name, "a table and owners, or neither", f"only {alone}")
    tokens = query.shape[0]
    shapes: dict[str, tuple[int | str, ...]] = {
        "indices": (tokens, "width"),
        "lengths": (tokens,),
        "valid": (tokens,),
        "table": ("requests", "pages"),
        "owners": (tokens,),
    }
    for field, shape in shapes.items():
        if (tensor := getattr(rows, field)) is not None:
            dtype = torch.bool if field == "valid" else torch.int32
            expect(f"{name}'s {field}", tensor, shape, (dtype,), query.device)
    if tokens and rows.table is not None and not rows.table.numel():
        wanted = "one request and one page or more"
        raise mismatch(f"{name}'s table", wanted, list(rows.table.shape))
