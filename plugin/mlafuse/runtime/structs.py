"""The structs of csrc/common that several ops' kernels take, and how to fill them from tensors."""

from typing import NamedTuple

import torch
from torch import Tensor

from mlafuse.errors import InputError
from mlafuse.runtime.checks import mismatch
from mlafuse.runtime.layout import Int64, Pointer
from mlafuse.runtime.quantiser import Quantiser
from mlafuse.runtime.rotary import Rotary

MAX_COUNT = 2**31 - 1


class View(NamedTuple):
    """Up to three dimensions, the last dense. Strides count elements; an absent one has no data."""

    data: Pointer = None
    outer: Int64 = 0
    inner: Int64 = 0


class Indices(NamedTuple):
    """A vector of int32, or of int64 if it is `wide`."""

    data: Pointer = None
    stride: Int64 = 0
    length: int = 0
    wide: bool = False


class Fp8(NamedTuple):
    """An FP8 type."""

    limit: float = 0.0
    fnuz: bool = False


class QuantiserParams(NamedTuple):
    """A Quantiser."""

    fp8: Fp8 = Fp8()
    magnitude_floor: float = 0.0
    scale_floor: float = 0.0
    arithmetic: int = 0
    power_of_two: bool = False


class RotaryParams(NamedTuple):
    """A Rotary. Without a table, nothing is rotated."""

    positions: Indices = Indices()
    table: View = View()
    rows: int = 0
    width: int = 0
    neox: bool = False
    float_table: bool = False


def is_aligned(tensor: Tensor, alignment: int = 16) -> bool:
    """Whether the last dimension is dense and every row starts on a multiple of `alignment`."""
    *strides, last = tensor.stride()
    offsets = tensor.data_ptr()
    for size, stride in zip(tensor.shape, strides, strict=False):
        offsets |= stride * tensor.element_size() if size > 1 else 0
    return last == 1 and not offsets % alignment


def aligned(name: str, tensor: Tensor | None, alignment: int = 16) -> Tensor | None:
    """A tensor whose rows must be aligned, or None for one that is absent or empty."""
    if tensor is None or not tensor.numel():
        return None
    if not is_aligned(tensor, alignment):
        got = f"strides {tensor.stride()} at storage offset {tensor.storage_offset()}"
        raise mismatch(name, f"rows aligned to {alignment} bytes", got)
    return tensor


def view(name: str, tensor: Tensor | None, alignment: int = 16) -> View:
    """A View of aligned rows, or an absent one."""
    if tensor is None:
        return View()
    return View(aligned(name, tensor, alignment), outer=tensor.stride(0), inner=tensor.stride(1))


def indices(tensor: Tensor | None) -> Indices:
    """An Indices, or an absent one."""
    if tensor is None:
        return Indices()
    return Indices(tensor, tensor.stride(0), length=len(tensor), wide=tensor.dtype == torch.int64)


def quantiser(given: Quantiser) -> QuantiserParams:
    """A quantiser as the kernels take it."""
    return QuantiserParams(
        fp8=Fp8(given.limit, fnuz=given.dtype == torch.float8_e4m3fnuz),
        magnitude_floor=given.magnitude_floor,
        scale_floor=given.scale_floor,
        arithmetic=given.arithmetic.value,
        power_of_two=given.power_of_two,
    )


def rotary(given: Rotary | None, width: int) -> RotaryParams:
    """RoPE as the kernels take it."""
    if given is None:
        return RotaryParams(width=width)
    return RotaryParams(
        positions=indices(given.positions),
        table=view("cos_sin", given.table),
        rows=len(given.table),
        width=width,
        neox=given.neox,
        float_table=given.table.dtype == torch.float32,
    )


def require(refusal: str | None) -> None:
    """Raise a refusal, if there is one."""
    if refusal:
        raise InputError(refusal)
