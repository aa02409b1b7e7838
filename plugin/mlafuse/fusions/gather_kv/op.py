"""The `gather_kv` op."""

from torch import Tensor

from mlafuse.fusions.gather_kv import launch, reference
from mlafuse.fusions.gather_kv.call import Gather, check_gather_kv
from mlafuse.runtime.op import Op
from mlafuse.runtime.registry import Built, TorchOp

OP = Op(
    name="gather_kv",
    entry="gather_kv",
    reference=reference.gather_kv,
    launch=launch.gather_kv,
    triton="mlafuse.fusions.gather_kv.triton",
)


def gather_kv(cache: Tensor, table: Tensor, starts: Tensor, out: Tensor) -> None:
    """Widen the live rows of the FP8 `cache` [pages, page_size, row] into the same rows of `out`.

    `table` [requests, pages] lists each request's pages, and `starts` [requests + 1] holds the
    running sum of their lengths, from 0. Other rows of `out` keep their values, unless that sum
    reaches the number of slots: then every row is widened, which is less work.
    """
    _GATHER_KV(cache=cache, table=table, starts=starts, out=out)


def _build(cache: Tensor, table: Tensor, starts: Tensor, out: Tensor) -> Built:
    call = Gather(cache, table, starts, out)
    check_gather_kv(call)
    return Built(call, size=table.numel() * cache.numel())


_GATHER_KV = TorchOp("gather_kv", op=OP, build=_build, mutates=["out"])
