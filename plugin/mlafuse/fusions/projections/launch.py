"""`decode_prologue` on the native back end: vets what only kernels care about, and packs."""

import struct

import torch

from mlafuse.formats import MlaShape, Quant, projections
from mlafuse.fusions.projections.call import Prologue, Stage
from mlafuse.fusions.rope_store.launch import pack_keys, pack_queries
from mlafuse.runtime import library, pack, replay
from mlafuse.runtime.checks import mismatch, name_of
from mlafuse.runtime.op import Target

_INPUT = struct.Struct("72sP24sfi")
_WEIGHTS = struct.Struct("Pq24s")
_TAIL = struct.Struct("P3i0P")


def _input(stage: Stage, name: str, rows: bytes) -> bytes:
    return _INPUT.pack(
        rows + pack.view(f"the copy of {name}", stage.normed),
        pack.aligned_address(name, stage.norm_weight),
        pack.quantiser(stage.quantiser),
        stage.eps,
        stage.form.quant == Quant.FP8_TOKEN,
    )


def _weights(stage: Stage, name: str) -> bytes:
    weight, scale = stage.weight, stage.scale
    scales = b""
    if scale is not None:
        if weight.dtype != torch.float8_e4m3fn:
            raise mismatch(name, f"dtype {torch.float8_e4m3fn}", weight.dtype)
        scales = pack.VIEW.pack(replay.address(scale), scale.stride(0), scale.stride(-1))
    pitch = weight.stride(0) * weight.element_size()
    return _WEIGHTS.pack(pack.aligned_address(name, weight), pitch, scales)


def decode_prologue(call: Prologue, target: Target) -> None:
    """Vet what only kernels care about, pack their parameters, and launch."""
    x, rest, absent = call.x, call.rest, pack.ABSENT
    assert rest.decode is not None
    (tokens, hidden), q_width, (w_uk, out, _) = x.shape, call.q_b.weight.shape[1], rest.decode
    (heads, nope, latent), rope = w_uk.shape, rest.rope.shape[1]
    # Only a build for the CPU is given other tensors.
    architecture = library.gpu_of(x.device).architecture if x.is_cuda else projections.ARCHITECTURE
    shape = MlaShape(heads, q_width, latent, nope, rope, nope)
    dtype, quants = name_of(x.dtype), (call.a.form.quant, call.q_b.form.quant)
    pack.require(projections.kernel_refusal(architecture, dtype, hidden, shape, quants))
    if tokens > projections.MAX_TOKENS:
        raise mismatch("x", f"at most {projections.MAX_TOKENS} tokens", tokens)
    if tokens > 1 and x.stride(0) >= 2**25:
        raise mismatch("x", "rows fewer than 2^25 values apart", x.stride(0))
    for name, tensor in ("cache", rest.store and rest.store.cache), ("decode_query", out):
        if tensor is not None and tensor.dtype == torch.float8_e4m3fnuz:
            raise mismatch(name, f"FP8 as {torch.float8_e4m3fn}", tensor.dtype)
    by_column = w_uk.stride(2) != 1  # as SGLang keeps it
    views = absent + pack.view("w_uk", w_uk.mT if by_column else w_uk) + absent
    views += pack.view("decode_query", out, 8 * out.element_size())
    parts = (
        _input(call.a, "input_norm", pack.view("x", x) + pack.view("residual", call.residual)),
        _input(call.q_b, "q_norm", 2 * absent),
        _weights(call.a, "a_proj"),
        _weights(call.q_b, "q_b_proj"),
        pack_keys(rest, 2 * absent),
        pack_queries(views, rest.decode, by_column),
        pack.rotary(rest.rotary, rope),
        _TAIL.pack(replay.address(call.scratch), tokens, hidden, q_width),
    )
    target.launch(b"".join(parts))
