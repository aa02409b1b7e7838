"""One call of `decode_attention`, and the checks that hold for every back end."""

from typing import NamedTuple

import torch
from torch import Tensor

from mlafuse.errors import InputError
from mlafuse.formats import CacheLayout
from mlafuse.runtime import checks
from mlafuse.runtime.checks import expect, mismatch

_INT32 = (torch.int32,)


class Context(NamedTuple):
    """The rows of a cache that each token attends to. Every tensor is int32.

    Dense attention has a `table` [requests, pages] and `lengths` [requests]. A request's tokens are
    the last of its rows, and see none after their own. They start at `starts` [requests + 1], and
    without it all requests have as many.

    Sparse attention has a `selection` [tokens, width] of slots, in which a negative one stands for
    none. With a `table` they are positions in each token's request instead, and `owners` [tokens]
    names those requests. With `lengths` [tokens], only that many leading entries count.
    """

    table: Tensor | None = None
    lengths: Tensor | None = None
    starts: Tensor | None = None
    selection: Tensor | None = None
    owners: Tensor | None = None


class Attention(NamedTuple):
    """`query` attends to its `context` in `cache`, and the result times `w_uv` goes to `out`."""

    query: Tensor
    cache: Tensor
    layout: CacheLayout
    scale: Tensor | None
    context: Context
    softmax_scale: float
    w_uv: Tensor
    out: Tensor
    settled: bool
    overlap_next: bool


def check(call: Attention) -> None:
    """Vet a call."""
    query, layout, device = call.query, call.layout, call.query.device
    expect("query", query, ("tokens", "heads", "width"), checks.HALVES, device)
    (tokens, heads, width), dtype = query.shape, (query.dtype,)
    expect("w_uv", call.w_uv, (heads, "latent", "value"), dtype, device, dense=False)
    _, latent, value = call.w_uv.shape
    if not heads or width < latent:
        wanted = f"one head or more, at least as wide as w_uv's latent of {latent}"
        raise mismatch("query", wanted, list(query.shape))
    if against := layout.refusal(latent, width - latent):
        raise InputError(f"query: {against}")
    checks.cache(call.cache, layout, latent=latent, rope=width - latent, like=query)
    if not call.cache.numel():
        raise mismatch("cache", "one slot or more", list(call.cache.shape))
    if call.scale is not None:
        checks.scalar("scale", call.scale, True, layout, device)
    if not abs(call.softmax_scale) <= checks.FLOAT32.max:
        raise mismatch("softmax_scale", "a number that is finite in float32", call.softmax_scale)
    expect("out", call.out, (tokens, heads, value), dtype, device)
    checks.writable("out", call.out)
    _check_context(call.context, tokens=tokens, device=device)


def _check_context(context: Context, *, tokens: int, device: torch.device) -> None:
    table, sparse = context.table, context.selection is not None
    if sparse:
        given = ["selection", *(("table", "owners") if table is not None else ())]
    else:
        given = ["table", "lengths"]
    optional = "lengths" if sparse else "starts"
    present = [name for name, tensor in context._asdict().items() if tensor is not None]
    if set(present) - {optional} != set(given):
        wanted = "a table and lengths, or a selection; and owners just if that has a table too"
        raise mismatch("context", wanted, ", ".join(present) or "nothing")
    requests = 0
    if table is not None:
        expect("table", table, ("requests", "pages"), _INT32, device)
        requests = table.shape[0]
        if tokens and not table.numel():
            raise mismatch("table", "one request and one page or more", list(table.shape))
    shapes: dict[str, tuple[int | str, ...]] = {
        "selection": (tokens, "width"),
        "lengths": (tokens if sparse else requests,),
        "starts": (requests + 1,),
        "owners": (tokens,),
    }
    for name in shapes.keys() & present:
        expect(name, getattr(context, name), shapes[name], _INT32, device)
    if context.selection is not None and not context.selection.shape[1]:
        raise mismatch("selection", "one entry or more a token", list(context.selection.shape))
    if tokens and not sparse and context.starts is None and tokens % requests:
        raise mismatch("starts", f"a tensor, as {requests} requests share {tokens} tokens", None)
