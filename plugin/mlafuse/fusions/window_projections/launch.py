"""`input_projections` and `window_query` on the native back end."""

from typing import NamedTuple

import torch
from torch import Tensor

from mlafuse.formats.cache import V4_ROPE
from mlafuse.fusions.linear.call import Linear
from mlafuse.fusions.linear.launch import Matrix, matrix_of
from mlafuse.fusions.rope_store.launch import Cache, cache_of
from mlafuse.fusions.window_projections import limits
from mlafuse.fusions.window_projections.call import InputProjections, WindowQuery
from mlafuse.runtime import library, structs
from mlafuse.runtime.checks import UE8M0, mismatch, name_of
from mlafuse.runtime.layout import Pointer
from mlafuse.runtime.op import Launch, Target
from mlafuse.runtime.structs import View, aligned, require, view


class ScaledWeights(NamedTuple):
    """csrc's ScaledWeights."""

    matrix: Matrix = Matrix()
    ue8m0: bool = False


class InputProjection(NamedTuple):
    """csrc's InputProjection."""

    weights: ScaledWeights = ScaledWeights()
    out: View = View()
    float_out: bool = False


class InputParams(NamedTuple):
    """csrc's InputProjections."""

    x: View
    latents: InputProjection
    compressor: InputProjection
    index_compressor: InputProjection
    index_weights: InputProjection
    tokens: int
    settled: bool
    overlap_next: bool


class IndexParams(NamedTuple):
    """csrc's IndexQuery."""

    wq_b: ScaledWeights = ScaledWeights()
    weights: View = View()
    query_out: View = View()
    weights_out: View = View()
    quantiser: structs.QuantiserParams = structs.QuantiserParams()
    softmax_scale: float = 0.0
    head_scale: float = 0.0


class Params(NamedTuple):
    """csrc's WindowQuery."""

    latents: View
    q_norm: Pointer
    kv_norm: Pointer
    wq_b: ScaledWeights
    query: View
    indexing: IndexParams
    cache: Cache
    rotary: structs.RotaryParams
    epsilon: float
    tokens: int
    padded_heads: int
    settled: bool
    overlap_next: bool


def _facts(name: str, x: Tensor) -> dict[str, str]:
    """Vet the size of a batch, and give what `limits` asks about its device and dtype."""
    if len(x) > limits.MAX_TOKENS:
        raise mismatch(name, f"at most {limits.MAX_TOKENS} tokens", len(x))
    architecture = library.architecture_of(x.device, emulated=limits.ARCHITECTURE)
    return {"architecture": architecture, "dtype": name_of(x.dtype)}


def _weights(name: str, call: Linear) -> ScaledWeights:
    ue8m0 = call.scale is not None and call.scale.dtype in UE8M0
    return ScaledWeights(matrix_of(call, name), ue8m0=ue8m0)


def _projection(name: str, call: Linear | None) -> InputProjection:
    if call is None:
        return InputProjection()
    float_out = call.out.dtype == torch.float32
    return InputProjection(_weights(name, call), out=view(name, call.out), float_out=float_out)


def input_projections(call: InputProjections, target: Target) -> Launch:
    """Vet what only kernels care about, and fill their parameters."""
    x, sides = call.latents.x, (call.compressor, call.index_compressor, call.index_weights)
    widths = [len(projection.weight) for projection in (call.latents, *sides) if projection]
    require(limits.input_refusal(**_facts("x", x), hidden=x.shape[1], widths=widths))
    params = InputParams(
        x=view("x", x),
        latents=_projection("wqa_wkv", call.latents),
        compressor=_projection("compressor", call.compressor),
        index_compressor=_projection("index_compressor", call.index_compressor),
        index_weights=_projection("index_weights_proj", call.index_weights),
        tokens=len(x),
        settled=call.settled,
        overlap_next=call.overlap_next,
    )
    return Launch(params)


def _index(call: WindowQuery) -> IndexParams:
    if not (index := call.indexing):
        return IndexParams()
    return IndexParams(
        wq_b=_weights("index_wq_b", index.wq_b.times(call.latents, out=index.query_out)),
        weights=view("index_weights", index.weights, alignment=index.weights.itemsize),
        query_out=view("index_query", index.query_out),
        weights_out=view("head_weights", index.weights_out),
        quantiser=structs.quantiser(index.quantiser),
        softmax_scale=index.softmax_scale,
        head_scale=index.head_scale,
    )


def window_query(call: WindowQuery, target: Target) -> Launch:
    """Vet what only kernels care about, and fill their parameters."""
    facts, store = _facts("latents", call.latents), call.store
    index_heads = call.indexing.weights.shape[1] if call.indexing else 0
    require(limits.query_refusal(**facts, q_latent=len(call.q_norm), index_heads=index_heads))
    if store and store.cache.dtype == torch.float8_e4m3fnuz:
        raise mismatch("cache", f"dtype {torch.uint8} or {torch.float8_e4m3fn}", store.cache.dtype)
    params = Params(
        latents=view("latents", call.latents),
        q_norm=aligned("q_norm", call.q_norm),
        kv_norm=aligned("kv_norm", call.kv_norm),
        wq_b=_weights("wq_b", call.wq_b.times(call.latents, out=call.query)),
        query=view("query", call.query),
        indexing=_index(call),
        cache=cache_of(store) if store else Cache(),
        rotary=structs.rotary(call.rotary, V4_ROPE),
        epsilon=call.eps,
        tokens=len(call.latents),
        padded_heads=call.query.shape[1],
        settled=call.settled,
        overlap_next=call.overlap_next,
    )
    return Launch(params)
