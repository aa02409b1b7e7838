"""Time single ops beside vLLM's kernels, at a chosen context or on only some of a GPU's SMs.

    python benchmarks/beside_vllm.py decode_attention --layout fp8 --batches 1x1024 64x8192
    python benchmarks/beside_vllm.py sparse_attention --heads 8 --batches 4096x4096 4096x32768
    python benchmarks/beside_vllm.py moe_block prologue --sms 78 --batches 1 4 16

A batch is its tokens, and for attention also each one's context. The layer is one of eight ranks of
DeepSeek-V3, but for `--heads`. With 78 SMs, which CUDA rounds up, an H100 or an H200 stands
in for an H20.
"""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import product
from typing import Any
from unittest.mock import patch

import torch

from mlafuse.bench import timing
from mlafuse.formats import CacheLayout, MlaShape, Quant
from mlafuse.formats.moe import Routing
from mlafuse.fusions.steps import Ours
from mlafuse.model.layer import Mlp
from mlafuse.runtime import library, registry
from mlafuse.runtime.workload import Inputs, Workload

_CALLS = 9
_OPS = ("prologue", "decode_attention", "sparse_attention", "o_proj", "moe_block")


def _result(returned: tuple[Any, ...]) -> Any:
    """The first result of a call to the CUDA driver."""
    error, result, *_ = returned
    if error:
        raise RuntimeError(f"the CUDA driver answered {error!r}")
    return result


@contextmanager
def _on_some_sms(wanted: int) -> Iterator[None]:
    """Graphs are captured in a green context, and our grids are sized for it."""
    from cuda.bindings import driver

    torch.zeros(1, device="cuda")
    device, kind = _result(driver.cuDeviceGet(0)), driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
    whole = _result(driver.cuDeviceGetDevResource(device, kind))
    [part] = _result(driver.cuDevSmResourceSplitByCount(1, whole, 0, wanted))
    description = _result(driver.cuDevResourceGenerateDesc([part], 1))
    flags = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
    context = _result(driver.cuGreenCtxCreate(description, device, flags))
    handle = driver.cuGreenCtxStreamCreate(context, driver.CUstream_flags.CU_STREAM_NON_BLOCKING, 0)
    stream = torch.cuda.ExternalStream(int(_result(handle)))
    print(f"On {part.sm.smCount} SMs:")
    registry.forget()
    with (
        patch.object(torch.cuda.graph, "default_capture_stream", stream),
        patch.object(library, "multiprocessors", return_value=part.sm.smCount),
    ):
        yield
    registry.forget()


def _row(op: str, batch: str, *, heads: int, layout: CacheLayout, copy_gb_per_s: float) -> str:
    from mlafuse.hosts.vllm.peer import Separate

    tokens, _, context = batch.partition("x")
    work = Workload(
        hidden_size=7168,
        shape=MlaShape(heads, 1536, 512, 128, 64, 128),
        quant=Quant.FP8_GROUP128,
        layout=layout,
        index_heads=None,
        fp8=torch.float8_e4m3fn,
        device=torch.device("cuda", 0),
        projects=True,
        mlp=Mlp(256, (), experts=256, routing=Routing(8, 8, top_groups=4, scale=2.5)),
        context=int(context or 1024),
    )
    inputs = [Inputs(work, int(tokens)) for _ in range(_CALLS)]
    ours, theirs = (
        timing.time_calls([partial(getattr(steps, op), given) for given in inputs]).median
        for steps in (Ours(work), Separate(work))
    )
    row = f"{op} {batch}, {heads} heads: {ours:.1f} µs, vLLM {theirs:.1f} µs, {theirs / ours:.2f}x"
    if op != "decode_attention":
        return row
    kilobytes = int(tokens) * work.context * layout.row_bytes(512, 64) / 1e3
    return f"{row}, {kilobytes / ours / copy_gb_per_s:.0%} of copy bandwidth"


def main(arguments: Sequence[str] | None = None) -> None:
    """Print a row for each op and batch."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ops", nargs="+", choices=_OPS)
    parser.add_argument("--batches", nargs="+", default=["1", "4", "16"], metavar="TOKENS[xROWS]")
    parser.add_argument("--heads", nargs="+", type=int, default=[16], help="on the rank")
    parser.add_argument("--layout", choices=list(CacheLayout), default="16-bit")
    parser.add_argument("--sms", type=int, help="by default all")
    given = parser.parse_args(arguments)
    bandwidth, layout = timing.copy_bandwidth(), CacheLayout(given.layout)
    with _on_some_sms(given.sms) if given.sms else nullcontext():
        for op, heads, batch in product(given.ops, given.heads, given.batches):
            print(_row(op, batch, heads=heads, layout=layout, copy_gb_per_s=bandwidth), flush=True)


if __name__ == "__main__":
    main()
