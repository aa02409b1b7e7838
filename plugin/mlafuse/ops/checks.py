"""Argument checks that hold for every back end. They run before anything is written."""

from collections.abc import Collection

import torch
from torch import Tensor

from mlafuse.errors import InputError
from mlafuse.formats import Activation, CacheLayout, Quant
from mlafuse.formats.indexer import ROPE_WIDTH, TOKEN_BYTES, WIDTH
from mlafuse.ops.calls import Gather, Indexer, RopeStore, Store
from mlafuse.ops.quantiser import FP8_DTYPES

FLOAT32 = torch.finfo(torch.float32)
_HALVES = (torch.bfloat16, torch.float16)
_INDICES = (torch.int64, torch.int32)
_EMITTED = [quant for quant in Quant if quant not in (Quant.FP8_TENSOR, Quant.OTHER)]


def name_of(dtype: torch.dtype) -> str:
    """A dtype as the plan spells it."""
    return str(dtype).removeprefix("torch.")


def mismatch(name: str, expected: object, got: object) -> InputError:
    """The error for an argument that is not what the op needs."""
    return InputError(f"{name}: expected {expected}, got {got}")


def expect(
    name: str,
    tensor: Tensor,
    shape: tuple[int | str, ...],
    dtypes: Collection[torch.dtype],
    device: torch.device,
    dense: bool = True,
) -> None:
    """Vet one tensor. A string in `shape` names a size that may be anything."""
    if tensor.dtype not in dtypes:
        raise mismatch(name, "dtype " + " or ".join(map(str, dtypes)), tensor.dtype)
    sizes = tensor.shape
    if sizes != shape and (
        len(sizes) != len(shape)
        or [None for want, size in zip(shape, sizes, strict=True) if _differs(want, size)]
    ):
        raise mismatch(name, f"shape [{', '.join(map(str, shape))}]", list(sizes))
    if tensor.device != device:
        raise mismatch(name, f"device {device}", tensor.device)
    if dense and tensor.stride(-1) != 1 and sizes[-1] > 1 and tensor.numel():
        raise mismatch(name, "stride 1 in the last dimension", f"strides {tensor.stride()}")


def _differs(want: int | str, size: int) -> bool:
    return not isinstance(want, str) and want != size


def writable(name: str, tensor: Tensor) -> None:
    """Vet a tensor that is written."""
    if 0 in tensor.stride() and tensor.numel():
        repeats = (
            size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
        if any(repeats):
            raise mismatch(name, "rows that do not overlap", f"strides {tensor.stride()}")


def epsilon(name: str, eps: float, noun: str = "a number") -> None:
    """Vet a norm's epsilon, which the kernels take as float32."""
    if eps < 0:
        raise mismatch(name, f"{noun} that is not negative", eps)
    if not eps <= FLOAT32.max:
        raise mismatch(name, f"{noun} that is finite in float32", eps)


def _scalar(name: str, scale: Tensor | None, wanted: bool, why: str, device: torch.device) -> None:
    if (scale is not None) != wanted:
        got = "None" if scale is None else "a tensor"
        raise mismatch(name, f"{'a tensor' if wanted else 'None'} for {why}", got)
    if scale is not None:
        expect(name, scale, (1,) * scale.dim(), (torch.float32,), device, dense=False)


def norm_quant(
    x: Tensor,
    weight: Tensor,
    eps: float,
    form: Activation,
    residual: Tensor | None,
    scale: Tensor | None,
    fp8_dtype: torch.dtype,
) -> None:
    """Vet the inputs of `norm_quant`."""
    device = x.device
    expect("x", x, ("tokens", "width"), _HALVES, device)
    width, group = x.shape[1], form.quant.span or 1
    if form.quant not in _EMITTED:
        raise mismatch("format", "one of " + ", ".join(_EMITTED), form.quant)
    if width % group or not width:
        raise mismatch("x", f"a width that is a positive multiple of {group} for {form}", width)
    epsilon("eps", eps)
    if fp8_dtype not in FP8_DTYPES:
        raise mismatch("fp8_dtype", " or ".join(map(str, FP8_DTYPES)), fp8_dtype)
    expect("weight", weight, (width,), (x.dtype, torch.float32), device)
    if residual is not None:
        expect("residual", residual, x.shape, (x.dtype,), device)
        writable("residual", residual)
    wanted = scale is not None if form.quant == Quant.NVFP4 else form.quant == Quant.FP8_STATIC
    _scalar("scale", scale, wanted, form.quant, device)


def _store(store: Store, latent: Tensor, rope_width: int) -> None:
    cache, slots, layout, scale, _, (reserved, ranks, rank) = store
    if not (0 <= reserved < 2**31 and 0 <= rank < ranks < 2**31):
        raise mismatch("ownership", "reserved >= 0 and 0 <= rank < ranks", store.ownership)
    (tokens, width), device = latent.shape, latent.device
    if against := layout.refusal(width, rope_width):
        raise InputError(f"latent, rope: {against}")
    if layout == CacheLayout.PLAIN:
        dtypes: Collection[torch.dtype] = (latent.dtype,)
    else:
        dtypes = FP8_DTYPES if layout == CacheLayout.FP8 else (torch.uint8, torch.float8_e4m3fn)
    row = layout.row_bytes(width, rope_width) // cache.element_size()
    expect("cache", cache, ("blocks", "block_size", row), dtypes, device)
    writable("cache", cache)
    expect("slots", slots, ("tokens",), _INDICES, device, dense=False)
    if slots.shape[0] > tokens:
        raise mismatch("slots", f"at most {tokens}, one for each row of latent", slots.shape[0])
    if scale is not None:
        _scalar("scale", scale, True, layout, device)


def rope_store(call: RopeStore) -> None:
    """Vet a call of `rope_store` or `store_kv`."""
    latent, device = call.latent, call.latent.device
    expect("latent", latent, ("tokens", "width"), _HALVES, device)
    (tokens, width), dtype = latent.shape, (latent.dtype,)
    expect("rope", call.rope, (tokens, "rope_width"), dtype, device)
    rope_width = call.rope.shape[1]
    if call.store:
        _store(call.store, latent, rope_width)
    if call.weight is not None:
        expect("weight", call.weight, (width,), dtype, device)
    epsilon("eps", call.eps)
    if call.rotary:
        positions, table, _ = call.rotary
        expect("positions", positions, (tokens,), _INDICES, device, dense=False)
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
        _scalar("query_scale", scale, out.dtype in FP8_DTYPES, f"a {out.dtype} query", device)


def indexer(call: Indexer) -> None:
    """Vet the inputs of `indexer`."""
    query, device, floats = call.query, call.query.device, (torch.float32,)
    expect("query", query, ("tokens", "heads", WIDTH), _HALVES, device)
    (tokens, heads, _), dtype = query.shape, (query.dtype,)
    if not heads:
        raise mismatch("query", "one head or more", list(query.shape))
    expect("key", call.key, (tokens, WIDTH), dtype, device)
    expect("weights", call.weights, (tokens, heads), dtype + floats, device)
    expect("norm_weight", call.norm_weight, (WIDTH,), floats, device)
    expect("norm_bias", call.norm_bias, (WIDTH,), floats, device)
    epsilon("eps", call.eps)
    if not abs(call.softmax_scale) <= FLOAT32.max:
        raise mismatch("softmax_scale", "a number that is finite in float32", call.softmax_scale)
    if call.quantiser.dtype not in FP8_DTYPES:
        raise mismatch("fp8_dtype", " or ".join(map(str, FP8_DTYPES)), call.quantiser.dtype)
    positions, table, _ = call.rotary
    expect("positions", positions, (tokens,), _INDICES, device, dense=False)
    expect("cos_sin", table, ("positions", ROPE_WIDTH), dtype + floats, device)
    if not table.shape[0]:
        raise mismatch("cos_sin", "one row or more", list(table.shape))
    if call.selection is not None:
        expect("selection", call.selection, (tokens, "selected"), (torch.int32,), device)
        writable("selection", call.selection)
    if call.cache is None:
        return
    cache, slots = call.cache, call.slots
    expect("cache", cache, ("blocks", "block_size", TOKEN_BYTES), (torch.uint8,), device)
    writable("cache", cache)
    if cache.shape[1] > 1 and cache.stride(1) != TOKEN_BYTES:
        raise mismatch("cache", "pages without gaps", f"strides {cache.stride()}")
    if slots is None:
        raise mismatch("slots", "a tensor, since cache is given", None)
    expect("slots", slots, ("tokens",), _INDICES, device, dense=False)
    if slots.shape[0] > tokens:
        raise mismatch("slots", f"at most {tokens}, one for each row of key", slots.shape[0])


def concat_k(nope: Tensor, rope: Tensor) -> None:
    """Vet the inputs of `concat_k`."""
    expect("nope", nope, ("tokens", "heads", "width"), _HALVES, nope.device)
    expect("rope", rope, (nope.shape[0], "rope_width"), (nope.dtype,), nope.device)


def gather_kv(call: Gather) -> None:
    """Vet a call of `gather_kv`."""
    cache, table, starts, out = call
    expect("cache", cache, ("pages", "page_size", "width"), FP8_DTYPES, cache.device)
    expect("table", table, ("requests", "pages"), (torch.int32,), cache.device, dense=False)
    expect("starts", starts, (table.shape[0] + 1,), _INDICES, cache.device, dense=False)
    expect("out", out, cache.shape, _HALVES, cache.device)
    writable("out", out)
