"""`store_kv` with DeepSeek-V4's layout. The hosts' folders compare it with their own writers."""

import contextlib

import pytest
import torch

from fusions import test_sparse_attention
from fusions.test_bad_input import every_argument, ones, refused
from mlafuse import ops
from mlafuse.formats import Ownership, PageLayout
from mlafuse.fusions.store_kv.trial import try_store_v4
from mlafuse.runtime.readback import read_v4_cache, relative_error, v4_fields
from mlafuse.runtime.scratch import Scratch
from tensors import assert_same_bytes
from v4_rows import (
    PAGE_BYTES,
    SENTINEL,
    as_cache,
    as_the_hosts,
    blank_pages,
    every_finite_key,
    store,
    varied_keys,
)

FP8, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
each_fp8 = pytest.mark.parametrize(("fp8", "limit"), [(FP8, 448), (FNUZ, 224)])


@pytest.fixture
def written(device, by_reference):
    """Stores into new pages, and returns them if the kernels and the reference agree."""

    def by_both(blocks, block_size, *arguments, **options):
        got = store(blank_pages(blocks, block_size, device), block_size, *arguments, **options)
        with by_reference():
            want = store(blank_pages(blocks, block_size, device), block_size, *arguments, **options)
        assert_same_bytes(got, want)
        return got.cpu()

    return by_both


def test_pages_are_as_long_as_the_hosts():
    assert {size: PageLayout.DS_V4.page_stride_bytes(size) for size in PAGE_BYTES} == PAGE_BYTES
    assert PageLayout.DS_V4.page_stride_bytes(72) == 72 * 584


@each_dtype
@pytest.mark.parametrize("block_size", PAGE_BYTES)
@pytest.mark.parametrize("index", [torch.int64, torch.int32])
def test_every_byte_of_the_pages(written, dtype, block_size, index):
    end = 5 * block_size
    slots = torch.tensor([block_size, -1, 0, end, end - 1, -5, 2**31 - 1, 3 * block_size - 1])
    given = slots.to(index), varied_keys(9, dtype)
    want = as_the_hosts(blank_pages(5, block_size), block_size, *given)
    assert_same_bytes(written(5, block_size, *given), want)


@each_dtype
@each_fp8
def test_every_finite_value(written, dtype, fp8, limit):
    keys = every_finite_key(dtype)
    given = torch.arange(len(keys)), keys
    want = as_the_hosts(blank_pages(3, 64), 64, *given, fp8=fp8, limit=limit)
    assert_same_bytes(written(3, 64, *given, fp8), want)


def test_a_batch_so_large_that_a_warp_takes_a_token(written):
    given = (torch.randperm(850) - 9)[:771], varied_keys(773)
    assert_same_bytes(written(13, 64, *given), as_the_hosts(blank_pages(13, 64), 64, *given))


@pytest.mark.parametrize(("floor", "least"), [(1e-4, -22), (448e-4, -13), (1e-8, -35)])
def test_each_of_the_hosts_floors(written, floor, least):
    given = torch.arange(6), varied_keys(6)
    got = written(3, 2, *given, magnitude_floor=floor)
    assert_same_bytes(got, as_the_hosts(blank_pages(3, 2), 2, *given, floor))
    assert v4_fields(as_cache(got, 2))[1][0, :4].tolist() == [127 + least, 127, 127, 128]


@each_fp8
def test_the_reader_returns_the_keys(written, fp8, limit):
    keys, slots = (torch.randn(6, 512) * 5).bfloat16(), torch.tensor([3, 0, 5, 1, 4, 2])
    latent, rope = read_v4_cache(as_cache(written(3, 2, slots, keys, fp8), 2).view(fp8))
    assert relative_error(latent[slots], keys[:, :448]) < 2**-4  # half a step of FP8
    assert torch.equal(rope[slots], keys[:, 448:].float())


@each_dtype
@each_fp8
def test_nan_stays_in_its_value_and_infinity_saturates(device, by_reference, dtype, fp8, limit):
    keys = torch.ones(2, 512, dtype=dtype)
    keys[0, [3, 450]] = keys[0, 64:128] = torch.nan
    keys[0, 130] = -torch.inf
    for context in contextlib.nullcontext(), by_reference():
        with context:
            memory = store(blank_pages(1, 2, device), 2, torch.arange(2), keys, fp8)
        cache = as_cache(memory.cpu(), 2).view(fp8)
        (values, exponents), rows = v4_fields(cache), torch.cat(read_v4_cache(cache), 1)
        assert torch.equal(rows.isnan(), keys.isnan())
        assert (rows[0, :64].nan_to_num(1) == 1).all() and (rows[1] == 1).all()
        assert values[0].view(fp8)[130].float() == -limit
        assert (exponents[0, :3] - int(fp8 == FNUZ)).tolist() == [119, 105, 247]


def test_only_owned_slots_are_written(written):
    slots, keys = torch.tensor([1, 2, 4, 7, 12, 16, 19]), varied_keys(7)
    want = as_the_hosts(blank_pages(3, 2), 2, torch.tensor([-1, -1, 1, 2, -1, 5, -1]), keys)
    assert_same_bytes(written(3, 2, slots, keys, ownership=Ownership(2, 3, 1)), want)


@pytest.mark.parametrize("blocks", [0, 2])
@pytest.mark.parametrize("slots", [[], [-1, 4], [2**32, -(2**32)]])
def test_nothing_to_store(written, blocks, slots):
    memory = written(blocks, 2, torch.tensor(slots, dtype=torch.int64), varied_keys(2))
    assert (memory == SENTINEL).all()


def test_pages_without_padding_and_keys_from_two_tensors(device):
    cache = torch.full((3, 2, 584), SENTINEL, dtype=torch.uint8, device=device)
    slots, keys = torch.tensor([5, 1, 2]), varied_keys(3)
    latent, rope = (part.contiguous().to(device) for part in keys.split(448, 1))
    ops.store_kv(cache, slots.to(device), latent, rope, PageLayout.DS_V4)
    assert_same_bytes(cache, as_cache(as_the_hosts(blank_pages(3, 2), 2, slots, keys), 2))


def test_offsets_past_4_gib(device):
    # Untouched memory costs nothing on the CPU.
    memory, keys = torch.empty(120_000, 37440, dtype=torch.uint8, device=device), varied_keys(1)
    memory[-1] = SENTINEL
    store(memory, 64, torch.tensor([120_000 * 64 - 2]), keys)
    assert_same_bytes(memory[-1:], as_the_hosts(blank_pages(1, 64), 64, torch.tensor([62]), keys))


@pytest.mark.parametrize("fp8", [FP8, FNUZ])
def test_the_trial_writes_what_the_reference_does(device, by_reference, fp8):
    (got,) = try_store_v4(Scratch(device, torch.bfloat16, fp8))
    with by_reference():
        (want,) = try_store_v4(Scratch(device, torch.bfloat16, fp8))
    assert_same_bytes(got, want)
    assert (v4_fields(as_cache(got, 2))[1][:, -1] == 0).nonzero().flatten().tolist() == [1, 2, 5, 7]


def test_it_traces(device):
    def write(cache, slots, keys):
        ops.store_kv(cache, slots, keys[:, :448], keys[:, 448:], PageLayout.DS_V4)

    torch.compiler.reset()
    compiled = torch.compile(write, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in 5, 7:
        memory, slots, keys = blank_pages(4, 2, device), torch.arange(tokens), varied_keys(tokens)
        compiled(as_cache(memory, 2), slots.to(device), keys.to(device))
        assert_same_bytes(memory, as_the_hosts(blank_pages(4, 2), 2, slots, keys))


def arguments(device="cpu"):
    return {
        "cache": as_cache(blank_pages(3, 2, device), 2),
        "slots": torch.tensor([0, 1], device=device),
        "latent": ones(2, 448, device=device),
        "rope": ones(2, 64, device=device),
        "layout": "fp8_ds_v4",
    }


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layout": "v4"}, "layout: unknown value 'v4'; valid values are .*, fp8_ds_v4$"),
        ({"latent": ones(2, 512)}, "latent, rope: fp8_ds_v4 needs .* of 448 .* got 512 and 64"),
        ({"rope": ones(2, 0)}, "latent, rope: fp8_ds_v4 needs .* of 64, got 448 and 0"),
        ({"cache": blank_pages(3, 2)}, r"cache: expected shape \[blocks, block_size, 584\]"),
        ({"cache": ones(3, 2, 584)}, "cache: expected dtype torch.uint8 or .* got torch.bfloat16"),
        ({"cache": ones(3, 2, 592, dtype=FP8)[..., :584]}, "cache: expected dense pages"),
        (
            {"cache": blank_pages(3, 2).as_strided((3, 2, 584), (1152, 584, 1))},
            r"cache: expected pages that do not overlap, got strides \(1152, 584, 1\)",
        ),
        ({"slots": torch.arange(3)}, "slots: expected at most 2"),
        ({"ue8m0": False}, "ue8m0: expected True for fp8_ds_v4"),
        ({"magnitude_floor": 0.0}, "magnitude_floor: expected a number from 1e-30 to 1e30, got 0"),
        ({"magnitude_floor": torch.nan}, "magnitude_floor: expected a number from .* got nan"),
        ({"magnitude_floor": "1e-4"}, "magnitude_floor: expected a number, got str"),
    ],
)
def test_bad_input(change, message):
    refused(ops.store_kv, arguments() | change, message)


def test_the_kernels_refuse_pages_that_are_not_aligned(device):
    given = arguments(device) | {"cache": ones(3, 1, 584, dtype=torch.uint8, device=device)}
    refused(ops.store_kv, given, "cache: expected rows aligned to 16 bytes")


@pytest.mark.parametrize("layout", ["fp8_ds_v4", PageLayout.DS_V4])
@pytest.mark.parametrize(
    "name", ["rope_store", "decode_prologue", "decode_attention", "sparse_attention"]
)
def test_the_other_ops_refuse_it_by_name(name, layout):
    if name == "sparse_attention":
        given = test_sparse_attention.inputs(torch.device("cpu"), [9], [2])
    else:
        given = every_argument(name)
    message = "^layout: expected one of .* got fp8_ds_v4, which only store_kv takes"
    refused(getattr(ops, name), given | {"layout": layout}, message)
