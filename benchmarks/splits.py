"""Time `decode_attention` under other splits than its own, alone and before `linear`.

    python benchmarks/splits.py --heads 16 --layout fp8 --batches 1x1024 4x1024 64x8192

A batch is requests x context. Each row has the error against the reference, and the share of copy
bandwidth at which the cache is read. The first row of a batch is the split in use.
"""

import argparse
from collections.abc import Iterator
from functools import partial
from itertools import product
from unittest.mock import patch

import torch

from mlafuse import ops
from mlafuse.bench import timing
from mlafuse.formats import CacheLayout, MlaShape, Quant
from mlafuse.fusions.attention import tuning
from mlafuse.fusions.steps import Ours
from mlafuse.runtime import backends, library, registry
from mlafuse.runtime.readback import relative_error
from mlafuse.runtime.workload import Inputs, Workload
from mlafuse.settings import Backend

_CALLS = 8


def _through_o_proj(given: Inputs) -> torch.Tensor:
    (x, weight, scales), attend = given.o_proj, ops.decode_attention
    overlapping = partial(attend, settled=True, overlap_next=True)
    with patch("mlafuse.fusions.attention.op.decode_attention", overlapping):
        attended = Ours(given.work).decode_attention(given)
    return ops.linear(attended.view_as(x), (weight, scales, given.work.quant), settled=True)


def rows(work: Workload, requests: int) -> Iterator[tuple[tuning.Split, float, list[float]]]:
    """Each split, its error, and µs: alone, and then with o_proj."""
    batches, attend = [Inputs(work, requests) for _ in range(_CALLS)], Ours(work).decode_attention
    with backends.using(Backend.REFERENCE, work.device):
        want = attend(batches[0])
    sms, heads = library.multiprocessors(work.device), work.shape.num_heads
    own = tuning.split(tokens=requests, requests=requests, heads=heads, layout=work.layout, sms=sms)
    others = (
        own._replace(blocks=blocks, min_tiles=tiles, start_cost=cost)
        for blocks, tiles, cost in product((sms // 2, sms, 2 * sms), (1, 2, 4), (0, 2, 4))
        if requests > 1 or cost == own.start_cost
    )
    steps = [attend]
    if requests <= 32:
        steps.append(_through_o_proj)
    for split in dict.fromkeys((own, *others)):
        registry.forget()
        with patch.object(tuning, "split", return_value=split):
            calls = ([partial(step, batch) for batch in batches] for step in steps)
            times = [timing.time_calls(call).median for call in calls]
            yield split, relative_error(attend(batches[0]), want), times
    registry.forget()


def main() -> None:
    """Print a row for each batch and split."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--heads", type=int, default=16, choices=(8, 16, 32))
    parser.add_argument("--layout", type=CacheLayout, default="16-bit", choices=list(CacheLayout))
    parser.add_argument("--batches", nargs="+", default=["1x1024", "1x8192", "16x1024", "64x8192"])
    arguments = parser.parse_args()
    shape, copy = MlaShape(arguments.heads, 1536, 512, 128, 64, 128), timing.copy_bandwidth()
    for batch in arguments.batches:
        requests, context = map(int, batch.split("x"))
        work = Workload(
            hidden_size=7168,
            shape=shape,
            quant=Quant.FP8_GROUP128,
            layout=arguments.layout,
            index_heads=None,
            fp8=torch.float8_e4m3fn,
            device=torch.device("cuda", 0),
            context=context,
        )
        kilobytes = requests * context * work.layout.row_bytes(512, 64) / 1e3
        for split, error, times in rows(work, requests):
            figures = " ".join(f"{time:7.2f}" for time in times)
            print(f"{batch} {split} {error:.2%} {kilobytes / times[0] / copy:4.0%} {figures}")


if __name__ == "__main__":
    main()
