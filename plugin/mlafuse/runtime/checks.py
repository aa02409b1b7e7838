"""Argument checks that hold for every back end. They run before anything is written."""

from collections.abc import Collection

import torch
from torch import Tensor

from mlafuse.errors import InputError

FLOAT32 = torch.finfo(torch.float32)
HALVES = (torch.bfloat16, torch.float16)
INDEX_DTYPES = (torch.int64, torch.int32)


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
