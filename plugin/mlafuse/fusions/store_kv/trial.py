"""How `store_kv` is tried, so that every kernel behind it runs."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from mlafuse.formats import CacheLayout, MlaShape, Ownership, PageLayout
from mlafuse.formats.batches import BATCHES
from mlafuse.formats.cache import V4_LATENT, V4_TILE
from mlafuse.fusions.store_kv import spec
from mlafuse.fusions.store_kv.op import OP, store_kv
from mlafuse.hardware import Gpu
from mlafuse.plan import LayerPlan, Plan
from mlafuse.plan.guards import DTYPES
from mlafuse.runtime.readback import empty_cache, read_cache, v4_cache_in
from mlafuse.runtime.scratch import Scratch, every_value
from mlafuse.runtime.trial import DEEPSEEK, Trial


def try_store_kv(scratch: Scratch, shape: MlaShape, layout: CacheLayout) -> list[Tensor]:
    """A store in which some slots are reserved, or another rank's."""
    width, rope = shape.kv_lora_rank, shape.qk_rope_head_dim
    # The large batch leaves its last block short of a warp.
    tokens = BATCHES[-1] - 1 if scratch.full else 7
    cache = empty_cache(layout, tokens + 1, 1, width, rope, scratch.dtype, scratch.fp8)
    cache, keys = cache.to(scratch.device), scratch.random(tokens, width + rope)
    slots = scratch.shuffled(tokens) if scratch.full else scratch.tensor([0, 2, 3, 4, 8, 10, 14])
    store_kv(
        cache,
        slots,
        latent=keys[:, :width],
        rope=keys[:, width:],
        layout=layout,
        scale=scratch.tensor([0.3]) if scratch.full else None,
        ue8m0=scratch.full,
        fast_math=True,
        ownership=Ownership(reserved=1, ranks=1 if scratch.full else 2),
    )
    return list(read_cache(scratch.read(cache), layout, width))


def try_every_fp8(scratch: Scratch) -> list[Tensor]:
    """Every value through the FP8 encoder."""
    cache = empty_cache(CacheLayout.FP8, 128, 1, 512, 64, scratch.dtype, scratch.fp8).to(
        scratch.device
    )
    latent = every_value(scratch).view(128, 512).to(scratch.device)
    store_kv(cache, scratch.tensor(range(128)), latent, latent[:, :64], CacheLayout.FP8)
    return [cache.cpu().view(torch.uint8)]


def try_store_v4(scratch: Scratch) -> list[Tensor]:
    """DeepSeek-V4's pages, padding included. Some tiles lie under the scale's floor."""
    layout = PageLayout.DS_V4
    tokens, block_size = (BATCHES[-1] - 1, 64) if scratch.full else (7, 2)
    size = tokens // block_size + 1, layout.page_stride_bytes(block_size)
    memory = torch.full(size, 0xA5, dtype=torch.uint8, device="cpu").to(scratch.device)
    cache = v4_cache_in(memory, block_size).view(scratch.fp8)
    spreads = 1.0, 1e-5, 300.0, 0.0, 1e-4, 0.02, 9.0, 1.0
    keys = torch.cat([scratch.random(tokens, V4_TILE, spread=spread) for spread in spreads], 1)
    slots = scratch.shuffled(tokens) if scratch.full else scratch.tensor([0, 2, 3, 4, -1, 10, 14])
    store_kv(
        cache,
        slots,
        latent=keys[:, :V4_LATENT],
        rope=keys[:, V4_LATENT:],
        layout=layout,
        ownership=Ownership(reserved=1, ranks=1 if scratch.full else 2),
    )
    return [scratch.read(memory)]


def _trial(dtype: str, *shapes: object) -> Trial:
    return Trial(OP, dtype, try_store_kv, shapes)


def every_kernel(gpu: Gpu) -> Iterator[Trial]:
    """The trials of `mlafuse check`."""
    yield Trial(OP, "bfloat16", try_every_fp8, tolerance=0, one_pass=True)
    for dtype, layout in itertools.product(DTYPES, CacheLayout):
        yield _trial(dtype, DEEPSEEK, layout)
    for dtype in DTYPES:
        yield Trial(OP, dtype, try_store_v4, tolerance=0)


def of_layer(plan: Plan, planned: LayerPlan) -> Iterator[tuple[str, Trial]]:
    """The trials that a planned layer needs, each beside a fusion that rests on it."""
    mla = planned.layer.mla
    if mla and planned.has(spec.STORE_KV.name):
        yield spec.STORE_KV.name, _trial(planned.layer.dtype, mla.shape, mla.cache.layout)
