"""`linear` against the product in float64."""

import pytest
import torch

from devices import native, on_gpu
from mlafuse import ops
from mlafuse.errors import InputError
from mlafuse.formats import Quant
from mlafuse.formats.projections import QUANTS
from mlafuse.fusions.linear.trial import random_projection
from mlafuse.runtime.readback import relative_error
from mlafuse.runtime.scratch import Scratch

ROUNDING = 0.0025  # of the result, to bfloat16
each_quant = pytest.mark.parametrize("quant", QUANTS)


def inputs(device, quant, tokens, rows=192, columns=256):
    scratch = Scratch(device, torch.bfloat16, torch.float8_e4m3fn)
    projection = random_projection(scratch, quant, rows=rows, columns=columns)
    return scratch.random(tokens, columns), projection


def check(x, projection, by_reference):
    weight, scale, quant = projection
    rows, columns = (torch.arange(size, device=x.device) for size in weight.shape)
    weight = weight.double()
    if quant == Quant.FP8_GROUP128:
        weight *= scale[rows[:, None] // 128, columns // 128]
    elif quant == Quant.FP8_TOKEN:
        weight *= scale.view(-1, 1)
    out, want = ops.linear(x, projection), x.double() @ weight.T
    assert torch.equal(ops.linear(x, projection, settled=True), out)
    with by_reference():
        assert relative_error(ops.linear(x, projection), want) < ROUNDING
    for token in range(len(x)):
        assert relative_error(out[token], want[token]) < ROUNDING, token
    return out


@native
@each_quant
@pytest.mark.parametrize(("tokens", "columns"), [(1, 2432), (8, 128), (9, 1152), (31, 1152)])
def test_each_kernel(device, by_reference, quant, tokens, columns):
    check(*inputs(device, quant, tokens, columns=columns), by_reference)


@native
def test_strided_input_weights_and_scales(device):
    x, (weight, scale, quant) = inputs(device, Quant.FP8_GROUP128, tokens=3)
    wide = weight.view(torch.uint8).repeat(1, 2).view(weight.dtype)[:, 256:]
    strided = ops.linear(x.repeat(1, 2)[:, 256:], (wide, scale.T.contiguous().T, quant))
    assert torch.equal(strided, ops.linear(x, (weight, scale, quant)))


@native
def test_one_scale_for_all_rows(device, by_reference):
    x, (weight, scale, quant) = inputs(device, Quant.FP8_TOKEN, tokens=2)
    check(x, (weight, scale[:1].expand(len(weight)), quant), by_reference)


@native
@each_quant
def test_a_token_gets_the_same_bits_in_any_batch_and_keeps_its_nan(device, quant):
    x, projection = inputs(device, quant, tokens=17, rows=64)
    x[1, 200] = torch.nan
    out = ops.linear(x, projection)
    assert out.isnan().sum(1).tolist() == [0, 64] + [0] * 15
    assert torch.equal(ops.linear(x[-1:], projection), out[-1:])
    assert ops.linear(x[:0], projection).shape == (0, 64)


@pytest.mark.parametrize("device", ["emulated"], indirect=True)
def test_bad_input_is_named(device):
    x, (weight, scale, quant) = inputs(device, Quant.FP8_GROUP128, tokens=2)
    for message, arguments in {
        "projection: expected a tuple": (x, weight),
        "projection: expected scales": (x, (weight, None, quant)),
        r"projection: expected shape \[192, 128\]": (x[:, :128], (weight, scale, quant)),
        "projection's scales: expected shape": (x, (weight, scale[:1], quant)),
        "projection: expected a format": (x, (weight, scale, "nvfp4")),
        "multiples of 64 x 128": (x, (weight[:160], scale, quant)),
        "x: expected at most 32": (x.repeat(17, 1), (weight, scale, quant)),
    }.items():
        with pytest.raises(InputError, match=message):
            ops.linear(*arguments)


@on_gpu
@each_quant
@pytest.mark.parametrize(("rows", "columns"), [(7168, 1024), (7168, 4096), (6144, 2048)])
def test_each_models_o_proj(device, by_reference, quant, rows, columns):
    for tokens in 1, 8, 16, 32:
        check(*inputs(device, quant, tokens, rows, columns), by_reference)
