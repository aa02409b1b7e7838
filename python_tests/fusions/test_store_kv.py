import pytest
import torch

from mlafuse import ops
from mlafuse.errors import InputError
from mlafuse.formats import CacheLayout, Ownership
from tensors import assert_same_bytes, every_value

FP8 = torch.float8_e4m3fn
SENTINEL = 0xA5


def padded_cache(device, layout, dtype, width=512, rope=64, blocks=3, block_size=4):
    """A cache whose pages have a gap after them, and the bytes under it."""
    row = CacheLayout(layout).row_bytes(width, rope)
    memory = torch.full((blocks, block_size * row + 64), SENTINEL, dtype=torch.uint8, device=device)
    return memory[:, :-64].unflatten(1, (block_size, row)).view(dtype), memory


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("layout", "cache_dtype", "width", "rope", "ue8m0"),
    [
        ("16-bit", None, 512, 64, True),
        ("16-bit", None, 256, 32, True),
        ("16-bit", None, 512, 0, True),
        ("fp8", FP8, 512, 64, True),
        ("fp8", FP8, 256, 32, True),
        ("fp8", FP8, 512, 0, True),
        ("fp8", torch.float8_e4m3fnuz, 512, 64, True),
        ("fp8_ds_mla", torch.uint8, 512, 64, True),
        ("fp8_ds_mla", torch.uint8, 512, 64, False),
        ("fp8_ds_mla", torch.uint8, 512, 0, True),
    ],
)
@pytest.mark.parametrize("index", [torch.int64, torch.int32])
def test_the_whole_cache_equals_the_reference(
    device, by_reference, dtype, layout, cache_dtype, width, rope, ue8m0, index
):
    rows = (torch.randn(9, width + rope, device=device) * 30).to(dtype)
    slots = torch.tensor([7, -1, 0, 12, 11, -5, 2**31 - 1, 4], device=device, dtype=index)
    arguments = slots, rows[:, :width], rows[:, width:], layout, 0.17
    (cache, got), (other, want) = (
        padded_cache(device, layout, cache_dtype or dtype, width, rope) for _ in "ab"
    )
    ops.store_kv(cache, *arguments, ue8m0=ue8m0)
    with by_reference():
        ops.store_kv(other, *arguments, ue8m0=ue8m0)
    assert_same_bytes(got, want)
    written = (cache.view(torch.uint8) != SENTINEL).any(-1).flatten().nonzero().flatten()
    assert written.tolist() == [0, 4, 7, 11]
    assert (got[:, -64:] == SENTINEL).all()


@pytest.mark.parametrize(
    ("layout", "dtype"), [("16-bit", torch.bfloat16), ("fp8", FP8), ("fp8_ds_mla", torch.uint8)]
)
def test_a_batch_so_large_that_a_team_takes_a_token(device, by_reference, layout, dtype):
    rows = torch.randn(2570, 576, device=device).bfloat16()
    slots = (torch.randperm(2660, device=device) - 30)[:2563]
    size = 162, 16, CacheLayout(layout).row_bytes(512, 64)
    got, want = (torch.full(size, SENTINEL, dtype=torch.uint8, device=device) for _ in "ab")
    ops.store_kv(got.view(dtype), slots, rows[:, :512], rows[:, 512:], layout, 0.17)
    with by_reference():
        ops.store_kv(want.view(dtype), slots, rows[:, :512], rows[:, 512:], layout, 0.17)
    assert_same_bytes(got, want)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("fp8", "limit"), [(FP8, 448), (torch.float8_e4m3fnuz, 224)])
@pytest.mark.parametrize("scale", [None, 0.3, 1 / 7, 3.0])
def test_every_value_rounds_as_torch_does_and_saturates(device, dtype, fp8, limit, scale):
    values = every_value(dtype).view(128, 512)
    cache = torch.zeros(128, 1, 512, device=device, dtype=fp8)
    latent = values.to(device)
    ops.store_kv(cache, torch.arange(128, device=device), latent, latent[:, :0], "fp8", scale)
    want = (values.float() / torch.tensor([scale or 1.0])).clamp(-limit, limit).to(fp8)
    assert_same_bytes(cache[:, 0], want)


@pytest.mark.parametrize(
    ("layout", "dtype", "stored"), [("fp8", FP8, 2), ("16-bit", torch.bfloat16, 1)]
)
def test_only_the_fp8_layout_is_scaled(device, layout, dtype, stored):
    cache, _ = padded_cache(device, layout, dtype)
    ones = torch.ones(1, 576, device=device, dtype=torch.bfloat16)
    ops.store_kv(cache, torch.tensor([0], device=device), ones[:, :512], ones[:, 512:], layout, 0.5)
    assert (cache[0, 0].float() == stored).all()


@pytest.mark.parametrize(("ue8m0", "scale", "value"), [(True, 2**-7, 384), (False, 3 / 448, 448)])
def test_scaled_rows(device, ue8m0, scale, value):
    cache, _ = padded_cache(device, "fp8_ds_mla", torch.uint8)
    rows = torch.zeros(1, 576, device=device, dtype=torch.bfloat16)
    rows[0, [5, 130, 513]] = torch.tensor([3, -torch.inf, 1.5], device=device).bfloat16()
    slots = torch.tensor([0], device=device)
    ops.store_kv(cache, slots, rows[:, :512], rows[:, 512:], "fp8_ds_mla", ue8m0=ue8m0)
    row = cache[0, 0].cpu()
    values, scales = row[:512].view(FP8).float(), row[512:528].view(torch.float32)
    assert scales[0] == torch.tensor(scale)
    assert {i: values[i] for i in values.nonzero().flatten().tolist()} == {5: value, 130: -448}
    assert scales.isfinite().all()
    assert (scales > 0).all()
    assert row[528:].view(torch.bfloat16)[:3].tolist() == [0, 1.5, 0]


@pytest.mark.parametrize("slots", [[], [-1, 12], [2**32, -(2**32)]])
def test_nothing_to_store(device, by_reference, slots):
    cache, memory = padded_cache(device, "fp8", FP8)
    rows = torch.ones(2, 576, device=device, dtype=torch.bfloat16)
    arguments = (
        torch.tensor(slots, device=device, dtype=torch.int64),
        rows[:, :512],
        rows[:, 512:],
        "fp8",
    )
    for target in cache, cache[:0]:
        ops.store_kv(target, *arguments)
        with by_reference():
            ops.store_kv(target, *arguments)
    assert (memory == SENTINEL).all()


def test_offsets_past_4_gib(device):
    # Untouched memory costs nothing on the CPU.
    cache = torch.empty(125_000, 64, 576, device=device, dtype=FP8)
    cache[-1] = 0
    rows = torch.full((1, 576), 3, device=device, dtype=torch.bfloat16)
    slots = torch.tensor([125_000 * 64 - 2], device=device)
    ops.store_kv(cache, slots, rows[:, :512], rows[:, 512:], "fp8")
    assert cache[-1].float().sum(1).tolist() == [0] * 62 + [3 * 576, 0]


@pytest.mark.parametrize(
    ("ownership", "rows"),
    [(Ownership(1), [1, 4, 7, 11]), (Ownership(1, 3, 0), [4, 11]), (Ownership(0, 3, 1), [0, 1, 2])],
)
def test_only_owned_slots_are_written(device, by_reference, ownership, rows):
    keys = torch.randn(8, 576, device=device).bfloat16()
    slots = torch.tensor([0, 1, 4, 7, 11, 12, 33, 36], device=device)
    arguments = slots, keys[:, :512], keys[:, 512:], "fp8"
    (cache, got), (other, want) = (padded_cache(device, "fp8", FP8) for _ in "ab")
    ops.store_kv(cache, *arguments, ownership=ownership)
    with by_reference():
        ops.store_kv(other, *arguments, ownership=ownership)
    assert_same_bytes(got, want)
    written = (cache.view(torch.uint8) != SENTINEL).any(-1).flatten().nonzero().flatten()
    assert written.tolist() == rows


@pytest.mark.parametrize("ownership", [Ownership(-1), Ownership(0, 0), Ownership(0, 2, 2)])
def test_an_impossible_ownership_is_refused(ownership):
    cache, keys = padded_cache("cpu", "fp8", FP8)[0], torch.ones(1, 576).bfloat16()
    with pytest.raises(InputError, match=r"^ownership: expected"):
        ops.store_kv(cache, torch.tensor([1]), *keys.split(512, 1), "fp8", ownership=ownership)
