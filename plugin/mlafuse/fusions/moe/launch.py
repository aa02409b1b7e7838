"""`moe_block` and `mlp` on the native back end."""

from typing import NamedTuple

import torch
from torch import Tensor

from mlafuse.formats import moe
from mlafuse.fusions.moe import call as calls
from mlafuse.runtime import library
from mlafuse.runtime.checks import mismatch, name_of
from mlafuse.runtime.layout import Int64, Pointer
from mlafuse.runtime.op import Launch, Target
from mlafuse.runtime.structs import View, aligned, require, view

_SLICE_WIDTHS = (512, 384, 256, 128)  # The down kernel takes one of these in a step.
_PADDING = 8


class Matrices(NamedTuple):
    """csrc's Matrices."""

    weights: View = View()
    scales: View = View()
    group_stride: Int64 = 0


class Experts(NamedTuple):
    """csrc's Experts."""

    gate_up: Matrices = Matrices()
    down: Matrices = Matrices()


class Router(NamedTuple):
    """csrc's Router."""

    weights: View = View()
    bias: Pointer = None
    is_padding: Pointer = None
    real_tokens: Pointer = None
    ids_out: Pointer = None
    logits: Pointer = None
    experts: int = 0
    top_k: int = 0
    groups: int = 0
    top_groups: int = 0
    renormalise: bool = False
    round_logits: bool = False
    scale: float = 0.0


class Params(NamedTuple):
    """csrc's moe::Block."""

    x: View
    out: View
    router: Router
    routed: Experts
    shared: Experts
    activations: Pointer
    tokens: int
    hidden: int
    width: int
    multiprocessors: int
    slice_width: int


def _matrices(name: str, weight: Tensor, scale: Tensor) -> Matrices:
    if weight.dtype != torch.float8_e4m3fn:
        raise mismatch(name, f"dtype {torch.float8_e4m3fn}", weight.dtype)
    routed = weight.dim() == 3
    return Matrices(
        weights=View(aligned(name, weight), weight.stride(0) * routed, inner=weight.stride(-2)),
        scales=View(scale, scale.stride(0) * routed, inner=scale.stride(-2)),
        group_stride=scale.stride(-1),
    )


def block_fp8(name: str, mlp: calls.Mlp | None) -> Experts:
    """Weights in block FP8 as the kernels take them, or absent ones."""
    if mlp is None:
        return Experts()
    return Experts(
        gate_up=_matrices(f"{name}.gate_up", mlp.gate_up, mlp.gate_up_scale),
        down=_matrices(f"{name}.down", mlp.down, mlp.down_scale),
    )


def router_of(router: calls.Router, *, x: Tensor, width: int) -> Router:
    """The router as the kernels take it, with scratch for its logits."""
    experts, routing = len(router.weight), router.routing
    require(moe.routing_refusal(routing, experts=experts, width=width))
    return Router(
        weights=view("router", router.weight),
        bias=aligned("bias", router.bias),
        is_padding=router.is_padding,
        real_tokens=router.real_tokens,
        ids_out=router.ids,
        logits=x.new_empty(len(x), moe.ROUTER_SPLITS, experts, dtype=torch.float32),
        experts=experts,
        top_k=routing.top_k,
        groups=routing.groups,
        top_groups=routing.top_groups,
        renormalise=routing.renormalise,
        round_logits=routing.round_logits,
        scale=routing.scale,
    )


def moe_block(call: calls.Block, target: Target) -> Launch:
    """Vet what only kernels care about, and fill their parameters."""
    x, width, (tokens, hidden) = call.x, call.width, call.x.shape
    architecture = library.architecture_of(x.device, emulated=moe.ARCHITECTURE)
    dtype = name_of(x.dtype)
    require(moe.kernel_refusal(architecture=architecture, dtype=dtype, hidden=hidden, width=width))
    if tokens > moe.MAX_TOKENS:
        raise mismatch("x", f"at most {moe.MAX_TOKENS} tokens", tokens)
    router = router_of(call.router, x=x, width=width) if call.router else Router()
    visits = -(-tokens // moe.TILE_TOKENS) + tokens * router.top_k
    slice_width = next(size for size in _SLICE_WIDTHS if width % size == 0)
    columns = min(tokens, moe.TILE_TOKENS)
    activations = x.new_empty(visits, width // slice_width, columns, slice_width + _PADDING)
    params = Params(
        x=view("x", x),
        out=view("out", call.out),
        router=router,
        routed=block_fp8("experts", call.routed),
        shared=block_fp8("shared" if call.router else "weights", call.shared),
        activations=activations,
        tokens=tokens,
        hidden=hidden,
        width=width,
        multiprocessors=library.multiprocessors(x.device),
        slice_width=slice_width,
    )
    return Launch(params, scratch=(activations, router.logits) if call.router else (activations,))
