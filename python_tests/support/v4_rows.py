"""DeepSeek-V4's cache as the hosts allocate it, keys to store, and the hosts' arithmetic."""

import torch

from mlafuse import ops
from tensors import every_value

SENTINEL = 0xA5
PAGE_BYTES = {1: 1152, 2: 1728, 64: 37440, 256: 149760}


def blank_pages(blocks, block_size, device="cpu", fill=SENTINEL):
    return torch.full((blocks, PAGE_BYTES[block_size]), fill, dtype=torch.uint8, device=device)


def as_cache(memory, block_size):
    return memory[:, : block_size * 584].unflatten(1, (block_size, 584))


def store(memory, block_size, slots, keys, dtype=torch.uint8, **options):
    """`store_kv` into the pages `memory`, which it returns."""
    cache, keys = as_cache(memory, block_size).view(dtype), keys.to(memory.device)
    ops.store_kv(cache, slots.to(memory.device), *keys.split(448, 1), "fp8_ds_v4", **options)
    return memory


def varied_keys(tokens, dtype=torch.bfloat16):
    """Tiles of sizes from 2^-40 to 2^12, one of zeros, and three around a step of the scale."""
    generator = torch.Generator().manual_seed(tokens)
    sizes = torch.randint(-40, 13, (tokens, 8, 1), generator=generator)
    tiles = torch.randn(tokens, 8, 64, generator=generator) * 2.0**sizes
    tiles[0, :4] = 0
    tiles[0, 1:4, 9] = torch.tensor([446, -448, 450])
    return tiles.flatten(1).to(dtype)


def every_finite_key(dtype):
    """Keys whose latents hold every finite value of `dtype`, in the order of its bits."""
    values = every_value(dtype).nan_to_num(0, 0, 0)
    latents = torch.cat([values, values.new_zeros(-len(values) % 448)]).view(-1, 448)
    return torch.cat([latents, latents[:, :64]], 1)


def as_the_hosts(memory, block_size, slots, keys, floor=1e-4, fp8=torch.float8_e4m3fn, limit=448):
    """What `store` should do to CPU pages, by logarithms and one token at a time."""
    for slot, key in zip(slots.tolist(), keys, strict=False):
        if not 0 <= slot < len(memory) * block_size:
            continue
        tiles = key[:448].double().view(7, 64)
        exponents = (tiles.abs().amax(1).clamp(min=floor) / limit).log2().ceil()
        codes = (tiles / 2 ** exponents[:, None]).float().to(fp8).view(torch.uint8)
        page, row = memory[slot // block_size], slot % block_size
        page[row * 576 :][:448] = codes.flatten()
        page[row * 576 :][448:576] = key[448:].bfloat16().view(torch.uint8)
        page[block_size * 576 + row * 8 :][:8] = torch.tensor([*(exponents + 127).tolist(), 0])
    return memory


def host_cases():
    """Blocks, their size, slots and bfloat16 keys, for a comparison with a host's writer."""
    every = every_finite_key(torch.bfloat16)
    yield 3, 64, torch.arange(len(every)) + 20, every
    for block_size in 2, 64, 256:
        slots = torch.randperm(9 * block_size, generator=torch.Generator().manual_seed(0))
        yield 9, block_size, slots[:16], varied_keys(16)
