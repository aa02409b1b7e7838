"""Time `store_kv` against the writer of whichever host is installed, for each cache layout.

    python benchmarks/store_kv.py sglang
    python benchmarks/store_kv.py vllm

Microseconds a call, in a CUDA graph of calls that each write other random slots.
"""

import argparse
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor

from backends import microseconds
from mlafuse import ops
from mlafuse.formats import CacheLayout

_TOKENS = (1, 16, 64, 256, 1024, 4096, 16384)
_SLOTS, _CALLS = 1 << 19, 16
_FP8 = torch.float8_e4m3fn
# Takes slots, latents and RoPE parts.
_Writer = Callable[[Tensor, Tensor, Tensor], None]


def _sglang(layout: CacheLayout) -> tuple[_Writer, _Writer]:
    from sglang.srt.mem_cache.memory_pool import MLATokenToKVPool

    from mlafuse.hosts.sglang.pool import fuse_store

    def write(pool: MLATokenToKVPool, slots: Tensor, latent: Tensor, rope: Tensor) -> None:
        pool.set_mla_kv_buffer(SimpleNamespace(layer_id=0), slots, latent[:, None], rope[:, None])

    dtype = torch.bfloat16 if layout == CacheLayout.PLAIN else _FP8
    scaled = {"use_dsa": True, "override_kv_cache_dim": 656} if layout == CacheLayout.DS_MLA else {}
    stock, ours = (
        MLATokenToKVPool(_SLOTS, 64, dtype, 512, 64, 1, "cuda", False, **scaled) for _ in range(2)
    )
    fuse_store(ours, layout)
    return partial(write, stock), partial(write, ours)


def _vllm(layout: CacheLayout) -> tuple[_Writer, _Writer]:
    from vllm._custom_ops import concat_and_cache_mla

    size = _SLOTS // 64, 64, layout.row_bytes(512, 64)
    cache, scale = torch.zeros(size, dtype=torch.uint8), torch.tensor(0.5)
    name = "auto" if layout == CacheLayout.PLAIN else layout.value
    cache = cache.view(torch.bfloat16) if layout == CacheLayout.PLAIN else cache
    typed = cache.view(_FP8) if layout == CacheLayout.FP8 else cache
    return (
        lambda slots, latent, rope: concat_and_cache_mla(latent, rope, cache, slots, name, scale),
        lambda slots, latent, rope: ops.store_kv(typed, slots, latent, rope, layout, scale),
    )


def _time(writer: _Writer, tokens: int) -> float:
    slots = (1 + torch.randperm(_SLOTS - 1))[: _CALLS * tokens].view(_CALLS, tokens)
    latent, rope = (torch.randn(_CALLS, tokens, each, dtype=torch.bfloat16) for each in (512, 64))
    calls = [partial(writer, *each) for each in zip(slots, latent, rope, strict=True)]
    return microseconds(calls * (8 if tokens <= 256 else 1))  # or the graph's launch takes longer


def main() -> None:
    """Print a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("host", choices=["sglang", "vllm"])
    host = parser.parse_args().host
    if host == "sglang":
        from sglang.srt.runtime_context import SpawnRanks, publish
        from sglang.srt.server_args import ServerArgs

        publish(ServerArgs(model_path="dummy"), role="scheduler", ranks=SpawnRanks(0))
    print(f"{host} / mlafuse on {torch.cuda.get_device_name()}\n")
    print("| Tokens |", " | ".join(map(str, _TOKENS)), "|\n" + "|---" * (len(_TOKENS) + 1) + "|")
    with torch.device("cuda"):
        for layout in CacheLayout:
            writers = {"sglang": _sglang, "vllm": _vllm}[host](layout)
            cells = [" / ".join(f"{_time(each, n):.2f}" for each in writers) for n in _TOKENS]
            print(f"| {layout} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
