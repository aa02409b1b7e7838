"""One call of `moe_block` or `mlp`, and the checks that hold for every back end."""

from typing import NamedTuple

import torch
from torch import Tensor

from mlafuse.formats.moe import BLOCK, Routing
from mlafuse.runtime.checks import expect, mismatch
from mlafuse.runtime.quantiser import FP8_DTYPES


class Mlp(NamedTuple):
    """Block-FP8 weights, each with a float32 scale for 128 x 128 of them.

    `gate_up` is [2 x width, hidden], the gate's rows first, and `down` is [hidden, width]. Routed
    experts have one more dimension in front.
    """

    gate_up: Tensor
    gate_up_scale: Tensor
    down: Tensor
    down_scale: Tensor


class Router(NamedTuple):
    """What chooses the experts, and `ids`, which receives them."""

    weight: Tensor
    bias: Tensor
    routing: Routing
    is_padding: Tensor | None
    real_tokens: Tensor | None
    ids: Tensor


class Block(NamedTuple):
    """`x` through the shared expert and the routed ones, into `out`. A dense MLP is all shared."""

    x: Tensor
    router: Router | None
    routed: Mlp | None
    shared: Mlp | None
    width: int
    out: Tensor


def check_mlp(name: str, mlp: Mlp, *, x: Tensor, width: int, experts: tuple[int, ...] = ()) -> None:
    """Vet the weights of one MLP, or of a number of `experts`."""
    hidden, device = x.shape[1], x.device
    if hidden % BLOCK or width % BLOCK or not width:
        wanted = f"a hidden size and a width that are multiples of {BLOCK}"
        raise mismatch(name, wanted, f"{hidden} and {width}")
    for part, weight, scale, (rows, columns) in (
        ("gate_up", mlp.gate_up, mlp.gate_up_scale, (2 * width, hidden)),
        ("down", mlp.down, mlp.down_scale, (hidden, width)),
    ):
        expect(f"{name}.{part}", weight, (*experts, rows, columns), FP8_DTYPES, device)
        blocks = *experts, rows // BLOCK, columns // BLOCK
        expect(f"{name}.{part}_scale", scale, blocks, (torch.float32,), device, dense=False)


def check_router(router: Router, *, x: Tensor) -> None:
    """Vet all but the weight's shape, from which the number of experts comes."""
    (tokens, _), experts, device = x.shape, router.weight.shape[0], x.device
    expect("bias", router.bias, (experts,), (torch.float32,), device)
    if fault := router.routing.fault(experts):
        raise mismatch("routing", "a choice that can be made", f"that {fault}")
    if router.is_padding is not None:
        expect("is_padding", router.is_padding, (tokens,), (torch.bool,), device)
    if (count := router.real_tokens) is not None:
        expect("real_tokens", count, (1,) * count.dim(), (torch.int32,), device, dense=False)
