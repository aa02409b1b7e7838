"""The native back end: vets what only kernels care about, and packs csrc's parameter structs."""

import struct
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from mlafuse.errors import InputError
from mlafuse.formats import CacheLayout, Quant, ScaleLayout, shape
from mlafuse.formats.indexer import ROPE_WIDTH
from mlafuse.ops import replay
from mlafuse.ops.calls import Gather, Indexer, NormQuant, RopeStore, Rotary, Store
from mlafuse.ops.checks import mismatch
from mlafuse.ops.library import Library
from mlafuse.ops.quantiser import FP8_DTYPES, Quantiser

_VIEW = struct.Struct("Pqq")
_INDICES = struct.Struct("Pqii")
_QUANTISER = struct.Struct("fiffii")
_NORM_QUANT = struct.Struct("144sPP24sf6i0P")
_CACHE = struct.Struct("24s24sP24s6i")
_KEYS = struct.Struct(f"96sP{_CACHE.size}sfii0P")
_QUERIES = struct.Struct("96sPfi5i0P")
_ROTARY = struct.Struct("24s24s4i")
_TWO_INTS = struct.Struct("2i")
_INDEXER = struct.Struct(f"168sPP24s{_ROTARY.size}s24s3f8i0P")
_CONCAT_K = struct.Struct("72s4i")
_GATHER_KV = struct.Struct("96s6i")

SCALINGS = (
    *(Quant.NONE, Quant.FP8_STATIC, Quant.FP8_TOKEN, Quant.FP8_GROUP64, Quant.FP8_GROUP128),
    *(Quant.MXFP8, Quant.MXFP4, Quant.NVFP4),
)
SCALE_LAYOUTS = {ScaleLayout.PACKED: 1, ScaleLayout.SWIZZLED: 2}  # the others go by their strides
LAYOUTS = (CacheLayout.PLAIN, CacheLayout.FP8, CacheLayout.DS_MLA)
_ABSENT = bytes(_VIEW.size)
_MAX_COUNT = 2**31 - 1
# The kernel absorbs in tiles of this many rows and columns. It beats a separate batched GEMM up to
# this many heads over all decode tokens.
_ABSORB_TILE = 32
_ABSORB_HEADS = 4096


def is_aligned(tensor: Tensor, alignment: int = 16) -> bool:
    """Whether the last dimension is dense and every row starts on a multiple of `alignment`."""
    *strides, last = tensor.stride()
    offsets = tensor.data_ptr()
    for size, stride in zip(tensor.shape, strides, strict=False):
        offsets |= stride * tensor.element_size() if size > 1 else 0
    return last == 1 and not offsets % alignment


def _address(name: str, tensor: Tensor | None, alignment: int = 16) -> int:
    if tensor is None or not tensor.numel():
        return 0
    if not is_aligned(tensor, alignment):
        got = f"strides {tensor.stride()} at storage offset {tensor.storage_offset()}"
        raise mismatch(name, f"rows aligned to {alignment} bytes", got)
    return replay.address(tensor)


def _view(name: str, tensor: Tensor | None, alignment: int = 16) -> bytes:
    if tensor is None:
        return _ABSENT
    return _VIEW.pack(_address(name, tensor, alignment), *tensor.stride()[:2])


def _scalar(scale: Tensor | None) -> int:
    return 0 if scale is None else replay.address(scale)


def _indices(tensor: Tensor) -> bytes:
    return _INDICES.pack(
        replay.address(tensor), tensor.stride(0), tensor.shape[0], tensor.dtype == torch.int64
    )


def _quantiser(q: Quantiser) -> bytes:
    fnuz = q.dtype == torch.float8_e4m3fnuz
    return _QUANTISER.pack(
        q.limit, fnuz, q.magnitude_floor, q.scale_floor, q.arithmetic, q.power_of_two
    )


def _cache(store: Store | None) -> bytes:
    if store is None:
        return bytes(_CACHE.size)
    cache, slots, layout, scale, quantiser, ownership = store
    blocks, block_size, _ = cache.shape
    capacity = blocks * block_size * ownership.ranks
    if capacity > _MAX_COUNT:
        raise mismatch("cache", f"at most {_MAX_COUNT} slots", capacity)
    address = _address("cache", cache, 8 if layout == CacheLayout.FP8 else 16)
    strides = (stride * cache.element_size() for stride in cache.stride()[:2])
    return _CACHE.pack(
        _VIEW.pack(address, *strides),
        _indices(slots),
        _scalar(scale),
        _quantiser(quantiser),
        capacity,
        *ownership,
        block_size,
        LAYOUTS.index(layout),
    )


def _rotary(rotary: Rotary | None, width: int) -> bytes:
    if rotary is None:
        return _ROTARY.pack(b"", b"", 0, width, False, False)
    positions, table, neox = rotary
    is_float = table.dtype == torch.float32
    return _ROTARY.pack(
        _indices(positions), _view("cos_sin", table), table.shape[0], width, neox, is_float
    )


def _require(refusal: str | None) -> None:
    if refusal:
        raise InputError(refusal)


class Packer(ABC):
    """The ops, for kernels that take csrc's structs: the native ones and Triton's."""

    multiplies: bool  # whether the `rope_store` kernel can apply W_UK itself

    @abstractmethod
    def _launch(self, entry: str, device: torch.device, params: bytes) -> None: ...

    def norm_quant(self, call: NormQuant) -> None:
        """As reference.norm_quant."""
        x, form, scales = call.x, call.form, call.scales
        _require(shape.norm_refusal("x", x.shape[1], form.quant.span))
        views = (
            _view("x", x)
            + _view("residual", call.residual)
            + _view("residual", call.total)
            + _view("normed", call.normed)
            + _view("quantised", call.quantised, 8)
            + _VIEW.pack(
                _scalar(scales),
                *(scales.stride() if scales is not None and scales.dim() == 2 else (0, 0)),
            )
        )
        params = _NORM_QUANT.pack(
            views,
            _address("weight", call.weight),
            _scalar(call.global_scale),
            _quantiser(call.quantiser),
            call.eps,
            *x.shape,
            SCALINGS.index(form.quant),
            SCALE_LAYOUTS.get(form.layout, 0),
            call.weight.dtype == torch.float32,
            x.dtype == torch.float16,
        )
        self._launch("norm_quant", x.device, params)

    def rope_store(self, call: RopeStore) -> None:
        """As reference.rope_store."""
        latent = call.latent
        (tokens, width), rope_width = latent.shape, call.rope.shape[1]
        _require(shape.width_refusal("latent", width, shape.VECTOR, shape.MAX_LATENT_WIDTH))
        _require(shape.rope_refusal("rope", rope_width))
        views = (
            _view("latent", latent)
            + _view("rope", call.rope)
            + _view("latent_out", call.latent_out)
            + _view("rope_out", call.rope_out)
        )
        keys = _KEYS.pack(
            views,
            _address("weight", call.weight),
            _cache(call.store),
            call.eps,
            width,
            call.round_latent,
        )
        rotary = _rotary(call.rotary, rope_width)
        # Last, because it may launch a GEMM. The product must outlive the launch below.
        queries, _product = self._queries(call)
        tail = _TWO_INTS.pack(tokens, latent.dtype == torch.float16)
        self._launch("rope_store", latent.device, keys + queries + rotary + tail)

    def _queries(self, call: RopeStore) -> tuple[bytes, Tensor | None]:
        query, width = call.query, call.latent.shape[1]
        if query is None:
            return bytes(_QUERIES.size), None
        tokens, heads, head_width = query.shape
        nope = head_width - call.rope.shape[1]
        _require(
            shape.width_refusal("query without RoPE", nope, shape.VECTOR, shape.MAX_LATENT_WIDTH)
        )
        if tokens * heads * (shape.MAX_LATENT_WIDTH // shape.VECTOR) > _MAX_COUNT:
            raise mismatch("query", "fewer than 2^25 heads over all tokens", tokens * heads)
        source = _view("query", query)
        if call.decode is None or not call.decode.out.shape[0]:
            return _QUERIES.pack(source, 0, 0, False, heads, nope, width, 0, False), None
        w_uk, out, scale = call.decode
        decodes, target = out.shape[0], _view("decode_query", out, 8 * out.element_size())
        up = product = None
        by_column = w_uk.stride(2) != 1  # as SGLang keeps it
        rows = w_uk.transpose(1, 2) if by_column else w_uk
        if (
            self.multiplies
            and decodes * heads <= _ABSORB_HEADS
            and not (nope % _ABSORB_TILE or width % _ABSORB_TILE)
            and is_aligned(rows)
        ):
            up = rows
        else:
            replay.other_work()
            product = None if scale is None else query.new_empty(decodes, heads, width)
            result = out[..., :width] if product is None else product
            torch.bmm(query[:decodes, :, :nope].transpose(0, 1), w_uk, out=result.transpose(0, 1))
        views = source + _view("w_uk", up) + _view("product", product) + target
        limit, fnuz = FP8_DTYPES.get(out.dtype, 0), out.dtype == torch.float8_e4m3fnuz
        params = _QUERIES.pack(
            views, _scalar(scale), limit, fnuz, heads, nope, width, decodes, by_column
        )
        return params, product

    def indexer(self, call: Indexer) -> None:
        """As reference.indexer."""
        query, weights, cache, selection = call.query, call.weights, call.cache, call.selection
        tokens, heads, _ = query.shape
        blocks, block_size, _ = (0, 0, 0) if cache is None else cache.shape
        selected = 0 if selection is None else selection.shape[1]
        if blocks * block_size > _MAX_COUNT:
            raise mismatch("cache", f"at most {_MAX_COUNT} slots", blocks * block_size)
        if tokens * heads >= 2**29:
            raise mismatch("query", "fewer than 2^29 heads over all tokens", tokens * heads)
        if selected % 4:
            raise mismatch("selection", "a width that is a multiple of 4", selected)
        views = (
            _view("query", query)
            + _view("key", call.key)
            + _VIEW.pack(replay.address(weights), weights.stride(0), 1)
            + _view("query_out", call.query_out)
            + _view("weights_out", call.weights_out, 4)
            + _view("cache", None if cache is None else cache.flatten(1), 8)
            + _view("selection", selection)
        )
        params = _INDEXER.pack(
            views,
            _address("norm_weight", call.norm_weight),
            _address("norm_bias", call.norm_bias),
            b"" if call.slots is None else _indices(call.slots),
            _rotary(call.rotary, ROPE_WIDTH),
            _quantiser(call.quantiser),
            *(call.eps, call.softmax_scale, heads**-0.5),
            *(tokens, heads, selected, blocks * block_size, block_size),
            *(weights.dtype == torch.float32, call.hadamard, query.dtype == torch.float16),
        )
        self._launch("indexer", query.device, params)

    def concat_k(self, nope: Tensor, rope: Tensor, out: Tensor) -> None:
        """As reference.concat_k."""
        _require(shape.width_refusal("nope", nope.shape[2], shape.VECTOR, shape.MAX_LATENT_WIDTH))
        _require(shape.rope_refusal("rope", rope.shape[1]))
        views = _view("nope", nope) + _view("rope", rope) + _view("out", out)
        self._launch("concat_k", out.device, _CONCAT_K.pack(views, *nope.shape, rope.shape[1]))

    def gather_kv(self, call: Gather) -> None:
        """As reference.gather_kv."""
        cache, table, starts, out = call
        pages, page_size, width = cache.shape
        _require(shape.width_refusal("cache", width, shape.VECTOR, shape.MAX_NORM_WIDTH))
        if pages * page_size > _MAX_COUNT:
            raise mismatch("cache", f"at most {_MAX_COUNT} slots", pages * page_size)
        views = _view("cache", cache, 8) + _view("out", out)
        views += _VIEW.pack(replay.address(table), *table.stride()) + _indices(starts)
        types = cache.dtype == torch.float8_e4m3fnuz, out.dtype == torch.float16
        params = _GATHER_KV.pack(views, table.shape[1], *cache.shape, *types)
        self._launch("gather_kv", cache.device, params)


class Native(Packer):
    """The ops of one library."""

    def __init__(self, library: Library) -> None:
        self._library, self.multiplies = library, library.has_mma

    def _launch(self, entry: str, device: torch.device, params: bytes) -> None:
        self._library.launch(entry, device, params)
