"""One call of `int4_moe_block` or `mxfp4_moe_block`, and the checks for every back end."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mlafuse.formats import int4, mxfp4
from mlafuse.fusions.moe.call import Mlp, Router
from mlafuse.fusions.moe_4bit.limits import INT4_WIDTH_STEP, MXFP4_WIDTH_STEP
from mlafuse.runtime.checks import UE8M0, expect, mismatch


class PlainMlp(NamedTuple):
    """16-bit weights: [2 x width, hidden] with the gate's rows first, and [hidden, width]."""

    gate_up: Tensor
    down: Tensor


class Mxfp4Experts(NamedTuple):
    """MXFP4 experts as Humming packs them on Hopper for FP8 activations in groups of 128.

    A matrix is int32 [experts, inputs / 64, 8 x outputs], the gate's outputs first. Its scales are
    exponents of a byte each, [experts, inputs / 32, outputs]. Its factor, which Humming calls the
    second scale, is float32 [experts] or bfloat16 [experts, outputs].
    """

    gate_up: Tensor
    gate_up_scale: Tensor
    gate_up_factor: Tensor
    down: Tensor
    down_scale: Tensor
    down_factor: Tensor


class TiledMxfp4Experts(NamedTuple):
    """MXFP4 experts as Marlin repacks them for 16-bit activations.

    A matrix is int32 [experts, inputs / 16, 2 x outputs], the gate's outputs first. Its scales are
    the checkpoint's bytes in Marlin's order, [experts, inputs / 32, outputs].
    """

    gate_up: Tensor
    gate_up_scale: Tensor
    down: Tensor
    down_scale: Tensor


class InterleavedMxfp4Experts(NamedTuple):
    """MXFP4 experts as FlashInfer interleaves them on Hopper for 16-bit activations.

    A matrix is uint8 [experts, outputs, inputs / 2], the up projection's outputs before the gate's.
    Its scales are FlashInfer's after `flatten(2)`: bytes, [experts, outputs / 64, 2 x inputs].
    """

    gate_up: Tensor
    gate_up_scale: Tensor
    down: Tensor
    down_scale: Tensor


AnyMxfp4Experts = Mxfp4Experts | TiledMxfp4Experts | InterleavedMxfp4Experts


class Block(NamedTuple):
    """`x` through the shared expert and the routed ones, into `out`."""

    x: Tensor
    router: Router
    routed: Mlp | AnyMxfp4Experts
    shared: PlainMlp | Mlp | None
    width: int
    out: Tensor
    limit: float = math.inf  # on the gate from above, and on the up projection from both sides


def _sizes(*, hidden: int, width: int, step: int) -> dict[str, tuple[int, int]]:
    """The outputs and inputs of each matrix, which must be multiples of `step`."""
    if hidden % step or width % step or not width:
        wanted = f"a hidden size and a width that are multiples of {step}"
        raise mismatch("experts", wanted, f"{hidden} and {width}")
    return {"gate_up": (2 * width, hidden), "down": (hidden, width)}


def check_int4(
    routed: Mlp, shared: PlainMlp | None, *, x: Tensor, width: int, experts: int
) -> None:
    """Vet INT4 experts, and the shared one beside them."""
    device, sizes = x.device, _sizes(hidden=x.shape[1], width=width, step=INT4_WIDTH_STEP)
    for part, (outputs, inputs) in sizes.items():
        tiles, scales = getattr(routed, part), getattr(routed, f"{part}_scale")
        size = experts, inputs // int4.TILE_INPUTS, 2 * outputs
        expect(f"experts.{part}", tiles, size, (torch.int32,), device)
        size = experts, inputs // int4.GROUP, outputs
        expect(f"experts.{part}_scale", scales, size, (x.dtype,), device)
        if shared:
            expect(f"shared.{part}", getattr(shared, part), (outputs, inputs), (x.dtype,), device)


class Stored(NamedTuple):
    """How one expert's MXFP4 matrix lies: the dtype and size of its codes, and its scales' size."""

    dtype: torch.dtype
    codes: tuple[int, int]
    scales: tuple[int, int]


def stored_as(kind: type[AnyMxfp4Experts], *, outputs: int, inputs: int) -> Stored:
    """A matrix of `outputs` by `inputs` among experts of this `kind`."""
    groups = inputs // mxfp4.GROUP
    if issubclass(kind, InterleavedMxfp4Experts):
        together = mxfp4.SCALE_BLOCK_OUTPUTS
        return Stored(torch.uint8, (outputs, inputs // 2), (outputs // together, together * groups))
    row_inputs = int4.TILE_INPUTS if issubclass(kind, TiledMxfp4Experts) else mxfp4.TILE_INPUTS
    return Stored(torch.int32, (inputs // row_inputs, row_inputs // 8 * outputs), (groups, outputs))


def check_mxfp4(routed: AnyMxfp4Experts, *, x: Tensor, width: int, experts: int) -> None:
    """Vet MXFP4 experts."""
    device, sizes = x.device, _sizes(hidden=x.shape[1], width=width, step=MXFP4_WIDTH_STEP)
    for part, (outputs, inputs) in sizes.items():
        codes, scales = getattr(routed, part), getattr(routed, f"{part}_scale")
        stored = stored_as(type(routed), outputs=outputs, inputs=inputs)
        expect(f"experts.{part}", codes, (experts, *stored.codes), (stored.dtype,), device)
        expect(f"experts.{part}_scale", scales, (experts, *stored.scales), UE8M0, device)
        if not isinstance(routed, Mxfp4Experts):
            continue
        factor = getattr(routed, f"{part}_factor")
        if factor.dim() == 2:
            expect(f"experts.{part}_factor", factor, (experts, outputs), (torch.bfloat16,), device)
        else:
            expect(f"experts.{part}_factor", factor, (experts,), (torch.float32,), device)
