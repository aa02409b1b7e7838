"""The structs that several of csrc's kernels share, as bytes."""

import struct

import torch
from torch import Tensor

from mlafuse.errors import InputError
from mlafuse.formats import CacheLayout
from mlafuse.ops import replay
from mlafuse.ops.calls import Decode, RopeStore, Rotary, Store
from mlafuse.ops.checks import mismatch
from mlafuse.ops.quantiser import FP8_DTYPES, Quantiser

VIEW = struct.Struct("Pqq")
_INDICES = struct.Struct("Pqii")
_QUANTISER = struct.Struct("fiffii")
_CACHE = struct.Struct("24s24sP24s6i")
_KEYS = struct.Struct(f"96sP{_CACHE.size}sfii0P")
QUERIES = struct.Struct("96sPfi5i0P")
ROTARY = struct.Struct("24s24s4i")
LAYOUTS = (CacheLayout.PLAIN, CacheLayout.FP8, CacheLayout.DS_MLA)
ABSENT = bytes(VIEW.size)
MAX_COUNT = 2**31 - 1


def is_aligned(tensor: Tensor, alignment: int = 16) -> bool:
    """Whether the last dimension is dense and every row starts on a multiple of `alignment`."""
    *strides, last = tensor.stride()
    offsets = tensor.data_ptr()
    for size, stride in zip(tensor.shape, strides, strict=False):
        offsets |= stride * tensor.element_size() if size > 1 else 0
    return last == 1 and not offsets % alignment


def aligned_address(name: str, tensor: Tensor | None, alignment: int = 16) -> int:
    """Of a tensor whose rows must be aligned; 0 for one that is absent or empty."""
    if tensor is None or not tensor.numel():
        return 0
    if not is_aligned(tensor, alignment):
        got = f"strides {tensor.stride()} at storage offset {tensor.storage_offset()}"
        raise mismatch(name, f"rows aligned to {alignment} bytes", got)
    return replay.address(tensor)


def view(name: str, tensor: Tensor | None, alignment: int = 16) -> bytes:
    """A View, or an absent one."""
    if tensor is None:
        return ABSENT
    return VIEW.pack(aligned_address(name, tensor, alignment), *tensor.stride()[:2])


def scalar(scale: Tensor | None) -> int:
    """The address of a scale, or 0."""
    return 0 if scale is None else replay.address(scale)


def indices(tensor: Tensor) -> bytes:
    """An Indices."""
    return _INDICES.pack(
        replay.address(tensor), tensor.stride(0), tensor.shape[0], tensor.dtype == torch.int64
    )


def quantiser(q: Quantiser) -> bytes:
    """A Quantiser."""
    fnuz = q.dtype == torch.float8_e4m3fnuz
    return _QUANTISER.pack(
        q.limit, fnuz, q.magnitude_floor, q.scale_floor, q.arithmetic, q.power_of_two
    )


def _cache(store: Store | None) -> bytes:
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


def keys(call: RopeStore, sources: bytes) -> bytes:
    """A Keys. `sources` are the views of the latent and the RoPE part."""
    return _KEYS.pack(
        sources + view("latent_out", call.latent_out) + view("rope_out", call.rope_out),
        aligned_address("weight", call.weight),
        _cache(call.store),
        call.eps,
        call.latent.shape[1],
        call.round_latent,
    )


def queries(views: bytes, decode: Decode, by_column: bool) -> bytes:
    """A Queries that makes a decode query, given its four views."""
    w_uk, out, scale = decode
    limit, fnuz = FP8_DTYPES.get(out.dtype, 0), out.dtype == torch.float8_e4m3fnuz
    return QUERIES.pack(views, scalar(scale), limit, fnuz, *w_uk.shape, out.shape[0], by_column)


def rotary(given: Rotary | None, width: int) -> bytes:
    """A Rotary."""
    if given is None:
        return ROTARY.pack(b"", b"", 0, width, False, False)
    positions, table, neox = given
    is_float = table.dtype == torch.float32
    return ROTARY.pack(
        indices(positions), view("cos_sin", table), table.shape[0], width, neox, is_float
    )


def require(refusal: str | None) -> None:
    """Raise a refusal, if there is one."""
    if refusal:
        raise InputError(refusal)
