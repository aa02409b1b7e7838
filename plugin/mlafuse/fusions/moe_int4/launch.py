"""`int4_moe_block` on the native back end."""

from torch import Tensor

from mlafuse.formats import int4, moe
from mlafuse.fusions.moe.launch import Experts, Matrices, Params, router_of
from mlafuse.fusions.moe_int4.call import Block
from mlafuse.runtime import library
from mlafuse.runtime.checks import mismatch, name_of
from mlafuse.runtime.op import Launch, Target
from mlafuse.runtime.structs import View, aligned, require, view


def _tiled(name: str, tiles: Tensor, scales: Tensor) -> Matrices:
    return Matrices(weights=view(name, tiles), scales=view(f"{name}_scale", scales))


def _plain(name: str, weight: Tensor) -> Matrices:
    return Matrices(weights=View(aligned(name, weight), inner=weight.stride(0)))


def int4_moe_block(call: Block, target: Target) -> Launch:
    """Vet what only kernels care about, and fill their parameters."""
    x, width, (tokens, hidden), routed = call.x, call.width, call.x.shape, call.routed
    # Only a build for the CPU is given other tensors.
    architecture = library.gpu_of(x.device).architecture if x.is_cuda else moe.ARCHITECTURE
    dtype = name_of(x.dtype)
    require(int4.kernel_refusal(architecture=architecture, dtype=dtype, hidden=hidden, width=width))
    if tokens > int4.MAX_TOKENS:
        raise mismatch("x", f"at most {int4.MAX_TOKENS} tokens", tokens)
    router, shared = router_of(call.router, x=x, width=width), Experts()
    if call.shared:
        shared = Experts(
            gate_up=_plain("shared.gate_up", call.shared.gate_up),
            down=_plain("shared.down", call.shared.down),
        )
    visits = -(-tokens // moe.TILE_TOKENS) + tokens * router.top_k
    activations = x.new_empty(visits, min(tokens, moe.TILE_TOKENS), width)
    params = Params(
        x=view("x", x),
        out=view("out", call.out),
        router=router,
        routed=Experts(
            gate_up=_tiled("experts.gate_up", routed.gate_up, routed.gate_up_scale),
            down=_tiled("experts.down", routed.down, routed.down_scale),
        ),
        shared=shared,
        activations=activations,
        tokens=tokens,
        hidden=hidden,
        width=width,
        multiprocessors=library.multiprocessors(x.device),
        slice_width=width,
    )
    return Launch(params, scratch=(activations, router.logits))
