"""NaN stays NaN, in the same places on every back end, and never spreads to another token."""

import pytest
import torch

from mlafuse import ops
from mlafuse.formats import Activation, CacheLayout, Quant
from mlafuse.runtime.readback import dequantise, empty_cache, index_keys, read_cache, relative_error
from tensors import assert_same_bytes

FP8 = torch.float8_e4m3fn
MICROSCALED = ["mxfp8", "mxfp8:swizzled", "mxfp4", "nvfp4", "nvfp4:swizzled"]
FP8_FORMATS = ["fp8-static", "fp8-token", "fp8-token:fast_token", "fp8-group64:column:floored"]
FP8_FORMATS += ["fp8-group128:tma:swap_ab", "fp8-group128:packed:ue8m0:fast_group"]
WIDTH, COLUMN = 2304, 77


def spoiled(device, dtype):
    """A sound row, a row of NaN, one with a single NaN, and one with an infinity."""
    x = torch.randn(4, WIDTH).to(dtype)
    x[1], x[2, COLUMN], x[3, COLUMN] = torch.nan, -torch.nan, torch.inf
    return x.to(device), torch.ones(WIDTH, dtype=dtype, device=device)


def nans_of(name, values, scales):
    return dequantise(values.cpu(), scales.cpu(), Activation.parse(name)).isnan()


def around_column(name):
    """The values that a NaN in COLUMN takes with it."""
    size = Activation.parse(name).quant.block_size or 1
    return torch.arange(WIDTH) // size == COLUMN // size


@pytest.mark.parametrize("name", MICROSCALED + FP8_FORMATS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_norm_keeps_nan(device, by_reference, name, dtype):
    x, weight = spoiled(device, dtype)
    options = {"scale": 0.03 if name == Quant.FP8_STATIC else None, "fp8_dtype": FP8}
    got = ops.norm_quant(x, weight, 1e-6, name, **options)
    with by_reference():
        want = ops.norm_quant(x, weight, 1e-6, name, **options)
    for nans in nans_of(name, *got), nans_of(name, *want):
        assert not nans[0].any() and nans[1:3].all()
        assert torch.equal(nans[3], around_column(name))
    if name in ("mxfp8", "mxfp4", "nvfp4"):
        for ours, theirs in zip(got, want, strict=True):
            assert_same_bytes(ours[1:], theirs[1:])
    elif name in FP8_FORMATS:
        # Some rules take the GPU's approximate reciprocal.
        torch.testing.assert_close(got[1][1:], want[1][1:], rtol=1e-6, atol=0)


@pytest.mark.parametrize("name", MICROSCALED + FP8_FORMATS)
def test_a_nan_in_the_weight_reaches_every_row(device, by_reference, name):
    x, weight = (
        torch.randn(2, WIDTH, device=device).bfloat16(),
        spoiled(device, torch.bfloat16)[0][2],
    )
    options = {"scale": 0.03 if name == Quant.FP8_STATIC else None, "fp8_dtype": FP8}
    results = [ops.norm_quant(x, weight, 1e-6, name, **options)]
    with by_reference():
        results += [ops.norm_quant(x, weight, 1e-6, name, **options)]
    for result in results:
        assert torch.equal(nans_of(name, *result), around_column(name).expand(2, -1))


@pytest.mark.parametrize(("name", "code"), [("mxfp8", 0xFF), ("mxfp4", 0xFF), ("nvfp4", 0x7F)])
def test_a_block_of_nan_is_zeros_under_a_scale_of_nan(device, name, code):
    values, scales = ops.norm_quant(*spoiled(device, torch.bfloat16), 1e-6, name)
    assert not values.view(torch.uint8)[1].any()
    assert (scales.view(torch.uint8)[1] == code).all()


@pytest.mark.parametrize("layout", list(CacheLayout))
@pytest.mark.parametrize("ue8m0", [False, True])
def test_a_cache_keeps_nan(device, by_reference, layout, ue8m0):
    keys = spoiled(device, torch.bfloat16)[0][:3, :576]

    def stored():
        cache = empty_cache(layout, 3, 1, 512, 64, keys.dtype, FP8).to(device)
        slots = torch.arange(3, device=device)
        ops.store_kv(cache, slots, *keys.split(512, 1), layout, ue8m0=ue8m0)
        return torch.cat(read_cache(cache.cpu(), layout, 512), 1)

    got = stored()
    with by_reference():
        want = stored()
    assert torch.equal(got.isnan(), keys.isnan().cpu())
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def test_the_indexer_keeps_nan(device, by_reference):
    rows = spoiled(device, torch.bfloat16)[0][:2]
    floats, places = torch.ones(128, device=device), torch.arange(2, device=device)

    def prepared():
        cache = torch.zeros(1, 2, 132, dtype=torch.uint8, device=device)
        outputs = ops.indexer(
            *(rows[:, :256].unflatten(1, (2, 128)), rows[:, :128], floats[:4].view(2, 2)),
            *(floats, floats, 1e-6),
            softmax_scale=1.0,
            positions=places,
            cos_sin=floats.view(2, 64),
            cache=cache,
            slots=places,
            fp8_dtype=FP8,
        )
        keys, scales = index_keys(cache.cpu())
        return [tensor.cpu().float() for tensor in (outputs[0], keys.view(FP8), outputs[1], scales)]

    got = prepared()
    with by_reference():
        want = prepared()
    for values in *got[:2], *want[:2]:
        assert values[1].isnan().all() and not values[0].isnan().any()
    assert max(map(relative_error, got[2:], want[2:])) < 1e-6
    assert all(tensor.isfinite().all() for tensor in got[2:])
