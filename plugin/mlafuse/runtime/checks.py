"""Argument checks that hold for every back end. They run before anything is written."""

from collections.abc import Collection

import torch
from torch import Tensor

from mlafuse.errors import InputError
from mlafuse.formats import Activation, CacheLayout, PageLayout, Quant
from mlafuse.formats.projections import BLOCK, QUANTS
from mlafuse.runtime.quantiser import FP8_DTYPES

FLOAT32 = torch.finfo(torch.float32)
HALVES = (torch.bfloat16, torch.float16)
INDEX_DTYPES = (torch.int64, torch.int32)
UE8M0 = (torch.float8_e8m0fnu, torch.uint8)  # a scale that is one byte of exponent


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


def scalar(name: str, scale: Tensor | None, wanted: bool, why: str, device: torch.device) -> None:
    """Vet a scale of one float32 value, which must be there just if it is `wanted`."""
    if (scale is not None) != wanted:
        got = "None" if scale is None else "a tensor"
        raise mismatch(name, f"{'a tensor' if wanted else 'None'} for {why}", got)
    if scale is not None:
        expect(name, scale, (1,) * scale.dim(), (torch.float32,), device, dense=False)


def cache(rows: Tensor, layout: CacheLayout, *, latent: int, rope: int, like: Tensor) -> None:
    """Vet a KV cache for a model of `like`'s dtype and device."""
    if layout == CacheLayout.PLAIN:
        dtypes: Collection[torch.dtype] = (like.dtype,)
    else:
        dtypes = FP8_DTYPES if layout == CacheLayout.FP8 else (torch.uint8, torch.float8_e4m3fn)
    row = layout.row_bytes(latent, rope) // rows.element_size()
    expect("cache", rows, ("blocks", "block_size", row), dtypes, like.device)


def pages(rows: Tensor, layout: PageLayout, *, latent: int, rope: int, like: Tensor) -> None:
    """Vet a KV cache in which each page is one run of bytes."""
    row = layout.row_bytes(latent, rope)
    expect("cache", rows, ("blocks", "block_size", row), (torch.uint8, *FP8_DTYPES), like.device)
    (blocks, block_size, _), strides = rows.shape, rows.stride()
    if blocks and block_size > 1 and strides[1] != row:
        raise mismatch("cache", f"dense pages for {layout}", f"strides {strides}")
    if blocks > 1 and strides[0] < block_size * row:
        raise mismatch("cache", "pages that do not overlap", f"strides {strides}")


def input_format(name: str, text: str) -> Activation:
    """The format of a projection's input. An error names the projection."""
    try:
        return Activation.parse(text)
    except InputError as error:
        raise InputError(f"{name}'s {error}") from None


def projection(
    name: str, weight: Tensor, scale: Tensor | None, *, quant: Quant, x: Tensor, rows: int
) -> None:
    """Vet the weights that make `rows` values of each row of `x`, and their scales."""
    width, device = x.shape[1], x.device
    if quant not in QUANTS:
        raise mismatch(name, "a format of " + ", ".join(QUANTS), quant)
    expect(name, weight, (rows, width), (x.dtype,) if quant == Quant.NONE else FP8_DTYPES, device)
    if (scale is None) != (quant == Quant.NONE):
        got = "None" if scale is None else "a tensor"
        raise mismatch(name, f"{'no ' if quant == Quant.NONE else ''}scales for {quant}", got)
    if scale is None:
        return
    size: tuple[int, ...] = (rows, 1) if scale.dim() == 2 else (rows,)
    if quant == Quant.FP8_GROUP128:
        if width % BLOCK:
            raise mismatch(name, f"a width that is a multiple of {BLOCK} for {quant}", width)
        size = -(-rows // BLOCK), width // BLOCK
    expect(f"{name}'s scales", scale, size, (torch.float32,), device, dense=False)
