"""`indexer` on the native kernels and on Triton's, which take the same parameters."""

from typing import NamedTuple

import torch

from mlafuse.formats.indexer import ROPE_WIDTH
from mlafuse.fusions.indexer.call import Indexer
from mlafuse.runtime import structs
from mlafuse.runtime.checks import mismatch
from mlafuse.runtime.layout import Pointer
from mlafuse.runtime.op import Launch, Target
from mlafuse.runtime.structs import MAX_COUNT, View, aligned, view


class Params(NamedTuple):
    """csrc's Indexer."""

    query: View
    key: View
    weights: View
    query_out: View
    weights_out: View
    pages: View
    selection: View
    norm_weight: Pointer
    norm_bias: Pointer
    slots: structs.Indices
    rotary: structs.RotaryParams
    quantiser: structs.QuantiserParams
    epsilon: float
    softmax_scale: float
    head_scale: float
    tokens: int
    heads: int
    selected: int
    capacity: int
    block_size: int
    key_ue8m0: bool
    float_weights: bool
    hadamard: bool
    fp16: bool


def indexer(call: Indexer, target: Target) -> Launch:
    """Vet what only kernels care about, and fill their parameters."""
    weights = View(call.weights, outer=call.weights.stride(0), inner=1)
    query, key = view("query", call.query), view("key", call.key)
    return Launch(params_of(call, query=query, key=key, weights=weights))


def params_of(call: Indexer, *, query: View, key: View, weights: View) -> Params:
    """The parameters, with these views of the three inputs."""
    cache, selection = call.cache, call.selection
    tokens, heads, _ = call.query.shape
    blocks, block_size, _ = (0, 0, 0) if cache is None else cache.shape
    selected = 0 if selection is None else selection.shape[1]
    if blocks * block_size > MAX_COUNT:
        raise mismatch("cache", f"at most {MAX_COUNT} slots", blocks * block_size)
    if tokens * heads >= 2**29:
        raise mismatch("query", "fewer than 2^29 heads over all tokens", tokens * heads)
    if selected % 4:
        raise mismatch("selection", "a width that is a multiple of 4", selected)
    pages = View()
    if cache is not None and aligned("cache", cache.flatten(1), alignment=8) is not None:
        pages = View(cache, outer=cache.stride(0), inner=1)
    return Params(
        query=query,
        key=key,
        weights=weights,
        query_out=view("query_out", call.query_out),
        weights_out=view("weights_out", call.weights_out, alignment=4),
        pages=pages,
        selection=view("selection", selection),
        norm_weight=aligned("norm_weight", call.norm_weight),
        norm_bias=aligned("norm_bias", call.norm_bias),
        slots=structs.indices(call.slots),
        rotary=structs.rotary(call.rotary, ROPE_WIDTH),
        quantiser=structs.quantiser(call.quantiser),
        epsilon=call.eps,
        softmax_scale=call.softmax_scale,
        head_scale=heads**-0.5,
        tokens=tokens,
        heads=heads,
        selected=selected,
        capacity=blocks * block_size,
        block_size=block_size,
        key_ue8m0=call.key_ue8m0,
        float_weights=call.weights.dtype == torch.float32,
        hadamard=call.hadamard,
        fp16=call.query.dtype == torch.float16,
    )
