import pytest
import torch

from mlafuse import ops
from mlafuse.formats import Activation, ScaleLayout
from mlafuse.fusions.norm_quant.reference import pack_exponents
from mlafuse.runtime import quantiser, reference
from tensors import assert_last_bit_only, assert_same_bytes

FORMATS = [
    "fp8-static",
    "fp8-token",
    "fp8-token:reciprocal",
    "fp8-group128",
    "fp8-group128:column",
    "fp8-group128:tma:ue8m0",
    "fp8-group128:tma:multiplier",
    "fp8-group128:tma:fast_group",
    "fp8-group128:tma:ue8m0:fast_group",
    "fp8-token:fast_token",
    "fp8-group128:packed:ue8m0",
    "fp8-group64:column:ue8m0:floored",
    "fp8-group64:packed:ue8m0",
    "fp8-group64:floored",
]
# Hidden sizes and query latents of the DeepSeek, Kimi, GLM, MiniCPM and Llama families.
WIDTHS = [128, 768, 1024, 1280, 1536, 2048, 2304, 2560, 4096, 5120, 6144, 7168, 8192, 16384]
HALVES = [torch.bfloat16, torch.float16]


def batches(device):
    """On a GPU, small and large batches take different kernels."""
    return (3, 64, 301, 2050) if device.type == "cuda" else (3,)


def check(device, by_reference, name, tokens, width, dtype, *, add, weight_dtype=None, fp8=None):
    """The norm may differ in its last bit. What is made of that norm may not differ at all."""
    form, fp8 = Activation.parse(name), fp8 or torch.float8_e4m3fn
    sizes = torch.logspace(-2, 2, width // 64, device=device).repeat_interleave(64)
    x = (torch.randn(tokens, width + 64, device=device)[:, 64:] * sizes).to(dtype)
    x = torch.cat([x, x], 1)[:, width:]
    x[tokens // 2, :128] = 0
    weight = torch.randn(width, device=device).to(weight_dtype or dtype)
    residual = x.roll(1, 0) * (x != 0) if add else None
    scale = torch.tensor([0.013], device=device) if name == "fp8-static" else None
    options = {"scale": scale, "keep_normed": True, "fp8_dtype": fp8}
    total = None if residual is None else residual.clone()
    values, scales, normed = ops.norm_quant(x, weight, 1e-6, form, total, **options)
    with by_reference():
        _, like, want_normed = ops.norm_quant(x, weight, 1e-6, form, residual, **options)
    assert_last_bit_only(normed, want_normed)
    if add:
        assert_same_bytes(total, residual)
    if scale is not None:
        assert_same_bytes(values, reference.to_fp8(normed.float() * (1 / scale), fp8))
        return
    rule = quantiser.for_activation(form.for_tokens(tokens), fp8)
    want, want_scales = reference.quantise(normed, form.quant.group_size or width, rule)
    if form.layout == ScaleLayout.PACKED:
        want_scales = pack_exponents(want_scales)
    assert scales.stride() == like.stride()
    if rule.arithmetic >= quantiser.Arithmetic.MULTIPLIER and device.type == "cuda":
        # The GPU's approximate reciprocal is part of this rule. Its bytes are held to the host's.
        torch.testing.assert_close(scales, want_scales, rtol=4 * 2**-23, atol=0)
        assert_last_bit_only(values, want)
        return
    assert_same_bytes(scales, want_scales)
    assert_same_bytes(values, want)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("add", [False, True])
def test_every_format(device, by_reference, name, dtype, add):
    for tokens in batches(device):
        check(device, by_reference, name, tokens, 2304, dtype, add=add)


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("name", ["fp8-token", "fp8-group128:packed:ue8m0"])
def test_every_width(device, by_reference, name, width):
    for tokens in batches(device):
        check(device, by_reference, name, tokens, width, torch.bfloat16, add=True)


@pytest.mark.parametrize("name", ["fp8-static", "fp8-token", "fp8-group128"])
@pytest.mark.parametrize("add", [False, True])
def test_float32_weight(device, by_reference, name, add):
    check(device, by_reference, name, 3, 7168, torch.bfloat16, add=add, weight_dtype=torch.float32)


@pytest.mark.parametrize("name", ["fp8-static", "fp8-token", "fp8-group128"])
def test_fnuz(device, by_reference, name):
    check(device, by_reference, name, 3, 1536, torch.bfloat16, add=True, fp8=torch.float8_e4m3fnuz)


@pytest.mark.parametrize(("tokens", "powers_of_two"), [(1, False), (31, False), (32, True)])
def test_swap_ab_changes_rule_at_32_tokens(device, by_reference, tokens, powers_of_two):
    name = "fp8-group128:tma:ue8m0:swap_ab"
    check(device, by_reference, name, tokens, 256, torch.bfloat16, add=False)
    x = torch.randn(tokens, 256, device=device).bfloat16()
    _, scales = ops.norm_quant(x, x[0], 1e-6, name)
    assert bool((torch.frexp(scales).mantissa == 0.5).all()) == powers_of_two


@pytest.mark.parametrize(
    ("name", "shape", "strides", "dtype"),
    [
        ("fp8-token", (3, 1), (1, 1), torch.float32),
        ("fp8-group128", (3, 56), (56, 1), torch.float32),
        ("fp8-group128:column", (3, 56), (1, 3), torch.float32),
        ("fp8-group128:tma", (3, 56), (1, 4), torch.float32),
        ("fp8-group128:packed:ue8m0", (3, 14), (1, 4), torch.int32),
    ],
)
def test_scale_layouts(name, shape, strides, dtype):
    x = torch.ones(3, 7168, dtype=torch.bfloat16)
    _, scales = ops.norm_quant(x, x[0], 0.0, name)
    assert (scales.shape, scales.stride(), scales.dtype) == (shape, strides, dtype)
    # Ones norm to ones, whose scale is 1/448, or 2^-8 when rounded up: an exponent of 119.
    assert (scales == (0x77777777 if dtype == torch.int32 else torch.tensor(1.0) / 448)).all()


def test_no_quantisation(device):
    x, weight = torch.randn(4, 520, device=device).half(), torch.randn(520, device=device).half()
    normed, scales = ops.norm_quant(x, weight, 1e-5, "none")
    want = torch.nn.functional.rms_norm(x.double(), (520,), weight.double(), 1e-5)
    assert scales is None
    assert_last_bit_only(normed, want.half())


@pytest.mark.parametrize("name", FORMATS)
def test_zeros_and_overflow_never_make_nan(device, name):
    x = torch.zeros(2, 256, device=device, dtype=torch.float16)
    x[1, 0] = -1
    weight = torch.full((256,), 6e4, device=device, dtype=torch.float16)
    scale = 1.0 if name == "fp8-static" else None
    values, scales = ops.norm_quant(x, weight, 1e-6, name, scale=scale)
    assert values.float().flatten().tolist() == [0] * 256 + [-448] + [0] * 255
    assert scales.isfinite().all()
    assert (scales != 0).all()


def test_no_tokens(device):
    x = torch.empty(0, 256, device=device, dtype=torch.bfloat16)
    values, scales = ops.norm_quant(x, x.new_ones(256), 1e-6, "fp8-group128:tma", x.clone())
    assert (values.shape, scales.shape) == ((0, 256), (0, 2))
