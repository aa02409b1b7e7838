"""One call of `gather_kv`, outputs included, and the checks that hold for every back end."""

from typing import NamedTuple

import torch
from torch import Tensor

from mlafuse.runtime.checks import HALVES, INDEX_DTYPES, expect, writable
from mlafuse.runtime.quantiser import FP8_DTYPES


class Gather(NamedTuple):
    """Request i has `starts[i + 1] - starts[i]` live tokens, in the pages that `table[i]` lists."""

    cache: Tensor
    table: Tensor
    starts: Tensor
    out: Tensor


def check_gather_kv(call: Gather) -> None:
    """Vet a call of `gather_kv`."""
    cache, table, starts, out = call
    expect("cache", cache, ("pages", "page_size", "width"), FP8_DTYPES, cache.device)
    expect("table", table, ("requests", "pages"), (torch.int32,), cache.device, dense=False)
    expect("starts", starts, (table.shape[0] + 1,), INDEX_DTYPES, cache.device, dense=False)
    expect("out", out, cache.shape, HALVES, cache.device)
    writable("out", out)
