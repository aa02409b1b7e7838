"""The steps that several ops' references share, in plain PyTorch."""

import torch
from torch import Tensor

from mlafuse.formats import Ownership
from mlafuse.runtime.quantiser import FP8_DTYPES, LARGEST_MAGNITUDE, Arithmetic, Quantiser


def rms_norm(x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    """Computed in float32 and rounded once."""
    x = x.float()
    return (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight.float()).to(dtype)


def to_fp8(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds to nearest even and saturates."""
    return x.clamp(-FP8_DTYPES[dtype], FP8_DTYPES[dtype]).to(dtype)


def quantise(x: Tensor, group_size: int, quantiser: Quantiser) -> tuple[Tensor, Tensor]:
    """FP8 values like `x`, and one float32 scale for each group of a row."""
    groups = x.float().unflatten(-1, (-1, group_size))
    magnitude = groups.abs().nan_to_num(0).amax(-1, keepdim=True)
    magnitude = magnitude.clamp(quantiser.magnitude_floor, LARGEST_MAGNITUDE)
    # A tensor, because on a GPU torch divides by a number through its reciprocal.
    limit = torch.full_like(magnitude, quantiser.limit)
    if quantiser.arithmetic == Arithmetic.MULTIPLIER:
        multiplier = magnitude.reciprocal() * limit
        scale, values = multiplier.reciprocal(), groups * multiplier
    else:
        # A GPU's fast reciprocal may be a unit off this one, and then rounds a tie the other way.
        fast = quantiser.arithmetic >= Arithmetic.FAST_RECIPROCAL
        scale = magnitude * limit.reciprocal() if fast else magnitude / limit
        scale = scale.clamp(min=quantiser.scale_floor)
        if quantiser.power_of_two:
            scale = ((scale.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
        if quantiser.arithmetic == Arithmetic.FAST_MULTIPLIER:
            values = groups * (limit * magnitude.reciprocal())
        else:
            divides = quantiser.arithmetic == Arithmetic.DIVIDE
            values = groups / scale if divides else groups * scale.reciprocal()
    return to_fp8(values, quantiser.dtype).flatten(-2), scale.squeeze(-1)


def scatter(rows: Tensor, cache: Tensor, slots: Tensor, ownership: Ownership) -> None:
    """Write each row to its slot, unless that is outside the cache or not this rank's."""
    capacity = cache.shape[0] * cache.shape[1]
    if not capacity:
        return
    # Dropping the skipped tokens would synchronise. They repeat a stored token's write instead,
    # and when no token is stored, all of them write back what is there.
    reserved, ranks, rank = ownership
    stored = (slots >= reserved) & (slots < capacity * ranks) & (slots % ranks == rank)
    source = torch.where(
        stored, torch.arange(len(slots), device=slots.device), stored.int().argmax()
    )
    slots = (slots[source] // ranks).clamp(0, capacity - 1)
    where = slots // cache.shape[1], slots % cache.shape[1]
    cache[where] = torch.where(stored[source, None], rows[source], cache[where])
