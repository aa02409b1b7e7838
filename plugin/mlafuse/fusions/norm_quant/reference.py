"""`norm_quant` in plain PyTorch. This file is its specification."""

import torch
from torch import Tensor

from mlafuse.formats import Quant, ScaleLayout
from mlafuse.formats.activation import SWIZZLE_ROWS
from mlafuse.fusions.norm_quant.call import NormQuant
from mlafuse.runtime.reference import quantise, rms_norm, to_fp8


def pack_exponents(scales: Tensor) -> Tensor:
    """Four powers of two to an int32, the first in its lowest byte; missing ones are 0."""
    exponents = (scales.view(torch.int32) >> 23).to(torch.uint8)
    words = exponents.new_zeros(scales.shape[0], (scales.shape[1] + 3) // 4, 4)
    words.flatten(1)[:, : scales.shape[1]] = exponents
    return words.view(torch.int32).squeeze(-1)


def to_fp4(x: Tensor) -> Tensor:
    """E2M1, rounded to nearest even and saturated. Of two values, the first takes the low bits."""
    size = x.abs().nan_to_num(6).clamp(max=6)
    # The codes count halves up to 2, ones up to 4, and then twos.
    above = torch.where(size < 4, size.round() + 2, (size / 2).round() + 4)
    codes = torch.where(size < 2, (size * 2).round(), above)
    codes = codes.to(torch.uint8) | x.signbit().to(torch.uint8) << 3
    return codes[..., 0::2] | codes[..., 1::2] << 4


def microscale(x: Tensor, quant: Quant, global_scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """The values of `x` in a microscaling format, and a scale of one byte for each block.

    FP4 has no NaN, so in all three a block that holds one becomes zeros under a scale of NaN.
    """
    blocks = x.float().unflatten(-1, (-1, quant.block_size))
    holds_nan = blocks.isnan().any(-1, keepdim=True)
    blocks = blocks.masked_fill(holds_nan, 0)
    magnitude = blocks.abs().amax(-1, keepdim=True)
    if quant == Quant.NVFP4:
        factor = magnitude.new_ones(1) if global_scale is None else global_scale.view(1)
        scales = to_fp8(factor * (magnitude * (1 / 6)), torch.float8_e4m3fn)
        # The hosts' kernels, and ours, take a GPU's approximate reciprocals here.
        unit = scales.float() * factor.reciprocal()
        inverse = torch.where(scales.float() == 0, 0, unit.reciprocal())
    else:
        # MXFP8 takes the least power of two under which the block fits. MXFP4 brings its largest
        # value to between 3.5 and 7. Both round the exponent up at a significand of 1.75.
        carry, largest = (0x200000, 2) if quant.is_fp4 else (0x1FFFFF, 8)
        exponents = (((magnitude.view(torch.int32) + carry) >> 23) - largest).clamp(min=0)
        scales, inverse = exponents.to(torch.uint8), ((254 - exponents) << 23).view(torch.float32)
    nan_code = 0x7F if quant == Quant.NVFP4 else 0xFF
    scales = scales.view(torch.uint8).masked_fill(holds_nan, nan_code).view(scales.dtype)
    values = (blocks * inverse).flatten(-2)
    return to_fp4(values) if quant.is_fp4 else to_fp8(values, torch.float8_e4m3fn), scales[..., 0]


def swizzle(scales: Tensor) -> Tensor:
    """Scales of one byte, padded and in the order of ScaleLayout.SWIZZLED."""
    rows, columns = scales.shape
    padding = 0, -columns % 4, 0, -rows % SWIZZLE_ROWS
    padded = torch.nn.functional.pad(scales.view(torch.uint8), padding)
    tiles = padded.view(-1, 4, 32, padded.shape[1] // 4, 4).transpose(1, 3)
    return tiles.reshape(padded.shape).view(scales.dtype)


def norm_quant(call: NormQuant) -> None:
    """The norm sees the sum before it is rounded; the quantiser sees the rounded norm."""
    x, form = call.x.float(), call.form
    if call.residual is not None and call.total is not None:
        x = x + call.residual.float()
        call.total.copy_(x)
    normed = rms_norm(x, call.weight, call.eps, call.x.dtype)
    if call.normed is not None:
        call.normed.copy_(normed)
    if call.quantised is None or call.scales is None:
        return
    if form.quant == Quant.FP8_STATIC:
        values = to_fp8(normed.float() * call.scales.reciprocal().view(1), call.quantiser.dtype)
    elif form.quant.block_size:
        values, scales = microscale(normed, form.quant, call.global_scale)
        call.scales.copy_(swizzle(scales) if form.layout == ScaleLayout.SWIZZLED else scales)
    else:
        values, scales = quantise(normed, form.quant.group_size or x.shape[1], call.quantiser)
        call.scales.copy_(pack_exponents(scales) if form.layout == ScaleLayout.PACKED else scales)
    call.quantised.copy_(values)
