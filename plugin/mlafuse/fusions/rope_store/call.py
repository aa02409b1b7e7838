"""One call of `rope_store`, outputs included, and the checks that hold for every back end."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mlafuse.errors import InputError
from mlafuse.formats import CacheLayout, Ownership, PageLayout
from mlafuse.runtime import checks, quantiser
from mlafuse.runtime.checks import HALVES, INDEX_DTYPES, epsilon, expect, mismatch, scalar, writable
from mlafuse.runtime.quantiser import FP8_DTYPES, Quantiser
from mlafuse.runtime.rotary import Rotary


class Store(NamedTuple):
    """Where and how keys are stored. Token i goes to `slots[i]`, if there is one."""

    cache: Tensor
    slots: Tensor
    layout: CacheLayout | PageLayout
    scale: Tensor | None
    quantiser: Quantiser
    ownership: Ownership = Ownership()


class Decode(NamedTuple):
    """The leading tokens' query for absorbed attention: `out` = [nope x `w_uk`, RoPE] / `scale`."""

    w_uk: Tensor
    out: Tensor
    scale: Tensor | None


class RopeStore(NamedTuple):
    """Each absent part is skipped, so a plain store is `latent`, `rope` and `store` alone."""

    latent: Tensor
    rope: Tensor
    store: Store | None
    weight: Tensor | None = None
    eps: float = 0.0
    rotary: Rotary | None = None
    query: Tensor | None = None
    decode: Decode | None = None
    latent_out: Tensor | None = None
    rope_out: Tensor | None = None
    round_latent: bool = True


def _check_store(store: Store, latent: Tensor, rope_width: int) -> None:
    cache, slots, layout, scale, _, (reserved, ranks, rank) = store
    if not (0 <= reserved < 2**31 and 0 <= rank < ranks < 2**31):
        raise mismatch("ownership", "reserved >= 0 and 0 <= rank < ranks", store.ownership)
    (tokens, width), device = latent.shape, latent.device
    if against := layout.refusal(width, rope_width):
        raise InputError(f"latent, rope: {against}")
    if isinstance(layout, PageLayout):
        checks.pages(cache, layout, latent=width, rope=rope_width, like=latent)
    else:
        checks.cache(cache, layout, latent=width, rope=rope_width, like=latent)
    writable("cache", cache)
    expect("slots", slots, ("tokens",), INDEX_DTYPES, device, dense=False)
    if slots.shape[0] > tokens:
        raise mismatch("slots", f"at most {tokens}, one for each row of latent", slots.shape[0])
    if scale is not None:
        scalar("scale", scale, True, layout, device)


def check_rope_store(call: RopeStore) -> None:
    """Vet a call of `rope_store` or `store_kv`."""
    latent, device = call.latent, call.latent.device
    expect("latent", latent, ("tokens", "width"), HALVES, device)
    (tokens, width), dtype = latent.shape, (latent.dtype,)
    expect("rope", call.rope, (tokens, "rope_width"), dtype, device)
    rope_width = call.rope.shape[1]
    if call.store:
        _check_store(call.store, latent, rope_width)
    if call.weight is not None:
        expect("weight", call.weight, (width,), dtype, device)
    epsilon("eps", call.eps)
    if call.rotary:
        positions, table, _ = call.rotary
        expect("positions", positions, (tokens,), INDEX_DTYPES, device, dense=False)
        expect("cos_sin", table, ("positions", rope_width), (*dtype, torch.float32), device)
        if rope_width % 2 or not table.shape[0]:
            raise mismatch("cos_sin", "one row or more, of even width", list(table.shape))
    for name, out, like in (
        ("latent_out", call.latent_out, latent),
        ("rope_out", call.rope_out, call.rope),
    ):
        if out is not None:
            expect(name, out, like.shape, dtype, device)
            writable(name, out)
    if call.query is not None:
        expect("query", call.query, (tokens, "heads", "head_width"), dtype, device)
        writable("query", call.query)
        if call.query.shape[2] <= rope_width:
            raise mismatch("query", f"heads wider than {rope_width}", list(call.query.shape))
    if call.decode:
        if call.query is None:
            raise mismatch("query", "a tensor, since decode_query is given", None)
        (w_uk, out, scale), (_, heads, head_width) = call.decode, call.query.shape
        expect("w_uk", w_uk, (heads, head_width - rope_width, width), dtype, device, dense=False)
        shape = ("decodes", heads, width + rope_width)
        expect("decode_query", out, shape, (*dtype, *FP8_DTYPES), device)
        writable("decode_query", out)
        if out.shape[0] > tokens:
            raise mismatch("decode_query", f"at most {tokens} rows", out.shape[0])
        scalar("query_scale", scale, out.dtype in FP8_DTYPES, f"a {out.dtype} query", device)


def store_of(
    cache: Tensor | None,
    slots: Tensor | None,
    layout_name: str,
    scale: Tensor | None,
    ue8m0: bool,
    fast_math: bool,
    ownership: Sequence[int],
) -> Store | None:
    """The cache arguments of an op, as one value."""
    if cache is None:
        return None
    if slots is None:
        raise checks.mismatch("slots", "a tensor, since cache is given", None)
    layout = CacheLayout(layout_name)
    scale = scale if layout == CacheLayout.FP8 else None
    rule = quantiser.for_cache(layout, cache.dtype, ue8m0, fast_math)
    return Store(cache, slots, layout, scale, rule, Ownership(*ownership))
