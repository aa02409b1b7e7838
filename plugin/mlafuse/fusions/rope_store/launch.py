"""`rope_store` on the native kernels and on Triton's, which take the same parameters."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from mlafuse.formats import CacheLayout, PageLayout, shape
from mlafuse.formats.cache import V4_VALUE_BYTES
from mlafuse.fusions.rope_store.call import Decode, RopeStore, Store
from mlafuse.runtime import structs
from mlafuse.runtime.checks import mismatch
from mlafuse.runtime.layout import Pointer
from mlafuse.runtime.op import Launch, Target
from mlafuse.runtime.quantiser import FP8_DTYPES
from mlafuse.runtime.structs import MAX_COUNT, Fp8, View, aligned, require, view
from mlafuse.settings import Backend

LAYOUTS = (CacheLayout.PLAIN, CacheLayout.FP8, CacheLayout.DS_MLA, PageLayout.DS_V4)
_ABSORB_TILE = 32  # rows and columns of W_UK
_ABSORB_ROWS = 192  # that the native kernel can keep in registers
_TRITON_ABSORB_HEADS = 4096  # Its kernel reads the weights anew for each tile of tokens.
_NATIVE_ABSORB_VALUES = 1 << 21


class Cache(NamedTuple):
    """csrc's Cache. The strides of `rows` count bytes."""

    rows: View = View()
    slots: structs.Indices = structs.Indices()
    scale: Pointer = None
    quantiser: structs.QuantiserParams = structs.QuantiserParams()
    capacity: int = 0
    reserved: int = 0
    ranks: int = 0
    rank: int = 0
    block_size: int = 0
    layout: int = 0


class Keys(NamedTuple):
    """csrc's Keys."""

    latent: View
    rope: View
    latent_out: View
    rope_out: View
    weight: Pointer
    cache: Cache
    epsilon: float
    width: int
    round_latent: bool


class Queries(NamedTuple):
    """csrc's Queries."""

    query: View = View()
    w_uk: View = View()
    absorbed: View = View()
    out: View = View()
    scale: Pointer = None
    fp8: Fp8 = Fp8()
    heads: int = 0
    nope: int = 0
    latent: int = 0
    decodes: int = 0
    by_column: bool = False


class Params(NamedTuple):
    """csrc's RopeStore."""

    keys: Keys
    queries: Queries
    rotary: structs.RotaryParams
    tokens: int
    fp16: bool


def _rows(store: Store) -> View:
    """Where each slot's values start, in bytes."""
    cache = store.cache
    if store.layout == PageLayout.DS_V4:
        pages = aligned("cache", cache.flatten(1))
        return View(None if pages is None else cache, outer=cache.stride(0), inner=V4_VALUE_BYTES)
    rows = view("cache", cache, alignment=8 if store.layout == CacheLayout.FP8 else 16)
    return View(rows.data, rows.outer * cache.itemsize, rows.inner * cache.itemsize)


def cache_of(store: Store) -> Cache:
    """Where a call's keys go, as the kernels take it."""
    cache, ownership = store.cache, store.ownership
    blocks, block_size, _ = cache.shape
    capacity = blocks * block_size * ownership.ranks
    if capacity > MAX_COUNT:
        raise mismatch("cache", f"at most {MAX_COUNT} slots", capacity)
    return Cache(
        rows=_rows(store),
        slots=structs.indices(store.slots),
        scale=store.scale,
        quantiser=structs.quantiser(store.quantiser),
        capacity=capacity,
        reserved=ownership.reserved,
        ranks=ownership.ranks,
        rank=ownership.rank,
        block_size=block_size,
        layout=LAYOUTS.index(store.layout),
    )


def keys_of(call: RopeStore, *, latent: View, rope: View) -> Keys:
    """A call's keys, read from `latent` and `rope`."""
    return Keys(
        latent=latent,
        rope=rope,
        latent_out=view("latent_out", call.latent_out),
        rope_out=view("rope_out", call.rope_out),
        weight=aligned("weight", call.weight),
        cache=cache_of(call.store) if call.store else Cache(),
        epsilon=call.eps,
        width=call.latent.shape[1],
        round_latent=call.round_latent,
    )


def _dense_rows(w_uk: Tensor) -> Tensor:
    """SGLang keeps W_UK by column."""
    return w_uk if w_uk.stride(2) == 1 else w_uk.mT


def decode_queries(decode: Decode, *, query: View, multiplies: bool) -> Queries:
    """Queries that make a decode query. Unless the kernel `multiplies`, it gets no W_UK."""
    w_uk, out, scale = decode
    heads, nope, latent = w_uk.shape
    return Queries(
        query=query,
        w_uk=view("w_uk", _dense_rows(w_uk))._replace(data=w_uk) if multiplies else View(),
        out=view("decode_query", out, alignment=8 * out.itemsize),
        scale=scale,
        fp8=Fp8(FP8_DTYPES.get(out.dtype, 0.0), fnuz=out.dtype == torch.float8_e4m3fnuz),
        heads=heads,
        nope=nope,
        latent=latent,
        decodes=len(out),
        by_column=w_uk.stride(2) != 1,
    )


def absorbs(target: Target, heads: int, nope: int, quantises: bool) -> bool:
    """Whether the kernel beats a separate GEMM with W_UK, for `heads` over all tokens."""
    if target.backend == Backend.TRITON:
        return heads <= _TRITON_ABSORB_HEADS
    # A GEMM's result would take another pass to be quantised.
    wins = quantises or heads * nope <= _NATIVE_ABSORB_VALUES
    return target.has_mma and nope <= _ABSORB_ROWS and wins


def _multiply(*, query: Tensor, w_uk: Tensor, out: Tensor) -> None:
    _, nope, latent = w_uk.shape
    torch.bmm(
        query[: len(out), :, :nope].transpose(0, 1), w_uk, out=out[..., :latent].transpose(0, 1)
    )


def rope_store(call: RopeStore, target: Target) -> Launch:
    """Vet what only kernels care about, and fill their parameters."""
    latent, query, decode = call.latent, call.query, call.decode
    (tokens, width), rope_width = latent.shape, call.rope.shape[1]
    require(shape.width_refusal("latent", width, shape.VECTOR, shape.MAX_LATENT_WIDTH))
    require(shape.rope_refusal("rope", rope_width))
    params = Params(
        keys=keys_of(call, latent=view("latent", latent), rope=view("rope", call.rope)),
        queries=Queries(),
        rotary=structs.rotary(call.rotary, rope_width),
        tokens=tokens,
        fp16=latent.dtype == torch.float16,
    )
    if query is None:
        return Launch(params)
    heads, nope = query.shape[1], query.shape[2] - rope_width
    require(shape.width_refusal("query without RoPE", nope, shape.VECTOR, shape.MAX_LATENT_WIDTH))
    if tokens * heads * (shape.MAX_LATENT_WIDTH // shape.VECTOR) > MAX_COUNT:
        raise mismatch("query", "fewer than 2^25 heads over all tokens", tokens * heads)
    source = view("query", query)
    if decode is None or not len(decode.out):
        queries = Queries(query=source, heads=heads, nope=nope, latent=width)
        return Launch(params._replace(queries=queries))
    multiplies = (
        absorbs(target, len(decode.out) * heads, nope, quantises=decode.scale is not None)
        and not (nope % _ABSORB_TILE or width % _ABSORB_TILE)
        and structs.is_aligned(_dense_rows(decode.w_uk))
    )
    queries = decode_queries(decode, query=source, multiplies=multiplies)
    if multiplies:
        return Launch(params._replace(queries=queries))
    gemm = partial(_multiply, query=query, w_uk=decode.w_uk, out=decode.out)
    if decode.scale is None:
        return Launch(params._replace(queries=queries), before=gemm)
    product = query.new_empty(len(decode.out), heads, width)  # The kernel quantises it.
    params = params._replace(queries=queries._replace(absorbed=view("product", product)))
    return Launch(params, scratch=(product,), before=partial(gemm, out=product))
