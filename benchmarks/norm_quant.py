"""Time `norm_quant` alone, with a residual, beside a plain copy on the same GPU."""

import collections
import statistics
from collections.abc import Callable
from functools import partial

import torch

from mlafuse import ops

_WIDTH = 7168
_FORMATS = ("fp8-group128:tma:ue8m0", "fp8-group128", "fp8-token", "fp8-static")


def microseconds(calls: list[Callable[[], object]]) -> float:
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


def main() -> None:
    """Print a table."""
    random = partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    source, target = random(1 << 29), random(1 << 29)
    # Inside a graph `copy_` goes to the slower copy engines, so a kernel gets its chance too.
    copies = partial(target.copy_, source), partial(torch.neg, source, out=target)
    copy = 2 * source.nbytes / min(microseconds([each] * 4) for each in copies) / 1e3
    print(f"{torch.cuda.get_device_name()}: a copy moves {copy:.0f} GB/s\n")
    print("| Format | Tokens | µs | GB/s | Of a copy |\n|---|---|---|---|---|")
    weight, static = random(_WIDTH), torch.ones(1, device="cuda")
    for name in _FORMATS:
        for tokens in (1, 64, 4096):
            # Large inputs rotate through ten times the L2 cache. Small ones are warm, as they are
            # after the previous layer's GEMM.
            inputs = [(random(tokens, _WIDTH), random(tokens, _WIDTH)) for _ in range(4)]
            inputs = inputs * 2 if tokens > 64 else inputs * 25
            scale = static if name == "fp8-static" else None
            calls = [
                partial(ops.norm_quant, x, weight, 1e-6, name, residual, scale=scale)
                for x, residual in inputs
            ]
            time = microseconds(list(calls))
            moved = 3 * inputs[0][0].nbytes + sum(each.nbytes for each in calls[0]())
            rate = moved / time / 1e3
            print(f"| {name} | {tokens} | {time:.2f} | {rate:.0f} | {rate / copy:.0%} |")


if __name__ == "__main__":
    main()
