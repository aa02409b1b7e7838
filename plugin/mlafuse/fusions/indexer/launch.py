"""`indexer` on the native kernels and on Triton's, which take the same parameters."""

import struct

import torch

from mlafuse.formats.indexer import ROPE_WIDTH
from mlafuse.fusions.indexer.call import Indexer
from mlafuse.runtime import pack, replay
from mlafuse.runtime.checks import mismatch
from mlafuse.runtime.op import Target

_INDEXER = struct.Struct(f"168sPP24s{pack.ROTARY.size}s24s3f8i0P")


def indexer(call: Indexer, target: Target) -> None:
    """Vet what only kernels care about, pack their parameters, and launch."""
    query, weights, cache, selection = call.query, call.weights, call.cache, call.selection
    tokens, heads, _ = query.shape
    blocks, block_size, _ = (0, 0, 0) if cache is None else cache.shape
    selected = 0 if selection is None else selection.shape[1]
    if blocks * block_size > pack.MAX_COUNT:
        raise mismatch("cache", f"at most {pack.MAX_COUNT} slots", blocks * block_size)
    if tokens * heads >= 2**29:
        raise mismatch("query", "fewer than 2^29 heads over all tokens", tokens * heads)
    if selected % 4:
        raise mismatch("selection", "a width that is a multiple of 4", selected)
    views = (
        pack.view("query", query)
        + pack.view("key", call.key)
        + pack.VIEW.pack(replay.address(weights), weights.stride(0), 1)
        + pack.view("query_out", call.query_out)
        + pack.view("weights_out", call.weights_out, 4)
        + pack.view("cache", None if cache is None else cache.flatten(1), 8)
        + pack.view("selection", selection)
    )
    params = _INDEXER.pack(
        views,
        pack.aligned_address("norm_weight", call.norm_weight),
        pack.aligned_address("norm_bias", call.norm_bias),
        b"" if call.slots is None else pack.indices(call.slots),
        pack.rotary(call.rotary, ROPE_WIDTH),
        pack.quantiser(call.quantiser),
        *(call.eps, call.softmax_scale, heads**-0.5),
        *(tokens, heads, selected, blocks * block_size, block_size),
        *(weights.dtype == torch.float32, call.hadamard, query.dtype == torch.float16),
    )
    target.launch(params)
