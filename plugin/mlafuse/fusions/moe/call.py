"""One call of `moe_block` or `mlp`, and the checks that hold for every back end."""

from typing import NamedTuple

import torch
from torch import Tensor

from mlafuse.formats.moe import BLOCK, Routing
from mlafuse.runtime.checks import HALVES, INDEX_DTYPES, expect, mismatch
from mlafuse.runtime.quantiser import FP8_DTYPES


class Mlp(NamedTuple):
    """Quantised weights. In block FP8, each has a float32 scale for 128 x 128 of them.

    `gate_up` is [2 x width, hidden], the gate's rows first, and `down` is [hidden, width]. Routed
    experts have one more dimension in front. INT4 experts have a layout of their own.
    """

    gate_up: Tensor
    gate_up_scale: Tensor
    down: Tensor
    down_scale: Tensor


class ExpertsById(NamedTuple):
    """A table [vocabulary, top_k] that names the experts of each of `token_ids`."""

    table: Tensor
    token_ids: Tensor


class Router(NamedTuple):
    """What chooses the experts, and `ids`, which receives them. It has `bias` or `by_id`."""

    weight: Tensor
    bias: Tensor | None
    routing: Routing
    is_padding: Tensor | None
    real_tokens: Tensor | None
    ids: Tensor
    by_id: ExpertsById | None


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


def shared_expert(*parts: Tensor | None, x: Tensor, width: int) -> Mlp | None:
    """The vetted block-FP8 shared expert, from an op's optional argument for each of its fields."""
    given = [part for part in parts if part is not None]
    if shared := Mlp(*given) if given else None:
        check_mlp("shared", shared, x=x, width=width)
    return shared


def count_experts(x: Tensor, router: Tensor) -> int:
    """Vet `x` and the router's weight, which has a row for each expert."""
    expect("x", x, ("tokens", "hidden"), HALVES, x.device)
    expect("router", router, ("experts", x.shape[1]), (x.dtype,), x.device)
    return router.shape[0]


def new_router(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    routing: Routing,
    *,
    is_padding: Tensor | None,
    real_tokens: Tensor | None,
    by_id: ExpertsById | None = None,
) -> Router:
    """Vet the rest of what chooses the experts, after `count_experts`."""
    tokens, experts, device = x.shape[0], weight.shape[0], x.device
    if fault := routing.fault(experts):
        raise mismatch("routing", "a choice that can be made", f"that {fault}")
    if by_id:
        expect("tid2eid", by_id.table, ("vocabulary", routing.top_k), (torch.int32,), device)
        expect("input_ids", by_id.token_ids, (tokens,), INDEX_DTYPES, device, dense=False)
        bias = None
    elif bias is None:
        raise mismatch("bias", "a tensor where there is no tid2eid", "None")
    else:
        expect("bias", bias, (experts,), (torch.float32,), device)
    if is_padding is not None:
        expect("is_padding", is_padding, (tokens,), (torch.bool,), device)
    if (count := real_tokens) is not None:
        expect("real_tokens", count, (1,) * count.dim(), (torch.int32,), device, dense=False)
    ids = x.new_empty(tokens, routing.top_k, dtype=torch.int32)
    return Router(
        weight, bias, routing, is_padding=is_padding, real_tokens=real_tokens, ids=ids, by_id=by_id
    )
