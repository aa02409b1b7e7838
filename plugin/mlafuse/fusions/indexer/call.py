"""One call of `indexer`, outputs included, and the checks that hold for every back end."""

from typing import NamedTuple

import torch
from torch import Tensor

from mlafuse.formats.indexer import ROPE_WIDTH, TOKEN_BYTES, WIDTH
from mlafuse.runtime.checks import (
    FLOAT32,
    HALVES,
    INDEX_DTYPES,
    epsilon,
    expect,
    mismatch,
    writable,
)
from mlafuse.runtime.quantiser import FP8_DTYPES, Quantiser
from mlafuse.runtime.rotary import Rotary


class Indexer(NamedTuple):
    """`query` goes to `query_out`, its scales and `weights` to `weights_out`, `key` to `cache`."""

    query: Tensor
    key: Tensor
    weights: Tensor
    norm_weight: Tensor
    norm_bias: Tensor
    eps: float
    softmax_scale: float
    rotary: Rotary
    hadamard: bool
    quantiser: Quantiser
    key_ue8m0: bool  # whether the key's scales are powers of two; `quantiser` says so for the query
    cache: Tensor | None
    slots: Tensor | None
    selection: Tensor | None
    query_out: Tensor
    weights_out: Tensor


def check_indexer(call: Indexer) -> None:
    """Vet the inputs of `indexer`."""
    query, device, floats = call.query, call.query.device, (torch.float32,)
    expect("query", query, ("tokens", "heads", WIDTH), HALVES, device)
    (tokens, heads, _), dtype = query.shape, (query.dtype,)
    if not heads:
        raise mismatch("query", "one head or more", list(query.shape))
    expect("key", call.key, (tokens, WIDTH), dtype, device)
    expect("weights", call.weights, (tokens, heads), dtype + floats, device)
    expect("norm_weight", call.norm_weight, (WIDTH,), floats, device)
    expect("norm_bias", call.norm_bias, (WIDTH,), floats, device)
    epsilon("eps", call.eps)
    if not abs(call.softmax_scale) <= FLOAT32.max:
        raise mismatch("softmax_scale", "a number that is finite in float32", call.softmax_scale)
    if call.quantiser.dtype not in FP8_DTYPES:
        raise mismatch("fp8_dtype", " or ".join(map(str, FP8_DTYPES)), call.quantiser.dtype)
    positions, table, _ = call.rotary
    expect("positions", positions, (tokens,), INDEX_DTYPES, device, dense=False)
    expect("cos_sin", table, ("positions", ROPE_WIDTH), dtype + floats, device)
    if not table.shape[0]:
        raise mismatch("cos_sin", "one row or more", list(table.shape))
    if call.selection is not None:
        expect("selection", call.selection, (tokens, "selected"), (torch.int32,), device)
        writable("selection", call.selection)
    if call.cache is None:
        return
    cache, slots = call.cache, call.slots
    expect("cache", cache, ("blocks", "block_size", TOKEN_BYTES), (torch.uint8,), device)
    writable("cache", cache)
    if cache.shape[1] > 1 and cache.stride(1) != TOKEN_BYTES:
        raise mismatch("cache", "pages without gaps", f"strides {cache.stride()}")
    if slots is None:
        raise mismatch("slots", "a tensor, since cache is given", None)
    expect("slots", slots, ("tokens",), INDEX_DTYPES, device, dense=False)
    if slots.shape[0] > tokens:
        raise mismatch("slots", f"at most {tokens}, one for each row of key", slots.shape[0])
