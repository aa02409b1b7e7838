"""`int4_moe_block` and `mxfp4_moe_block` on the native back end."""

from typing import NamedTuple

import torch
from torch import Tensor

from mlafuse.formats import moe
from mlafuse.fusions.moe import launch as moe_launch
from mlafuse.fusions.moe.call import Mlp
from mlafuse.fusions.moe.launch import Experts, Matrices, block_fp8, router_of
from mlafuse.fusions.moe_4bit import limits
from mlafuse.fusions.moe_4bit.call import (
    Block,
    InterleavedMxfp4Experts,
    Mxfp4Experts,
    PlainMlp,
    TiledMxfp4Experts,
)
from mlafuse.runtime import library
from mlafuse.runtime.checks import mismatch, name_of
from mlafuse.runtime.layout import Pointer
from mlafuse.runtime.op import Launch, Target
from mlafuse.runtime.structs import Indices, View, aligned, indices, require, view

_TILE = 64  # activations, whose down projection is one term of a result
# csrc's Packing
_PACKINGS = {Mlp: 0, TiledMxfp4Experts: 0, Mxfp4Experts: 1, InterleavedMxfp4Experts: 2}


class Factors(NamedTuple):
    """csrc's Factors."""

    values: View = View()
    by_output: bool = False


class ExpertsById(NamedTuple):
    """csrc's ExpertsById."""

    table: View = View()
    token_ids: Indices = Indices()
    vocabulary: int = 0


class Params(NamedTuple):
    """csrc's four_bit::Params."""

    block: moe_launch.Params
    gate_up_factors: Factors
    down_factors: Factors
    by_id: ExpertsById
    terms: Pointer
    visited: Pointer
    limit: float
    packing: int


def _packed(name: str, words: Tensor, scales: Tensor) -> Matrices:
    return Matrices(weights=view(name, words), scales=view(f"{name}_scale", scales))


def _plain(name: str, weight: Tensor) -> Matrices:
    return Matrices(weights=View(aligned(name, weight), inner=weight.stride(0)))


def _shared(call: Block) -> Experts:
    if not isinstance(shared := call.shared, PlainMlp):
        return block_fp8("shared", shared)
    return Experts(_plain("shared.gate_up", shared.gate_up), _plain("shared.down", shared.down))


def _factors(call: Block, name: str) -> Factors:
    if not isinstance(call.routed, Mxfp4Experts):
        return Factors()
    factor = getattr(call.routed, name)
    values = View(aligned(f"experts.{name}", factor), outer=factor.stride(0))
    return Factors(values, by_output=factor.dim() == 2)


def _by_id(call: Block) -> ExpertsById:
    if not call.router.by_id:
        return ExpertsById()
    table, token_ids = call.router.by_id
    return ExpertsById(View(table, outer=table.stride(0)), indices(token_ids), len(table))


def moe_block(call: Block, target: Target) -> Launch:
    """Vet what only kernels care about, and fill their parameters."""
    x, width, (tokens, hidden), routed = call.x, call.width, call.x.shape, call.routed
    refusal = limits.kernel_refusal(
        architecture=library.architecture_of(x.device, emulated=moe.ARCHITECTURE),
        dtype=name_of(x.dtype),
        hidden=hidden,
        width=width,
        width_step=limits.INT4_WIDTH_STEP if isinstance(routed, Mlp) else limits.MXFP4_WIDTH_STEP,
    )
    require(refusal)
    if tokens > moe.MAX_4BIT_TOKENS:
        raise mismatch("x", f"at most {moe.MAX_4BIT_TOKENS} tokens", tokens)
    router = router_of(call.router, x=x, width=width)
    activations = x.new_empty(tokens, width)  # the shared expert's
    terms = x.new_empty(tokens, router.top_k, width // _TILE, hidden, dtype=torch.float32)
    visited = x.new_empty(tokens, dtype=torch.uint8)
    block = moe_launch.Params(
        x=view("x", x),
        out=view("out", call.out),
        router=router,
        routed=Experts(
            gate_up=_packed("experts.gate_up", routed.gate_up, routed.gate_up_scale),
            down=_packed("experts.down", routed.down, routed.down_scale),
        ),
        shared=_shared(call),
        activations=activations,
        tokens=tokens,
        hidden=hidden,
        width=width,
        multiprocessors=library.multiprocessors(x.device),
        slice_width=width,
    )
    params = Params(
        block=block,
        gate_up_factors=_factors(call, "gate_up_factor"),
        down_factors=_factors(call, "down_factor"),
        by_id=_by_id(call),
        terms=terms,
        visited=visited,
        limit=call.limit,
        packing=_PACKINGS[type(routed)],
    )
    return Launch(params, scratch=(activations, terms, visited, router.logits))
