"""`decode_prologue` on the native back end."""

from typing import NamedTuple

import torch

from mlafuse.formats import MlaShape, Quant, projections
from mlafuse.fusions.indexer import launch as indexer
from mlafuse.fusions.linear.launch import Matrix, matrix_of
from mlafuse.fusions.projections.call import Indexing, Prologue, Stage
from mlafuse.fusions.rope_store.launch import Keys, Queries, decode_queries, keys_of
from mlafuse.runtime import library, structs
from mlafuse.runtime.checks import mismatch, name_of
from mlafuse.runtime.layout import Int64, Pointer, blank
from mlafuse.runtime.op import Launch, Target
from mlafuse.runtime.structs import View, aligned, require, view


class Input(NamedTuple):
    """csrc's Input."""

    x: View
    residual: View
    normed: View
    norm_weight: Pointer
    quantiser: structs.QuantiserParams
    epsilon: float
    per_token: bool


class Weights(NamedTuple):
    """csrc's Weights."""

    data: Pointer
    pitch: Int64
    scales: View


class Index(NamedTuple):
    """csrc's Index."""

    key_proj: Matrix
    weights_proj: Matrix
    query_proj: Matrix
    indexer: indexer.Params


class Params(NamedTuple):
    """csrc's Prologue."""

    a_input: Input
    q_input: Input
    a_weights: Weights
    q_weights: Weights
    keys: Keys
    queries: Queries
    rotary: structs.RotaryParams
    indexing: Index
    scratch: Pointer
    tokens: int
    hidden: int
    q_width: int
    overlap_next: bool


def _input(stage: Stage, name: str, *, x: View, residual: View) -> Input:
    return Input(
        x=x,
        residual=residual,
        normed=view(f"the copy of {name}", stage.normed),
        norm_weight=aligned(name, stage.norm_weight),
        quantiser=structs.quantiser(stage.quantiser),
        epsilon=stage.eps,
        per_token=stage.form.quant == Quant.FP8_TOKEN,
    )


def _weights(stage: Stage, name: str) -> Weights:
    weight, scale = stage.weight, stage.scale
    if scale is not None and weight.dtype != torch.float8_e4m3fn:
        raise mismatch(name, f"dtype {torch.float8_e4m3fn}", weight.dtype)
    scales = View() if scale is None else View(scale, scale.stride(0), scale.stride(-1))
    return Weights(aligned(name, weight), pitch=weight.stride(0) * weight.itemsize, scales=scales)


def _index(index: Indexing | None) -> Index:
    if index is None:
        return blank(Index)
    rest, keys = index.rest, view("index.key_proj", index.scratch, alignment=2)
    if (heads := rest.query.shape[1]) % projections.INDEX_HEADS_MULTIPLE:
        wanted = f"a multiple of {projections.INDEX_HEADS_MULTIPLE} heads"
        raise mismatch("index.query_out", wanted, heads)
    return Index(
        key_proj=matrix_of(index.key, "index.key_proj"),
        weights_proj=matrix_of(index.weights, "index.weights_proj"),
        query_proj=matrix_of(index.query, "index.query_proj"),
        # The heads' weights follow the key, and the query never reaches global memory.
        indexer=indexer.params_of(rest, query=View(), key=keys, weights=View()),
    )


def decode_prologue(call: Prologue, target: Target) -> Launch:
    """Vet what only kernels care about, and fill their parameters."""
    x, rest, residual = call.x, call.rest, call.residual
    assert rest.decode is not None
    (tokens, hidden), q_width, (w_uk, out, _) = x.shape, call.q_b.weight.shape[1], rest.decode
    (heads, nope, latent), rope = w_uk.shape, rest.rope.shape[1]
    architecture = library.architecture_of(x.device, emulated=projections.ARCHITECTURE)
    shape = MlaShape(heads, q_width, latent, nope, rope, nope)
    dtype, quants = name_of(x.dtype), (call.a.form.quant, call.q_b.form.quant)
    require(projections.kernel_refusal(architecture, dtype, hidden, shape, quants))
    if tokens > projections.MAX_TOKENS:
        raise mismatch("x", f"at most {projections.MAX_TOKENS} tokens", tokens)
    if tokens > 1 and x.stride(0) >= 2**25:
        raise mismatch("x", "rows fewer than 2^25 values apart", x.stride(0))
    for name, tensor in ("cache", rest.store and rest.store.cache), ("decode_query", out):
        if tensor is not None and tensor.dtype == torch.float8_e4m3fnuz:
            raise mismatch(name, f"FP8 as {torch.float8_e4m3fn}", tensor.dtype)
    # The kernels make their own views of the latents, which lie in the scratch memory.
    params = Params(
        a_input=_input(call.a, "input_norm", x=view("x", x), residual=view("residual", residual)),
        q_input=_input(call.q_b, "q_norm", x=View(), residual=View()),
        a_weights=_weights(call.a, "a_proj"),
        q_weights=_weights(call.q_b, "q_b_proj"),
        keys=keys_of(rest, latent=View(), rope=View()),
        queries=decode_queries(rest.decode, query=View(), multiplies=True),
        rotary=structs.rotary(rest.rotary, rope),
        indexing=_index(call.indexing),
        scratch=call.scratch[0],
        tokens=tokens,
        hidden=hidden,
        q_width=q_width,
        overlap_next=call.overlap_next,
    )
    return Launch(params, scratch=call.scratch)
