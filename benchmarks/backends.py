"""Time every op on the native and the Triton back end.

    python benchmarks/backends.py [--vllm] [OP ...]

GPU time is from a CUDA graph of calls. Launch time is what one call costs the CPU outside a graph.
"""

import argparse
import collections
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from mlafuse import ops
from mlafuse.formats import CacheLayout
from mlafuse.runtime import backends
from mlafuse.settings import Backend

_TOKENS, _SLOTS = (1, 64, 4096), 1 << 17
_DEVICE, _FP8 = torch.device("cuda", 0), torch.float8_e4m3fn
_Call = Callable[[], object]


def _random(*size: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(size, dtype=dtype)


def _slots(tokens: int) -> Tensor:
    return torch.randperm(_SLOTS)[:tokens]


def _cache(layout: CacheLayout) -> Tensor:
    rows = torch.zeros(_SLOTS // 64, 64, layout.row_bytes(512, 64), dtype=torch.uint8)
    return rows.view(torch.bfloat16 if layout == CacheLayout.PLAIN else _FP8)


def _norm_quant(width: int, name: str, tokens: int) -> _Call:
    x, weight = _random(tokens, width), _random(width)
    residual = _random(tokens, width) if width > 2048 else None  # the query's norm has none
    scale = torch.ones(1) if name.startswith(("fp8-static", "nvfp4")) else None
    return partial(ops.norm_quant, x, weight, 1e-6, name, residual, scale=scale)


def _rope_store(heads: int, layout: CacheLayout, tokens: int) -> _Call:
    """Small batches decode; the large one is a prefill."""
    keys, scale = _random(tokens, 576), torch.ones(1)
    is_fp8 = layout == CacheLayout.FP8
    absorbed = torch.empty(tokens, heads, 576, dtype=_FP8 if is_fp8 else torch.bfloat16)
    return partial(
        ops.rope_store,
        *(_random(tokens, heads, 192), keys[:, :512], keys[:, 512:], _random(512), 1e-6),
        positions=_slots(tokens) % 4096,
        cos_sin=_random(4096, 64),
        cache=_cache(layout),
        slots=_slots(tokens),
        layout=layout,
        scale=scale,
        latent_out=_random(tokens, 512),
        rope_out=_random(tokens, 64),
        w_uk=_random(heads, 128, 512),
        decode_query=absorbed if tokens <= 64 else None,
        query_scale=torch.ones(1) if is_fp8 else None,
    )


def _store_kv(layout: CacheLayout, tokens: int) -> _Call:
    keys = _random(tokens, 512), _random(tokens, 64)
    return partial(ops.store_kv, _cache(layout), _slots(tokens), *keys, layout, torch.ones(1))


def _concat_k(tokens: int) -> _Call:
    return partial(ops.concat_k, _random(tokens, 16, 256)[..., :128], _random(tokens, 64))


def _gather_kv(tokens: int) -> _Call:
    """A request of 1,024 live tokens for each token of the batch, up to 100 of them."""
    requests = min(tokens, 100)
    table = torch.randperm(_SLOTS // 64, dtype=torch.int32)[: 16 * requests].view(requests, 16)
    starts = 1024 * torch.arange(requests + 1, dtype=torch.int32)
    return partial(ops.gather_kv, _cache(CacheLayout.FP8), table, starts, _cache(CacheLayout.PLAIN))


def _indexer(hadamard: bool, tokens: int) -> _Call:
    return partial(
        ops.indexer,
        *(_random(tokens, 64, 128), _random(tokens, 128), _random(tokens, 64)),
        *(_random(128, dtype=torch.float32), _random(128, dtype=torch.float32), 1e-6),
        softmax_scale=128**-0.5,
        positions=_slots(tokens) % 4096,
        cos_sin=_random(4096, 64),
        hadamard=hadamard,
        cache=torch.zeros(_SLOTS // 64, 64, 132, dtype=torch.uint8),
        slots=_slots(tokens),
        selection=torch.empty(tokens, 2048, dtype=torch.int32),
    )


def cases() -> Iterator[tuple[str, Callable[[int], _Call]]]:
    """Each row's name, and what makes a call of it for a number of tokens."""
    group = "fp8-group128:tma:ue8m0"
    for name in group, "fp8-token", "fp8-static", "none", "mxfp8", "mxfp4", "nvfp4:swizzled":
        yield f"norm_quant, 7168, {name}", partial(_norm_quant, 7168, name)
    for name in group, "fp8-token":
        yield f"norm_quant, 1536, {name}", partial(_norm_quant, 1536, name)
    for heads, layout in (16, CacheLayout.FP8), (16, CacheLayout.DS_MLA), (128, CacheLayout.PLAIN):
        yield f"rope_store, {heads} heads, {layout}", partial(_rope_store, heads, layout)
    for layout in CacheLayout:
        yield f"store_kv, {layout}", partial(_store_kv, layout)
    yield "concat_k", _concat_k
    yield "gather_kv", _gather_kv
    yield "indexer", partial(_indexer, False)
    yield "indexer, Hadamard", partial(_indexer, True)


def calls_of(make: Callable[[int], _Call], tokens: int) -> list[_Call]:
    """Large inputs rotate through more than the L2 cache. Small ones are warm, as in a model."""
    with torch.device(_DEVICE):
        return [make(tokens) for _ in range(4)] * (2 if tokens > 64 else 25)


def microseconds(calls: Sequence[_Call]) -> float:
    """The median time of one of `calls`, replayed in order from a CUDA graph."""
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        # Holding a few results makes the calls write to different memory.
        kept = collections.deque((call() for call in calls), maxlen=4)
    times = []
    for _ in range(15):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(1e3 * start.elapsed_time(end) / len(calls))
    kept.clear()
    return statistics.median(times)


def _launch_time(call: _Call) -> float:
    laps = []
    for _ in range(10):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(100):
            call()
        laps.append(1e4 * (time.perf_counter() - start))
    return min(laps)


def _both(measure: Callable[[], float]) -> str:
    times = []
    for backend in Backend.NATIVE, Backend.TRITON:
        with backends.using(backend, _DEVICE):
            times.append(measure())
    return f"{times[0]:.2f} / {times[1]:.2f} ({times[1] / times[0]:.2f})"


def _cell(calls: list[_Call], with_vllm: bool) -> str:
    text = _both(partial(microseconds, calls))
    if with_vllm:
        from vllm_steps import instead_of

        if steps := list(filter(None, map(instead_of, calls))):
            text += f", {microseconds(steps):.2f}"
    return text


def main() -> None:
    """Print a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ops", nargs="*", default=[""], metavar="OP", help="rows that start so")
    parser.add_argument("--vllm", action="store_true", help="also time vLLM's unfused kernels")
    options = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}: µs, native / Triton (ratio), vLLM\n")
    print("| Op |", " | ".join(map(str, _TOKENS)), "| Launch |\n" + "|---" * 5 + "|")
    for name, make in cases():
        if name.startswith(tuple(options.ops)):
            cells = [_cell(calls_of(make, each), options.vllm) for each in _TOKENS]
            cells.append(_both(partial(_launch_time, calls_of(make, 1)[0])))
            print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
