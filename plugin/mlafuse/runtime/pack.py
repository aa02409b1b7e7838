"""The structs that several ops' kernels share, as bytes."""

import struct

import torch
from torch import Tensor

from mlafuse.errors import InputError
from mlafuse.runtime import replay
from mlafuse.runtime.checks import mismatch
from mlafuse.runtime.quantiser import Quantiser
from mlafuse.runtime.rotary import Rotary

VIEW = struct.Struct("Pqq")
_INDICES = struct.Struct("Pqii")
_QUANTISER = struct.Struct("fiffii")
ROTARY = struct.Struct("24s24s4i")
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
