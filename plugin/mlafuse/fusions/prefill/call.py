"""One call of `sparse_attention`, and the checks that hold for every back end."""

from typing import NamedTuple

import torch
from torch import Tensor

from mlafuse.errors import InputError
from mlafuse.formats import CacheLayout
from mlafuse.fusions.attention.call import Context
from mlafuse.fusions.prefill.limits import LAYOUTS
from mlafuse.runtime import checks
from mlafuse.runtime.checks import expect, mismatch

_INT32 = (torch.int32,)


class SparseAttention(NamedTuple):
    """A query, in its two parts, attends to its `context` in `cache`."""

    absorbed: Tensor
    rotated: Tensor
    cache: Tensor
    layout: CacheLayout
    context: Context
    softmax_scale: float
    out: Tensor


def check(call: SparseAttention) -> None:
    """Vet a call, but for its `out`."""
    absorbed, layout, device = call.absorbed, call.layout, call.absorbed.device
    expect("absorbed", absorbed, ("tokens", "heads", "latent"), checks.HALVES, device)
    tokens, heads, latent = absorbed.shape
    expect("rotated", call.rotated, (tokens, heads, "rope"), (absorbed.dtype,), device)
    rope = call.rotated.shape[2]
    if not heads:
        raise mismatch("absorbed", "one head or more", list(absorbed.shape))
    if layout not in LAYOUTS:
        raise mismatch("layout", " or ".join(LAYOUTS), layout)
    if against := layout.refusal(latent, rope):
        raise InputError(f"absorbed: {against}")
    checks.cache(call.cache, layout, latent=latent, rope=rope, like=absorbed)
    if not call.cache.numel():
        raise mismatch("cache", "one slot or more", list(call.cache.shape))
    if not checks.FLOAT32.tiny <= call.softmax_scale <= checks.FLOAT32.max:
        raise mismatch(
            "softmax_scale", "a number that is finite in float32, and positive", call.softmax_scale
        )
    _check_context(call.context, tokens=tokens, device=device)


def _check_context(context: Context, *, tokens: int, device: torch.device) -> None:
    selection, starts = context.selection, context.starts
    assert selection is not None and starts is not None
    expect("selection", selection, (tokens, "width"), _INT32, device)
    expect("starts", starts, ("requests + 1",), _INT32, device)
    if not selection.shape[1]:
        raise mismatch("selection", "one entry or more a token", list(selection.shape))
    if len(starts) < 2:
        raise mismatch("starts", "the bounds of one request or more", list(starts.shape))
    if context.table is not None:
        expect("table", context.table, (len(starts) - 1, "pages"), _INT32, device)
        if not context.table.numel():
            raise mismatch("table", "one page or more a request", list(context.table.shape))
    if context.lengths is not None:
        expect("lengths", context.lengths, (tokens,), _INT32, device)
