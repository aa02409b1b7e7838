"""Inputs and comparisons that the op tests share."""

import torch

from mlafuse import ops
from mlafuse.runtime import scratch


def random(device, *size, dtype=torch.bfloat16, spread=1.0, mean=0.0):
    """Normal values from the global generator, which the `device` fixture seeds."""
    return (torch.randn(size, device=device) * spread + mean).to(dtype)


def assert_same_bytes(got, want):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    left, right = (
        tensor.cpu().clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)
        for tensor in (got, want)
    )
    wrong = (left != right).nonzero().flatten()
    assert not len(wrong), (
        f"{len(wrong)} of {len(left)} bytes differ, first at {wrong[0]}: "
        f"{left[wrong[0]]:#x}, expected {right[wrong[0]]:#x}"
    )


def assert_last_bit_only(got, want, share=0.01):
    """Equal but for the order of a sum: a few values lie one representable step away."""
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    integer = torch.int16 if got.element_size() == 2 else torch.int8
    steps = (got.cpu().view(integer).int() - want.cpu().view(integer).int()).abs()
    if steps.numel():
        assert steps.max() <= 1
        assert steps.float().mean() <= share


def every_value(dtype):
    return scratch.every_value(scratch.Scratch(torch.device("cpu"), dtype, torch.float8_e4m3fn))


def quantised_as_is(blocks, name, device):
    """What `norm_quant` makes of each row of `blocks`, on the CPU: ones norm to their weight."""
    flat = blocks.flatten()
    weights = torch.cat([flat, flat.new_zeros(-len(flat) % 16384)]).view(-1, 16384).to(device)
    ones = torch.ones_like(weights[:1])
    parts = zip(*(ops.norm_quant(ones, weight, 0.0, name) for weight in weights), strict=True)
    rows = weights.numel() // blocks.shape[1]
    return [torch.cat(pieces).cpu().view(rows, -1)[: len(blocks)] for pieces in parts]
