"""MXFP8, MXFP4 and NVFP4 in `norm_quant`. hosts/*/test_microscaling.py holds them to the hosts."""

import pytest
import torch

from mlafuse import ops
from mlafuse.formats import Activation, Quant, ScaleLayout
from mlafuse.fusions.norm_quant.reference import microscale, swizzle
from mlafuse.runtime.readback import dequantise, relative_error
from tensors import assert_last_bit_only, assert_same_bytes, every_value, quantised_as_is

FORMATS = [name + layout for name in ("mxfp8", "mxfp4", "nvfp4") for layout in ("", ":swizzled")]
GRID = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)


def nibbles(values):
    return torch.stack([values & 15, values >> 4], -1).flatten(-2).cpu()


def nearest_fp4(x):
    """By distance to each of the eight magnitudes. A tie goes to the even code."""
    distances = (x.double().abs().clamp(max=6)[..., None] - GRID).abs()
    order = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])
    return (order[distances[..., order].argmin(-1)] + 8 * x.signbit()).to(torch.uint8)


def check(device, by_reference, name, tokens, width, dtype=torch.bfloat16, weight_dtype=None):
    form = Activation.parse(name)
    sizes = torch.logspace(-2, 2, width, device=device)
    x, residual = (torch.randn(2, tokens, width, device=device) * sizes).to(dtype)
    x[0, :32] = residual[0, :32] = 0
    weight = torch.randn(width, device=device).to(weight_dtype or dtype)
    scale = torch.tensor(17.33, device=device) if form.quant == Quant.NVFP4 else None
    total, options = residual.clone(), {"scale": scale, "keep_normed": True}
    values, scales, normed = ops.norm_quant(x, weight, 1e-6, form, total, **options)
    with by_reference():
        assert_last_bit_only(normed, ops.norm_quant(x, weight, 1e-6, form, residual, **options)[2])
    assert_same_bytes(total, residual)
    want, want_scales = microscale(normed, form.quant, scale)
    swizzled = form.layout == ScaleLayout.SWIZZLED
    assert_same_bytes(scales, swizzle(want_scales) if swizzled else want_scales)
    if scale is not None and device.type == "cuda":  # the approximate reciprocal may tip a tie
        assert_last_bit_only(nibbles(values), nibbles(want), share=1e-3)
    else:
        assert_same_bytes(values, want)
    restored = dequantise(values, scales, form) / (1 if scale is None else scale)
    assert relative_error(restored, normed) < (0.2 if form.quant.is_fp4 else 0.04)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_format(device, by_reference, name, dtype):
    for tokens in (3, 64, 301) if device.type == "cuda" else (3,):
        check(device, by_reference, name, tokens, 2336, dtype)


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4:swizzled"])
@pytest.mark.parametrize(("tokens", "width"), [(131, 96), (128, 64), (2, 7168), (1, 16384)])
def test_tiles_and_widths(device, by_reference, name, tokens, width):
    check(device, by_reference, name, tokens, width, weight_dtype=torch.float32)


@pytest.mark.parametrize(
    ("name", "values", "scales", "dtype"),
    [
        ("mxfp8", (3, 7200), (3, 225), torch.uint8),
        ("mxfp4", (3, 3600), (3, 225), torch.uint8),
        ("mxfp8:swizzled", (3, 7200), (128, 228), torch.uint8),
        ("nvfp4:swizzled", (3, 3600), (128, 452), torch.float8_e4m3fn),
    ],
)
def test_shapes(name, values, scales, dtype):
    x = torch.ones(3, 7200, dtype=torch.bfloat16)
    got = ops.norm_quant(x, x[0], 0.0, name, fp8_dtype=torch.float8_e4m3fnuz)
    assert (got[0].shape, got[1].shape, got[1].dtype) == (values, scales, dtype)
    assert got[0].dtype == (torch.uint8 if "fp4" in name else torch.float8_e4m3fn)
    assert [len(output) for output in ops.norm_quant(x[:0], x[0], 0.0, name)] == [0, 0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_value_rounds_to_the_nearest_fp4(device, dtype):
    """Beside a 6, all values under 7 meet a scale of 1. Larger ones bring their own."""
    blocks = torch.cat([every_value(dtype).view(-1, 16), torch.full((4096, 16), 6, dtype=dtype)], 1)
    values, exponents = quantised_as_is(blocks, "mxfp4", device)
    assert (exponents[blocks.abs().amax(1) < 7] == 127).all()
    assert_same_bytes(nibbles(values), nearest_fp4(blocks.double() / 2 ** (exponents - 127.0)))


def test_nvfp4_saturates_every_value_beyond_its_largest_scale(device):
    blocks = every_value(torch.bfloat16).view(-1, 16)
    values, scales = quantised_as_is(blocks, "nvfp4", device)
    beyond = blocks.abs() > 6 * 448
    assert (scales.float()[beyond.any(1)] == 448).all()
    assert_same_bytes(nibbles(values)[beyond], nearest_fp4(blocks[beyond]))


@pytest.mark.parametrize("quant", [Quant.MXFP8, Quant.MXFP4, Quant.NVFP4])
def test_every_value_as_a_blocks_largest(device, quant):
    positive = every_value(torch.bfloat16)[1 << 15 :, None]
    blocks = positive * torch.linspace(-1, 1, quant.block_size).bfloat16()
    blocks = blocks if device.type == "cuda" else blocks[::7]
    values, scales = quantised_as_is(blocks, quant, device)
    want, want_scales = microscale(blocks, quant, None)
    assert_same_bytes(scales, want_scales)
    if quant == Quant.NVFP4 and device.type == "cuda":
        assert_last_bit_only(nibbles(values), nibbles(want), share=1e-3)
    else:
        assert_same_bytes(values, want)
