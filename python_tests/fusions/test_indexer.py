import os
from functools import partial

import pytest
import torch

from mlafuse import ops
from mlafuse.errors import InputError
from mlafuse.runtime.readback import index_keys, relative_error
from tensors import assert_last_bit_only, assert_same_bytes, random

FP8 = torch.float8_e4m3fn
SENTINEL = 0x55


def arguments(device, tokens=9, heads=5, dtype=torch.bfloat16, **changes):
    """Key and weights are columns of one projection, and pages are padded, as in the hosts."""
    floats = partial(random, device, dtype=torch.float32)
    projected = random(device, tokens, 128 + 64, dtype=dtype, spread=3, mean=1)
    pages = torch.full((tokens + 1, 4 * 132 + 16), SENTINEL, dtype=torch.uint8, device=device)
    return {
        "query": (floats(tokens, heads, 128) * floats(tokens, heads, 1).mul(2).exp()).to(dtype),
        "key": projected[:, :128],
        "weights": projected[:, 128 : 128 + heads],
        "norm_weight": floats(128),
        "norm_bias": floats(128),
        "eps": 1e-6,
        "softmax_scale": 128**-0.5,
        "positions": torch.randint(50, (tokens,), device=device),
        "cos_sin": random(device, 50, 64, dtype=dtype),
        "cache": pages[:, : 4 * 132].unflatten(1, (4, 132)),
        "slots": torch.randperm(4 * tokens, device=device)[:tokens],
        "selection": torch.zeros(tokens, 1040, dtype=torch.int32, device=device)[:, :1032],
    } | changes


def whole(view):
    """All the memory behind a view."""
    return view.new_empty(0).set_(view.untyped_storage())


def both_ways(by_reference, given):
    """Query, weights, cache and selection: from the kernel, then from the reference."""

    def run():
        own = {
            name: whole(given[name]).clone().as_strided(given[name].shape, given[name].stride())
            for name in ("cache", "selection")
        }
        return *ops.indexer(**given | own), own["cache"], own["selection"]

    got = run()
    with by_reference():
        return got, run()


def assert_same_keys(got, want):
    (values, scales), (wanted_values, wanted_scales) = index_keys(got), index_keys(want)
    assert_last_bit_only(values, wanted_values)
    torch.testing.assert_close(scales, wanted_scales, rtol=1e-6, atol=0)
    padding = whole(got).view(len(got), -1)[:, 4 * 132 :]
    assert (padding == SENTINEL).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("neox", [True, False])
@pytest.mark.parametrize("ue8m0", [True, False])
@pytest.mark.parametrize(("tokens", "heads"), [(1, 64), (3, 32), (35, 5)])
def test_it_matches_the_reference(device, by_reference, tokens, heads, dtype, neox, ue8m0):
    given = arguments(device, tokens, heads, dtype, neox=neox, ue8m0=ue8m0)
    got, want = both_ways(by_reference, given)
    assert_same_bytes(got[0], want[0])
    assert_same_bytes(got[1], want[1])
    assert_same_keys(got[2], want[2])
    assert_same_bytes(whole(got[3]), whole(want[3]))
    assert (got[3] == -1).all()


def test_a_repeated_launch_takes_the_new_tensors(device, by_reference):
    for given in [arguments(device) for _ in range(2)]:
        got, want = both_ways(by_reference, given)
        assert_same_bytes(got[0], want[0])
        assert_same_bytes(got[1], want[1])
        assert_same_keys(got[2], want[2])
        assert (got[3] == -1).all()


def test_float_tables_and_weights_and_fnuz(device, by_reference):
    given = arguments(device, fp8_dtype=torch.float8_e4m3fnuz)
    given |= {"cos_sin": torch.randn(50, 64).to(device), "weights": torch.randn(9, 5).to(device)}
    got, want = both_ways(by_reference, given)
    assert_same_bytes(got[0], want[0])
    assert_same_bytes(got[1], want[1])
    assert_same_keys(got[2], want[2])


@pytest.mark.parametrize("neox", [True, False])
def test_the_hadamard_transform_matches_the_reference(device, by_reference, neox):
    got, want = both_ways(by_reference, arguments(device, neox=neox, hadamard=True))
    assert_last_bit_only(got[0], want[0])
    assert_same_bytes(got[1], want[1])
    assert_same_keys(got[2], want[2])


def test_with_the_hadamard_transform_a_keys_largest_value_is_the_limit(device):
    given = arguments(device, tokens=1, slots=torch.tensor([6]).to(device))
    ops.indexer(**given, hadamard=True)
    assert index_keys(given["cache"])[0][6].view(FP8).float().abs().max() == 448


def test_the_hadamard_transform_is_sylvesters(device):
    given = arguments(device, tokens=1, heads=1, weights=torch.ones(1, 1).to(device))
    given |= {"cos_sin": torch.tensor([[1.0] * 32 + [0.0] * 32]).to(device), "softmax_scale": 1.0}
    values, scales = ops.indexer(**given, hadamard=True)
    signs = torch.tensor([[(-1.0) ** (i & j).bit_count() for i in range(128)] for j in range(128)])
    want = given["query"].float().cpu() @ signs / 128**0.5
    assert relative_error(values.float().cpu() * scales.cpu(), want) < 2**-4


def test_skipped_slots_write_nothing(device):
    given = arguments(device, tokens=5, slots=torch.tensor([-1, 6, 24, 1 << 40]).to(device))
    ops.indexer(**given)
    values, scales = index_keys(given["cache"])
    assert (values != SENTINEL).any(1).nonzero().tolist() == [[6]]
    assert (scales.view(torch.int32) != 0x55555555).nonzero().tolist() == [[6]]


def test_zero_heads_make_no_nan(device):
    given = arguments(device, tokens=1, slots=torch.tensor([0]).to(device))
    for name in ("query", "key", "norm_bias"):
        given[name].zero_()
    query, weights = ops.indexer(**given)
    keys, scales = index_keys(given["cache"])
    assert not query.float().any() and not keys[0].view(FP8).float().any()
    assert weights.isfinite().all() and scales[0] == 2**-22


@pytest.mark.parametrize("ue8m0", [True, False])
def test_infinity_saturates(device, ue8m0):
    given = arguments(device, tokens=1, ue8m0=ue8m0)
    given["query"][0, :, 100] = -torch.inf
    query, weights = ops.indexer(**given)
    assert (query.float()[0, :, 100] == -448).all()
    assert query.float().isfinite().all() and weights.isfinite().all()


def test_no_cache_and_no_tokens(device, by_reference):
    given = arguments(device, cache=None, slots=None, selection=None)
    got = ops.indexer(**given)
    with by_reference():
        assert_same_bytes(got[0], ops.indexer(**given)[0])
    assert [output.shape for output in ops.indexer(**arguments(device, 0))] == [(0, 5, 128), (0, 5)]


@pytest.mark.gpu
def test_pages_past_2_gib():
    cache = torch.zeros(300_000, 64, 132, dtype=torch.uint8, device="cuda")
    given = arguments("cuda", tokens=1, cache=cache[:1], slots=torch.tensor([63]).cuda())
    ops.indexer(**given)
    ops.indexer(**given | {"cache": cache, "slots": torch.tensor([300_000 * 64 - 1]).cuda()})
    assert cache[0].any() and torch.equal(cache[0], cache[-1])


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("query", lambda x: x[..., :64], r"shape \[tokens, heads, 128\], got \[9, 5, 64\]"),
        ("query", lambda x: x[:, :0], "one head or more"),
        ("key", lambda x: x.half(), "dtype torch.bfloat16, got torch.float16"),
        ("key", lambda x: x.new_zeros(9, 129)[:, 1:], "rows aligned to 16 bytes"),
        ("weights", lambda x: x[:, :4], r"shape \[9, 5\], got \[9, 4\]"),
        ("norm_bias", lambda x: x.bfloat16(), "dtype torch.float32"),
        ("eps", lambda _: -1.0, "a number that is not negative"),
        ("positions", lambda x: x[1:], r"shape \[9\], got \[8\]"),
        ("cos_sin", lambda x: x[:, :32], r"shape \[positions, 64\]"),
        ("cache", lambda x: x[:, ::2], "pages without gaps"),
        ("cache", lambda x: x[..., :128], r"shape \[blocks, block_size, 132\]"),
        ("slots", lambda _: None, "a tensor, since cache is given"),
        ("slots", lambda x: x.repeat(2), "at most 9"),
        ("selection", lambda x: x.long(), "dtype torch.int32"),
        ("selection", lambda x: x[:, :6], "a width that is a multiple of 4"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(device, name, spoil, message):
    given = arguments(device)
    with pytest.raises(InputError, match=f"{name}: expected {message}"):
        ops.indexer(**given | {name: spoil(given[name])})
    assert (given["cache"] == SENTINEL).all() and not given["selection"].any()


def test_it_is_a_sound_torch_op():
    given = arguments("cpu")
    given |= {"neox": True, "hadamard": False, "ue8m0": True, "fp8_dtype": FP8}
    results = torch.library.opcheck(
        torch.ops.mlafuse.indexer.default, (), given, test_utils="test_faketensor"
    )
    assert results == {"test_faketensor": "SUCCESS"}


@pytest.mark.gpu
@pytest.mark.skipif(
    "PYTORCH_NO_CUDA_MEMORY_CACHING" in os.environ, reason="capture needs torch's allocator"
)
def test_it_replays_in_a_cuda_graph():
    given, graph = arguments("cuda"), torch.cuda.CUDAGraph()
    ops.indexer(**given)
    with torch.cuda.graph(graph):
        replayed = ops.indexer(**given)
    given["query"].normal_()
    given["positions"].random_(50)
    graph.replay()
    for pair in zip(replayed, ops.indexer(**given), strict=True):
        assert_same_bytes(*pair)
