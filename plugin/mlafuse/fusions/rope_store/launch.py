"""`rope_store` on the native kernels and on Triton's, which take the same parameters."""

import struct

import torch
from torch import Tensor

from mlafuse.formats import CacheLayout, shape
from mlafuse.fusions.rope_store.call import Decode, RopeStore, Store
from mlafuse.runtime import pack, replay
from mlafuse.runtime.checks import mismatch
from mlafuse.runtime.op import Target
from mlafuse.runtime.pack import MAX_COUNT, VIEW, aligned_address, indices, quantiser, scalar, view
from mlafuse.runtime.quantiser import FP8_DTYPES
from mlafuse.settings import Backend

_CACHE = struct.Struct("24s24sP24s6i")
_KEYS = struct.Struct(f"96sP{_CACHE.size}sfii0P")
QUERIES = struct.Struct("96sPfi5i0P")
LAYOUTS = (CacheLayout.PLAIN, CacheLayout.FP8, CacheLayout.DS_MLA)


def _pack_cache(store: Store | None) -> bytes:
    if store is None:
        return bytes(_CACHE.size)
    cache, slots, layout, scale, rule, ownership = store
    blocks, block_size, _ = cache.shape
    capacity = blocks * block_size * ownership.ranks
    if capacity > MAX_COUNT:
        raise mismatch("cache", f"at most {MAX_COUNT} slots", capacity)
    address = aligned_address("cache", cache, 8 if layout == CacheLayout.FP8 else 16)
    strides = (stride * cache.element_size() for stride in cache.stride()[:2])
    return _CACHE.pack(
        VIEW.pack(address, *strides),
        indices(slots),
        scalar(scale),
        quantiser(rule),
        capacity,
        *ownership,
        block_size,
        LAYOUTS.index(layout),
    )


def pack_keys(call: RopeStore, sources: bytes) -> bytes:
    """A Keys. `sources` are the views of the latent and the RoPE part."""
    return _KEYS.pack(
        sources + view("latent_out", call.latent_out) + view("rope_out", call.rope_out),
        aligned_address("weight", call.weight),
        _pack_cache(call.store),
        call.eps,
        call.latent.shape[1],
        call.round_latent,
    )


def pack_queries(views: bytes, decode: Decode, by_column: bool) -> bytes:
    """A Queries that makes a decode query, given its four views."""
    w_uk, out, scale = decode
    limit, fnuz = FP8_DTYPES.get(out.dtype, 0), out.dtype == torch.float8_e4m3fnuz
    return QUERIES.pack(views, scalar(scale), limit, fnuz, *w_uk.shape, out.shape[0], by_column)


_TWO_INTS = struct.Struct("2i")
_ABSORB_TILE = 32  # rows and columns of W_UK
_ABSORB_ROWS = 192  # that the native kernel can keep in registers
_TRITON_ABSORB_HEADS = 4096  # Its kernel reads the weights anew for each tile of tokens.
_NATIVE_ABSORB_VALUES = 1 << 21


def absorbs(target: Target, heads: int, nope: int, quantises: bool) -> bool:
    """Whether the kernel beats a separate GEMM with W_UK, for `heads` over all tokens."""
    if target.backend == Backend.TRITON:
        return heads <= _TRITON_ABSORB_HEADS
    # A GEMM's result would take another pass to be quantised.
    wins = quantises or heads * nope <= _NATIVE_ABSORB_VALUES
    return target.has_mma and nope <= _ABSORB_ROWS and wins


def rope_store(call: RopeStore, target: Target) -> None:
    """Vet what only kernels care about, pack their parameters, and launch."""
    latent = call.latent
    (tokens, width), rope_width = latent.shape, call.rope.shape[1]
    pack.require(shape.width_refusal("latent", width, shape.VECTOR, shape.MAX_LATENT_WIDTH))
    pack.require(shape.rope_refusal("rope", rope_width))
    keys = pack_keys(call, pack.view("latent", latent) + pack.view("rope", call.rope))
    rotary = pack.rotary(call.rotary, rope_width)
    # Last, because it may launch a GEMM. The product must outlive the launch below.
    queries, _product = _queries(call, target)
    tail = _TWO_INTS.pack(tokens, latent.dtype == torch.float16)
    target.launch(keys + queries + rotary + tail)


def _queries(call: RopeStore, target: Target) -> tuple[bytes, Tensor | None]:
    query, width = call.query, call.latent.shape[1]
    if query is None:
        return bytes(QUERIES.size), None
    tokens, heads, head_width = query.shape
    nope = head_width - call.rope.shape[1]
    pack.require(
        shape.width_refusal("query without RoPE", nope, shape.VECTOR, shape.MAX_LATENT_WIDTH)
    )
    if tokens * heads * (shape.MAX_LATENT_WIDTH // shape.VECTOR) > pack.MAX_COUNT:
        raise mismatch("query", "fewer than 2^25 heads over all tokens", tokens * heads)
    source = pack.view("query", query)
    if call.decode is None or not call.decode.out.shape[0]:
        return QUERIES.pack(source, 0, 0, False, heads, nope, width, 0, False), None
    w_uk, out, scale = call.decode
    decodes, destination = out.shape[0], pack.view("decode_query", out, 8 * out.element_size())
    absorbed_by = product = None
    by_column = w_uk.stride(2) != 1  # as SGLang keeps it
    rows = w_uk.transpose(1, 2) if by_column else w_uk
    if (
        absorbs(target, decodes * heads, nope, scale is not None)
        and not (nope % _ABSORB_TILE or width % _ABSORB_TILE)
        and pack.is_aligned(rows)
    ):
        absorbed_by = rows
    else:
        replay.other_work()
        product = None if scale is None else query.new_empty(decodes, heads, width)
        result = out[..., :width] if product is None else product
        torch.bmm(query[:decodes, :, :nope].transpose(0, 1), w_uk, out=result.transpose(0, 1))
    views = source + pack.view("w_uk", absorbed_by) + pack.view("product", product) + destination
    return pack_queries(views, call.decode, by_column), product
