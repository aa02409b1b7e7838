"""The native back end: vets what only kernels care about, and packs csrc's parameter structs."""

import struct
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from mlafuse.formats import Quant, ScaleLayout, shape
from mlafuse.formats.indexer import ROPE_WIDTH
from mlafuse.ops import pack, replay
from mlafuse.ops.calls import Gather, Indexer, NormQuant, RopeStore
from mlafuse.ops.checks import mismatch
from mlafuse.ops.library import Library

_NORM_QUANT = struct.Struct("144sPP24sf6i0P")
_TWO_INTS = struct.Struct("2i")
_INDEXER = struct.Struct(f"168sPP24s{pack.ROTARY.size}s24s3f8i0P")
_CONCAT_K = struct.Struct("72s4i")
_GATHER_KV = struct.Struct("96s6i")

SCALINGS = (
    *(Quant.NONE, Quant.FP8_STATIC, Quant.FP8_TOKEN, Quant.FP8_GROUP64, Quant.FP8_GROUP128),
    *(Quant.MXFP8, Quant.MXFP4, Quant.NVFP4),
)
SCALE_LAYOUTS = {ScaleLayout.PACKED: 1, ScaleLayout.SWIZZLED: 2}  # the others go by their strides
_ABSORB_TILE = 32  # rows and columns of W_UK
_ABSORB_ROWS = 192  # that the native kernel can keep in registers


class Packer(ABC):
    """The ops, for kernels that take csrc's structs: the native ones and Triton's."""

    @abstractmethod
    def absorbs(self, heads: int, nope: int, quantises: bool) -> bool:
        """Whether `rope_store` beats a separate GEMM with W_UK, for `heads` over all tokens."""

    @abstractmethod
    def _launch(self, entry: str, device: torch.device, params: bytes) -> None: ...

    def norm_quant(self, call: NormQuant) -> None:
        """As reference.norm_quant."""
        x, form, scales = call.x, call.form, call.scales
        pack.require(shape.norm_refusal("x", x.shape[1], form.quant.span))
        views = (
            pack.view("x", x)
            + pack.view("residual", call.residual)
            + pack.view("residual", call.total)
            + pack.view("normed", call.normed)
            + pack.view("quantised", call.quantised, 8)
            + pack.VIEW.pack(
                pack.scalar(scales),
                *(scales.stride() if scales is not None and scales.dim() == 2 else (0, 0)),
            )
        )
        params = _NORM_QUANT.pack(
            views,
            pack.aligned_address("weight", call.weight),
            pack.scalar(call.global_scale),
            pack.quantiser(call.quantiser),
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
        pack.require(shape.width_refusal("latent", width, shape.VECTOR, shape.MAX_LATENT_WIDTH))
        pack.require(shape.rope_refusal("rope", rope_width))
        keys = pack.keys(call, pack.view("latent", latent) + pack.view("rope", call.rope))
        rotary = pack.rotary(call.rotary, rope_width)
        # Last, because it may launch a GEMM. The product must outlive the launch below.
        queries, _product = self._queries(call)
        tail = _TWO_INTS.pack(tokens, latent.dtype == torch.float16)
        self._launch("rope_store", latent.device, keys + queries + rotary + tail)

    def _queries(self, call: RopeStore) -> tuple[bytes, Tensor | None]:
        query, width = call.query, call.latent.shape[1]
        if query is None:
            return bytes(pack.QUERIES.size), None
        tokens, heads, head_width = query.shape
        nope = head_width - call.rope.shape[1]
        pack.require(
            shape.width_refusal("query without RoPE", nope, shape.VECTOR, shape.MAX_LATENT_WIDTH)
        )
        if tokens * heads * (shape.MAX_LATENT_WIDTH // shape.VECTOR) > pack.MAX_COUNT:
            raise mismatch("query", "fewer than 2^25 heads over all tokens", tokens * heads)
        source = pack.view("query", query)
        if call.decode is None or not call.decode.out.shape[0]:
            return pack.QUERIES.pack(source, 0, 0, False, heads, nope, width, 0, False), None
        w_uk, out, scale = call.decode
        decodes, target = out.shape[0], pack.view("decode_query", out, 8 * out.element_size())
        up = product = None
        by_column = w_uk.stride(2) != 1  # as SGLang keeps it
        rows = w_uk.transpose(1, 2) if by_column else w_uk
        if (
            self.absorbs(decodes * heads, nope, scale is not None)
            and not (nope % _ABSORB_TILE or width % _ABSORB_TILE)
            and pack.is_aligned(rows)
        ):
            up = rows
        else:
            replay.other_work()
            product = None if scale is None else query.new_empty(decodes, heads, width)
            result = out[..., :width] if product is None else product
            torch.bmm(query[:decodes, :, :nope].transpose(0, 1), w_uk, out=result.transpose(0, 1))
        views = source + pack.view("w_uk", up) + pack.view("product", product) + target
        return pack.queries(views, call.decode, by_column), product

    def indexer(self, call: Indexer) -> None:
        """As reference.indexer."""
        query, weights, cache, selection = call.query, call.weights, call.cache, call.selection
        tokens, heads, _ = query.shape
        blocks, block_size, _ = (0, 0, 0) if cache is None else cache.shape
        selected = 0 if selection is None else selection.shape[1]
        if blocks * block_size > pack.MAX_COUNT:
            raise mismatch("cache", f"at most {pack.MAX_COUNT} slots", blocks * block_size)
        if tokens * heads >= 2**29:
            raise mismatch("query", "fewer than 2^29 heads over all tokens", tokens * heads)
        if selected % 4:
            raise mismatch("selection", "a width that is a multiple of 4", selected)
        views = (
            pack.view("query", query)
            + pack.view("key", call.key)
            + pack.VIEW.pack(replay.address(weights), weights.stride(0), 1)
            + pack.view("query_out", call.query_out)
            + pack.view("weights_out", call.weights_out, 4)
            + pack.view("cache", None if cache is None else cache.flatten(1), 8)
            + pack.view("selection", selection)
        )
        params = _INDEXER.pack(
            views,
            pack.aligned_address("norm_weight", call.norm_weight),
            pack.aligned_address("norm_bias", call.norm_bias),
            b"" if call.slots is None else pack.indices(call.slots),
            pack.rotary(call.rotary, ROPE_WIDTH),
            pack.quantiser(call.quantiser),
            *(call.eps, call.softmax_scale, heads**-0.5),
            *(tokens, heads, selected, blocks * block_size, block_size),
            *(weights.dtype == torch.float32, call.hadamard, query.dtype == torch.float16),
        )
        self._launch("indexer", query.device, params)

    def concat_k(self, nope: Tensor, rope: Tensor, out: Tensor) -> None:
        """As reference.concat_k."""
        pack.require(
            shape.width_refusal("nope", nope.shape[2], shape.VECTOR, shape.MAX_LATENT_WIDTH)
        )
        pack.require(shape.rope_refusal("rope", rope.shape[1]))
        views = pack.view("nope", nope) + pack.view("rope", rope) + pack.view("out", out)
        self._launch("concat_k", out.device, _CONCAT_K.pack(views, *nope.shape, rope.shape[1]))

    def gather_kv(self, call: Gather) -> None:
        """As reference.gather_kv."""
        cache, table, starts, out = call
        pages, page_size, width = cache.shape
        pack.require(shape.width_refusal("cache", width, shape.VECTOR, shape.MAX_NORM_WIDTH))
        if pages * page_size > pack.MAX_COUNT:
            raise mismatch("cache", f"at most {pack.MAX_COUNT} slots", pages * page_size)
        views = pack.view("cache", cache, 8) + pack.view("out", out)
        views += pack.VIEW.pack(replay.address(table), *table.stride()) + pack.indices(starts)
        types = cache.dtype == torch.float8_e4m3fnuz, out.dtype == torch.float16
        params = _GATHER_KV.pack(views, table.shape[1], *cache.shape, *types)
        self._launch("gather_kv", cache.device, params)


class Native(Packer):
    """The ops of one library."""

    def __init__(self, library: Library) -> None:
        self.library = library

    def absorbs(self, heads: int, nope: int, quantises: bool) -> bool:
        """A GEMM's result would take another pass to be quantised."""
        wins = quantises or heads * nope <= 1 << 21
        return self.library.has_mma and nope <= _ABSORB_ROWS and wins

    def _launch(self, entry: str, device: torch.device, params: bytes) -> None:
        self.library.launch(entry, device, params)
