import pytest
import torch

from mlafuse import ops
from mlafuse.formats import Activation
from mlafuse.runtime.readback import dequantise, relative_error
from tensors import assert_last_bit_only, assert_same_bytes, every_value, random

FORMS = (
    *("fp8-group128", "fp8-group128:ue8m0", "fp8-group128:tma:ue8m0:swap_ab"),
    *("fp8-group128:column:floored", "fp8-group128:fast_group"),
)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("rows", "width"), [(0, 256), (1, 128), (5, 384), (35, 256), (3, 2048)])
@pytest.mark.parametrize("name", FORMS)
def test_it_makes_the_references_values_and_layout(device, by_reference, dtype, rows, width, name):
    x = random(device, rows, 2 * width + 8, dtype=dtype, spread=2.0)[:, 8:]
    values, scales = ops.silu_quant(x, name)
    with by_reference():
        want, want_scales = ops.silu_quant(x, name)
    assert scales.stride() == want_scales.stride()
    # Exponentials differ in a last bit, which now and then moves a group's largest value a step.
    torch.testing.assert_close(scales, want_scales, rtol=2 * torch.finfo(dtype).eps, atol=0)
    assert_last_bit_only(values, want)


@pytest.mark.parametrize("fp8", [torch.float8_e4m3fn, torch.float8_e4m3fnuz])
def test_it_is_one_fp8_rounding_from_float64(device, fp8):
    x = random(device, 9, 512, spread=2.0)
    values, scales = ops.silu_quant(x, FORMS[0], fp8_dtype=fp8)
    gate, up = x.cpu().double().chunk(2, 1)
    got = dequantise(values.cpu(), scales.cpu(), Activation.parse(FORMS[0]))
    assert values.dtype == fp8
    assert relative_error(got, (gate * gate.sigmoid() * up).float()) < 0.03


def test_every_finite_gate_gives_its_silu(device):
    """Each gate fills a group by itself, so the group's scale shows its SiLU."""
    gates = every_value(torch.bfloat16)[::61]
    gates = gates[gates.abs() < 1e30]
    x = torch.cat([gates[:, None].expand(-1, 128), torch.ones(len(gates), 128).bfloat16()], 1)
    values, scales = ops.silu_quant(x.to(device), FORMS[0], fp8_dtype=torch.float8_e4m3fn)
    got = values[:, 0].cpu().double() * scales[:, 0].cpu()
    exact = gates.double() * gates.double().sigmoid()
    torch.testing.assert_close(got, exact, rtol=torch.finfo(torch.bfloat16).eps, atol=1e-10)


def test_a_padded_tokens_unwritten_row_reaches_no_other_row(device):
    x = random(device, 3, 256)
    clean = ops.silu_quant(x, FORMS[1])
    x[1] = torch.nan
    got = ops.silu_quant(x, FORMS[1])
    assert got[0][1].float().isnan().all()
    for part, want in zip(got, clean, strict=True):
        assert_same_bytes(part[::2], want[::2])
