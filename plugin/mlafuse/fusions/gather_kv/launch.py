"""`gather_kv` on the native kernels and on Triton's, which take the same parameters."""

import struct

import torch

from mlafuse.formats import shape
from mlafuse.fusions.gather_kv.call import Gather
from mlafuse.runtime import pack, replay
from mlafuse.runtime.checks import mismatch
from mlafuse.runtime.op import Target

_GATHER_KV = struct.Struct("96s6i")


def gather_kv(call: Gather, target: Target) -> None:
    """Vet what only kernels care about, pack their parameters, and launch."""
    cache, table, starts, out = call
    pages, page_size, width = cache.shape
    pack.require(shape.width_refusal("cache", width, shape.VECTOR, shape.MAX_NORM_WIDTH))
    if pages * page_size > pack.MAX_COUNT:
        raise mismatch("cache", f"at most {pack.MAX_COUNT} slots", pages * page_size)
    views = pack.view("cache", cache, 8) + pack.view("out", out)
    views += pack.VIEW.pack(replay.address(table), *table.stride()) + pack.indices(starts)
    types = cache.dtype == torch.float8_e4m3fnuz, out.dtype == torch.float16
    params = _GATHER_KV.pack(views, table.shape[1], *cache.shape, *types)
    target.launch(params)
