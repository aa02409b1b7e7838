"""The scratch inputs of a kernel's trial."""

import dataclasses
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from mlafuse.formats import CacheLayout
from mlafuse.formats.cache import TILE

_PERIOD = 65521  # Drawing more values is slow. As it is prime, no two rows repeat each other.


@dataclasses.dataclass
class Scratch:
    """Makes the same inputs on any device, and leaves the global generator alone."""

    device: torch.device
    dtype: torch.dtype
    fp8: torch.dtype
    full: bool = False  # which of a trial's two passes this is

    def __post_init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def random(self, *size: int, dtype: torch.dtype | None = None, spread: float = 1.0) -> Tensor:
        count = math.prod(size)
        draws = min(count, _PERIOD)
        values = torch.randn(draws, generator=self._generator, dtype=self.dtype, device="cpu")
        values = (values * spread).to(dtype or self.dtype).to(self.device)
        if count > draws:
            values = values.view(torch.uint8).repeat(count // draws + 1).view(values.dtype)
        return values[:count].view(size)

    def shuffled(self, count: int) -> Tensor:
        """Every index under `count`, once."""
        return torch.randperm(count, generator=self._generator, device="cpu").to(self.device)

    def read(self, tensor: Tensor) -> Tensor:
        """A result, on the device where this pass compares it."""
        if self.full:
            return tensor
        # Copied as it lies, so that no kernel of torch's is loaded for our sake.
        storage, place = tensor.untyped_storage().cpu(), tensor.storage_offset()
        empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
        return empty.set_(storage, place, tensor.shape, tensor.stride())

    def tensor(self, values: Sequence[float]) -> Tensor:
        dtype = torch.int64 if isinstance(values[0], int) else torch.float32
        return torch.tensor(values, dtype=dtype, device=self.device)


def every_value(scratch: Scratch) -> Tensor:
    """All 65,536 bit patterns, with NaNs made zero."""
    values = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16, device="cpu").view(scratch.dtype)
    return torch.where(values.isnan(), 0, values)


def random_cache(scratch: Scratch, layout: CacheLayout, *, pages: int, page_size: int) -> Tensor:
    """Rows with a latent of 512 and RoPE of 64. Scales are powers of two, as the hosts store."""
    size, latent, rope = (pages, page_size), 512, 64
    if layout != CacheLayout.DS_MLA:
        dtype = scratch.fp8 if layout == CacheLayout.FP8 else None
        return scratch.random(*size, latent + rope, dtype=dtype)
    parts = (
        scratch.random(*size, latent, dtype=torch.float8_e4m3fn),
        scratch.random(*size, latent // TILE, dtype=torch.float32, spread=0.5).round().exp2(),
        scratch.random(*size, rope, dtype=torch.bfloat16),
    )
    return torch.cat([part.view(torch.uint8) for part in parts], -1)
