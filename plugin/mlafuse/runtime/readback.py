"""Reads back what the ops write, as a consumer would."""

import torch
from torch import Tensor

from mlafuse.formats import Activation, CacheLayout, PageLayout, Quant, ScaleLayout
from mlafuse.formats.cache import TILE, V4_LATENT, V4_SCALE_BYTES, V4_TILE, V4_VALUE_BYTES
from mlafuse.formats.indexer import WIDTH

_FP4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def relative_error(got: Tensor, want: Tensor) -> float:
    """The norm of the difference over that of `want`. NaN anywhere gives NaN."""
    got, want = got.float(), want.float()
    return float((got - want).norm() / want.norm().clamp(min=1e-30))


def dequantise(values: Tensor, scales: Tensor, form: Activation) -> Tensor:
    """The float32 rows that `values` and `scales` stand for, before NVFP4's global scale."""
    if form.quant.block_size:
        return _from_blocks(values, scales, form)
    if not form.quant.group_size:
        return values.float() * scales
    groups = values.float().unflatten(1, (-1, form.quant.group_size))
    if form.layout == ScaleLayout.PACKED:
        exponents = torch.stack([scales >> shift & 0xFF for shift in (0, 8, 16, 24)], -1)
        scales = torch.exp2(exponents.flatten(1)[:, : groups.shape[1]] - 127.0)
    return (groups * scales[..., None]).flatten(1)


def fp4_values(pairs: Tensor) -> Tensor:
    """Rows of FP4, two values to a byte, in float32."""
    table = torch.tensor([*_FP4, *(-size for size in _FP4)], device=pairs.device)
    return table[torch.stack([pairs & 15, pairs >> 4], -1).flatten(1).long()]


def _from_blocks(values: Tensor, scales: Tensor, form: Activation) -> Tensor:
    values = fp4_values(values) if form.quant.is_fp4 else values.float()
    blocks = values.unflatten(1, (-1, form.quant.block_size))
    factors = scales.float() if form.quant == Quant.NVFP4 else torch.exp2(scales.float() - 127)
    if form.layout == ScaleLayout.SWIZZLED:
        tiles = factors.view(-1, factors.shape[1] // 4, 32, 4, 4).transpose(1, 3)
        factors = tiles.reshape(factors.shape)[: len(blocks), : blocks.shape[1]]
    return (blocks * factors[..., None]).flatten(1)


def empty_cache(
    layout: CacheLayout,
    blocks: int,
    block_size: int,
    latent: int,
    rope: int,
    dtype: torch.dtype,
    fp8_dtype: torch.dtype,
) -> Tensor:
    """A cache of zeros on the CPU."""
    size = blocks, block_size, layout.row_bytes(latent, rope)
    element = {CacheLayout.PLAIN: dtype, CacheLayout.FP8: fp8_dtype}.get(layout, torch.uint8)
    return torch.zeros(size, dtype=torch.uint8, device="cpu").view(element)


def read_cache(cache: Tensor, layout: CacheLayout, latent: int) -> tuple[Tensor, Tensor]:
    """Every slot's latent and RoPE part in float32. The fp8 layout's one scale is not applied."""
    rows = cache.flatten(0, 1)
    if layout != CacheLayout.DS_MLA:
        return rows[:, :latent].float(), rows[:, latent:].float()
    tail = latent + 4 * latent // TILE
    tiles = rows.view(torch.float8_e4m3fn)[:, :latent].float().unflatten(1, (-1, TILE))
    scales = rows.view(torch.float32)[:, latent // 4 : tail // 4, None]
    return (tiles * scales).flatten(1), rows.view(torch.bfloat16)[:, tail // 2 :].float()


def empty_v4_cache(*, pages: int, page_size: int, device: torch.device) -> Tensor:
    """DeepSeek-V4's cache, of zeros, with the hosts' padding between its pages."""
    size = pages, PageLayout.DS_V4.page_stride_bytes(page_size)
    return v4_cache_in(torch.zeros(size, dtype=torch.uint8, device="cpu").to(device), page_size)


def v4_cache_in(memory: Tensor, page_size: int) -> Tensor:
    """DeepSeek-V4's cache as a view of `memory`, which has a row of bytes for each padded page."""
    return memory[:, : page_size * (V4_VALUE_BYTES + V4_SCALE_BYTES)].unflatten(1, (page_size, -1))


def v4_fields(cache: Tensor) -> tuple[Tensor, Tensor]:
    """Every slot's 576 bytes of values and 8 bytes of scales, from DeepSeek-V4's cache."""
    pages, edge = cache.view(torch.uint8).flatten(1), cache.shape[1] * V4_VALUE_BYTES
    return pages[:, :edge].reshape(-1, V4_VALUE_BYTES), pages[:, edge:].reshape(-1, V4_SCALE_BYTES)


def read_v4_cache(cache: Tensor) -> tuple[Tensor, Tensor]:
    """Every slot's latent and RoPE part in float32, from DeepSeek-V4's cache."""
    values, exponents = v4_fields(cache)
    fp8 = torch.float8_e4m3fn if cache.dtype == torch.uint8 else cache.dtype
    tiles = values[:, :V4_LATENT].view(fp8).float().unflatten(1, (-1, V4_TILE))
    scales = torch.exp2(exponents[:, :-1, None].float() - 127)
    return (tiles * scales).flatten(1), values[:, V4_LATENT:].view(torch.bfloat16).float()


def index_keys(cache: Tensor) -> tuple[Tensor, Tensor]:
    """Every slot's key, as bytes, and its scale, from the indexer's cache."""
    pages, edge = cache.flatten(1), cache.shape[1] * WIDTH
    return pages[:, :edge].reshape(-1, WIDTH), pages[:, edge:].flatten().view(torch.float32)
