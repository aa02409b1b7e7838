"""Strided tensors and the order of kernels, as in csrc/common."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from mlafuse.runtime.structs import Indices, View


@triton.jit
def pointer(address: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """A scalar address as a pointer to T."""
    return address.to(tl.pointer_type(T))


@triton.jit
def aligned(base: tl.tensor, offset: tl.tensor, T: tl.constexpr, SHIFT: tl.constexpr) -> tl.tensor:
    """`offset` bytes from `base`. `structs.view` has checked that both are multiples of 2^SHIFT."""
    # Not through `pointer`: a hint on a call is lost when the call is inlined.
    start = tl.multiple_of(base.to(tl.pointer_type(T)), 1 << SHIFT)
    return start + (offset >> SHIFT) * ((8 << SHIFT) // T.primitive_bitwidth)


@triton.jit
def vectors(base: tl.tensor, offset: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """A place from which eight values at a time are moved."""
    return aligned(base, offset, T, 3 if T.primitive_bitwidth == 8 else 4)


@triton.jit
def offset_of(view: View, T: tl.constexpr, i: tl.tensor, j: tl.tensor = 0) -> tl.tensor:
    """The bytes before row (i, j) of a view of T."""
    return (i * view.outer + j * view.inner) * (T.primitive_bitwidth // 8)


@triton.jit
def row(view: View, T: tl.constexpr, i: tl.tensor, j: tl.tensor = 0) -> tl.tensor:
    """Row (i, j) of a view of T."""
    return vectors(view.data, offset_of(view, T, i, j), T)


@triton.jit
def entry(view: View, T: tl.constexpr, i: tl.tensor, j: tl.tensor) -> tl.tensor:
    """Entry (i, j) of a matrix of T with any strides."""
    return pointer(view.data, T) + (i * view.outer + j * view.inner)


@triton.jit
def lookup(indices: Indices, i: tl.tensor) -> tl.tensor:
    """Entry i as int64, or -1 past the end. As a column, `i` would be loaded eight times over."""
    offset, inside = i * indices.stride, i < indices.length
    wide = tl.load(pointer(indices.data, tl.int64) + offset, inside & (indices.wide != 0), -1)
    narrow = tl.load(pointer(indices.data, tl.int32) + offset, inside & (indices.wide == 0), -1)
    return wide & narrow.to(tl.int64)


@triton.jit
def read_scale(address: tl.tensor) -> tl.tensor:
    """One float32, or 1 if there is none."""
    return tl.load(pointer(address, tl.float32), address != 0, 1.0)


@triton.jit
def divide(index: tl.tensor, by: tl.tensor) -> tl.tensor:
    """Quotient and remainder of numbers under 2^31, by the cheaper unsigned division."""
    whole = (index.to(tl.uint32) // tl.maximum(by, 1).to(tl.uint32)).to(tl.int32)
    return whole, index.to(tl.int32) - whole * by


@triton.jit
def pdl_wait(SM: tl.constexpr) -> None:
    """No kernel reads or writes memory before this."""
    if SM >= 90:
        gdc_wait()


@triton.jit
def pdl_launch_dependents(SM: tl.constexpr) -> None:
    """Call it only just before the last stores: see csrc/common/platform.cuh."""
    if SM >= 90:
        gdc_launch_dependents()
