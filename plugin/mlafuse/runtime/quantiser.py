"""A quantiser's arithmetic as numbers, which every back end reads."""

import functools
from dataclasses import dataclass
from enum import IntEnum

import torch

from mlafuse.formats import Activation, CacheLayout, Quant, Rule, ScaleLayout
from mlafuse.formats.activation import SWIZZLE_ROWS
from mlafuse.hardware.gpus import FP8_LIMITS

FP8_DTYPES = {getattr(torch, name): limit for name, limit in FP8_LIMITS.items()}
# Larger magnitudes, infinity among them, saturate instead of making the scale infinite.
LARGEST_MAGNITUDE = 2.0**120
_TINY = torch.finfo(torch.float32).tiny


class Arithmetic(IntEnum):
    """How a value meets its scale `s`. The numbers are those of csrc/common/fp8.cuh."""

    DIVIDE = 0  # x / s
    RECIPROCAL = 1  # x * (1 / s)
    MULTIPLIER = 2  # x * (limit / magnitude)
    # The last two again, with s = magnitude * (1 / limit) and the GPU's approximate reciprocal.
    FAST_RECIPROCAL = 3
    FAST_MULTIPLIER = 4


@dataclass(frozen=True)
class Quantiser:
    """s = max(max(magnitude, magnitude_floor) / limit, scale_floor), maybe rounded up."""

    dtype: torch.dtype
    arithmetic: Arithmetic
    magnitude_floor: float = 0.0
    scale_floor: float = 0.0
    power_of_two: bool = False

    @property
    def limit(self) -> float:
        """The largest magnitude that is stored."""
        return FP8_DTYPES[self.dtype]


@functools.cache
def for_activation(form: Activation, dtype: torch.dtype) -> Quantiser:
    """The quantiser of `form`, which `for_tokens` has made specific."""
    if form.quant.block_size:  # microscaling knows no e4m3fnuz
        return Quantiser(torch.float8_e4m3fn, Arithmetic.RECIPROCAL)
    if form.rule == Rule.GROUP:
        floor = 1e-10 if form.ue8m0 else 0.0
        return Quantiser(dtype, Arithmetic.RECIPROCAL, 1e-10, floor, form.ue8m0)
    if form.rule == Rule.MULTIPLIER:
        return Quantiser(dtype, Arithmetic.MULTIPLIER, 1e-10)
    if form.rule == Rule.FAST_GROUP:
        fast = Arithmetic.FAST_RECIPROCAL if form.ue8m0 else Arithmetic.FAST_MULTIPLIER
        return Quantiser(dtype, fast, 1e-10, 0.0, form.ue8m0)
    if form.rule == Rule.FAST_TOKEN:
        return Quantiser(dtype, Arithmetic.FAST_RECIPROCAL, 0.0, _TINY, form.ue8m0)
    # Dividing by a power of two and multiplying by its reciprocal are the same.
    divides = form.rule == Rule.FLOORED and not form.ue8m0
    arithmetic = Arithmetic.DIVIDE if divides else Arithmetic.RECIPROCAL
    return Quantiser(dtype, arithmetic, 0.0, 1 / (512 * FP8_DTYPES[dtype]), form.ue8m0)


@functools.cache
def for_cache(
    layout: CacheLayout, dtype: torch.dtype, ue8m0: bool, fast_math: bool = False
) -> Quantiser:
    """The quantiser of a cache of `dtype`. A 16-bit cache never uses it."""
    if layout == CacheLayout.FP8:
        return Quantiser(dtype, Arithmetic.DIVIDE)
    if fast_math:
        floor = 1e-4 if ue8m0 else _TINY
        return Quantiser(torch.float8_e4m3fn, Arithmetic.FAST_RECIPROCAL, 0.0, floor, ue8m0)
    if ue8m0:
        return Quantiser(torch.float8_e4m3fn, Arithmetic.RECIPROCAL, 0.0, 1e-4, True)
    return Quantiser(torch.float8_e4m3fn, Arithmetic.DIVIDE, 0.0, _TINY)


@functools.cache
def for_indexer(dtype: torch.dtype, ue8m0: bool) -> Quantiser:
    """The quantiser of the indexer's queries and keys."""
    return Quantiser(dtype, Arithmetic.RECIPROCAL if ue8m0 else Arithmetic.DIVIDE, 1e-4, 0.0, ue8m0)


def empty_values(form: Activation, x: torch.Tensor, fp8_dtype: torch.dtype) -> torch.Tensor:
    """Memory for the rows `x`, quantised."""
    if form.quant.is_fp4:
        return x.new_empty(x.shape[0], x.shape[1] // 2, dtype=torch.uint8)
    return x.new_empty(x.shape, dtype=for_activation(form, fp8_dtype).dtype)


def empty_scales(form: Activation, tokens: int, width: int, device: torch.device) -> torch.Tensor:
    """Memory for the dynamic scales of `tokens` rows, in the consumer's layout."""
    groups = width // (form.quant.span or width)
    if form.quant.block_size:
        if form.layout == ScaleLayout.SWIZZLED:
            tokens = (tokens + SWIZZLE_ROWS - 1) // SWIZZLE_ROWS * SWIZZLE_ROWS
            groups = (groups + 3) // 4 * 4
        byte = torch.float8_e4m3fn if form.quant == Quant.NVFP4 else torch.uint8
        return torch.empty(tokens, groups, dtype=byte, device=device)
    if form.layout == ScaleLayout.ROW:
        return torch.empty(tokens, groups, dtype=torch.float32, device=device)
    pitch = tokens if form.layout == ScaleLayout.COLUMN else (tokens + 3) // 4 * 4
    packed = form.layout == ScaleLayout.PACKED
    return torch.empty_strided(
        (tokens, (groups + 3) // 4 if packed else groups),
        (1, pitch),
        dtype=torch.int32 if packed else torch.float32,
        device=device,
    )
