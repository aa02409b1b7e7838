"""Time `decode_prologue` beside the five launches that it replaces. No host is needed."""

import argparse
import itertools
import re
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

import layers
from layers import DEEPSEEK, FP8, GLM_5, GLM_FLASH, LATENT, ROPE, random
from mlafuse import ops

_MODELS = {
    "DeepSeek": (DEEPSEEK, (16, 128, 64, 32, 8, 4)),  # Kimi-K2 has half as many heads
    "GLM-5": (GLM_5, (64, 16, 8, 4)),
    "GLM-4.7-Flash": (GLM_FLASH, (20, 5)),
}
_FORMS = {"Block FP8": "fp8-group128", "Per-token FP8": "fp8-token", "BF16": "none"}
_TOKENS, _LAYERS, _REPLAYS = (1, 2, 8, 16), 4, 4
Call = Callable[[], object]


def _norm_and_project(x: Tensor, norm: Any, residual: Tensor | None, projection: Any) -> Tensor:
    """cuBLAS's FP8 GEMM with a single scale stands in for the hosts', which read the same bytes."""
    weight, scale, form = projection
    values, _ = ops.norm_quant(x, norm[0], norm[1], form, residual)
    if scale is None:
        return values @ weight.T
    one = scale[0, :1].view(())
    return torch._scaled_mm(values, weight.T, one, one, out_dtype=x.dtype)


def separately(
    x: Tensor,
    residual: Tensor | None,
    input_norm: Any,
    a_proj: Any,
    q_norm: Any,
    q_b_proj: Any,
    kv_norm: Any,
    **rest: Any,
) -> None:
    """`decode_prologue` in the other ops and torch's GEMMs."""
    latents = _norm_and_project(x, input_norm, residual, a_proj)
    q_latent, latent, rope = latents.split_with_sizes((len(q_norm[0]), LATENT, ROPE), 1)
    query = _norm_and_project(q_latent, q_norm, None, q_b_proj).unflatten(
        1, (len(rest["w_uk"]), -1)
    )
    ops.rope_store(query, latent, rope, *kv_norm, **rest)


def _batch(tokens: int, hidden: int, heads: int) -> dict[str, Any]:
    return {
        "x": random("cuda", tokens, hidden),
        "residual": random("cuda", tokens, hidden),
        "positions": torch.randint(layers.POSITIONS, (tokens,)),
        "cache": torch.zeros(1, 64, LATENT + ROPE, dtype=FP8),
        "slots": torch.arange(tokens),
        "layout": "fp8",
        "scale": torch.ones(1),
        "decode_query": torch.empty(tokens, heads, LATENT + ROPE, dtype=FP8),
        "query_scale": torch.ones(1),
    }


def _graph(calls: list[Call], batch: dict[str, Any], filler: Tensor) -> torch.cuda.CUDAGraph:
    """Before each call L2 is flushed and the input written; after it comes one more kernel."""
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    for call in calls:
        filler.amax(1)
        batch["residual"].mul_(0.5)
        batch["x"].neg_()
        call()
        filler[0, :8].cos_()
    graph.capture_end()
    return graph


def microseconds(graphs: list[torch.cuda.CUDAGraph]) -> list[float]:
    """For each graph, the median time from a call's first kernel to the kernel after the call."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for graph in graphs:
            for _ in range(_REPLAYS):
                graph.replay()
        torch.cuda.synchronize()
    events = profiler.profiler.kineto_results.events()
    on_gpu = (each for each in events if each.device_type() == torch.autograd.DeviceType.CUDA)
    kernels = sorted((each.start_ns(), each.end_ns(), each.name()) for each in on_gpu)
    starts = [max(a[1], b[0]) for a, b in itertools.pairwise(kernels) if "neg_kernel" in a[2]]
    ends = [start for start, _, name in kernels if "cos_kernel" in name]
    spans, count = [(b - a) / 1e3 for a, b in zip(starts, ends, strict=True)], _LAYERS * _REPLAYS
    assert len(spans) == count * len(graphs), "the trace lacks kernels"
    return [statistics.median(spans[i : i + count]) for i in range(0, len(spans), count)]


def row(widths: layers.Widths, heads: int, form: str, filler: Tensor) -> list[str]:
    """For each batch size: separate launches, then fused from the residual and from a norm."""
    weights = [layers.layer(widths, heads, (form, form), "cuda") for _ in range(_LAYERS)]
    normed = [each | {"input_norm": None, "residual": None} for each in weights]
    paths = (separately, weights), (ops.decode_prologue, weights), (ops.decode_prologue, normed)
    batches = [_batch(tokens, widths.hidden, heads) for tokens in _TOKENS]
    graphs = [
        _graph([partial(op, **batch | each) for each in model], batch, filler)
        for batch in batches
        for op, model in paths
    ]
    times = [f"{each:.1f}" for each in microseconds(graphs)]
    return [" / ".join(times[i : i + len(paths)]) for i in range(0, len(times), len(paths))]


def main() -> None:
    """Print a table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern for rows, such as 'GLM-5 . 8 . BF16'")
    only = parser.parse_args().only
    torch.set_default_device("cuda")
    torch.cuda.set_stream(torch.cuda.Stream())
    filler = torch.rand(1 << 13, 1 << 12)
    print(f"{torch.cuda.get_device_name()}, µs: separate / fused / fused from a normed input\n")
    print("| Model | Heads | Weights |", *(f"{tokens} |" for tokens in _TOKENS))
    print("|---" * (3 + len(_TOKENS)) + "|")
    for model, (widths, counts) in _MODELS.items():
        for heads, (kind, form) in itertools.product(counts, _FORMS.items()):
            if re.search(only, name := f"{model} | {heads} | {kind}"):
                print("|", name, "|", " | ".join(row(widths, heads, form, filler)), "|", flush=True)


if __name__ == "__main__":
    main()
