import pytest
import torch

from mlafuse import ops
from mlafuse.errors import InputError
from tensors import assert_same_bytes

FP8 = torch.float8_e4m3fn
UNTOUCHED = -1000.0  # no FP8 value


def pool(device, pages, page_size, width=576, fp8=FP8, dtype=torch.bfloat16):
    cache = (torch.randn(pages, page_size, width) * 20).to(fp8).to(device)
    return cache, torch.full(cache.shape, UNTOUCHED, dtype=dtype, device=device)


def indices(device, values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def widened_slots(cache, out):
    """The slots that were written, each of which must hold its row."""
    rows, source = out.cpu().flatten(0, 1), cache.cpu().flatten(0, 1).to(out.dtype)
    written = (rows != UNTOUCHED).any(1)
    assert_same_bytes(rows[written], source[written])
    return written.nonzero().flatten().tolist()


@pytest.fixture(params=["native", "reference"])
def gather(request, device, by_reference):
    def through_the_reference(*arguments):
        with by_reference():
            ops.gather_kv(*arguments)

    return ops.gather_kv if request.param == "native" else through_the_reference


@pytest.mark.parametrize("width", [576, 288, 512, 1160])
def test_only_live_rows_are_widened(device, gather, width):
    cache, out = pool(device, 8, 4, width)
    table = indices(device, [[5, 2, 7], [6, 6, 6], [0, 6, 6], [5, 1, 6]])
    gather(cache, table, indices(device, [0, 6, 6, 7, 12]), out)
    assert widened_slots(cache, out) == [0, 4, 8, 9, 20, 21, 22, 23]


def test_a_flat_list_of_slots_is_one_request(device, gather):
    cache, out = pool(device, 64, 1)
    slots, starts = indices(device, [9, 3, 60, 17, 11, 12]), indices(device, [0, 1, 3, 4, 6])
    gather(cache, slots[None], starts[:4:3], out)
    assert widened_slots(cache, out) == [3, 9, 17, 60]


def test_pages_outside_the_cache_and_tokens_beyond_the_table_are_skipped(device, gather):
    cache, out = pool(device, 16, 2)
    table = indices(device, [[-1, 16, 3, 9], [2**31 - 1, 1, 4, 9]])[:, :3]
    gather(cache, table, indices(device, [0, 9, 13]), out)
    assert widened_slots(cache, out) == [2, 3, 6, 7]


def test_shared_prefixes_never_cost_more_than_the_whole_cache(device, gather):
    cache, out = pool(device, 4, 2)
    gather(cache, indices(device, [[1, 2]] * 3), indices(device, [0, 4, 8, 12]), out)
    assert widened_slots(cache, out) == list(range(8))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("fp8", [FP8, torch.float8_e4m3fnuz])
def test_every_code_widens_as_torch_does(device, dtype, fp8):
    codes = torch.arange(256, dtype=torch.uint8).repeat(2, 1, 1).view(fp8)
    out = torch.zeros(codes.shape, dtype=dtype, device=device)
    ops.gather_kv(codes.to(device), indices(device, [[1]]), indices(device, [0, 1]), out)
    got, want = out[1].cpu(), codes[1].to(dtype)
    assert torch.equal(got.isnan(), want.isnan())
    assert_same_bytes(got.nan_to_num(), want.nan_to_num())


def test_more_rows_than_one_pass_of_the_grid(device):
    cache, out = pool(device, 60_000, 1, 8)
    table = torch.randperm(60_000, dtype=torch.int32).view(6, -1)
    ops.gather_kv(cache, table.to(device), indices(device, range(0, 35_000, 5000)), out)
    assert widened_slots(cache, out) == sorted(table[:, :5000].flatten().tolist())


def test_one_short_request_in_a_pool_of_millions(device):
    # Untouched memory costs nothing on the CPU, and offsets here pass 4 GiB.
    cache = torch.empty(125_000, 64, 576, device=device, dtype=FP8)
    out = torch.empty(cache.shape, device=device, dtype=torch.bfloat16)
    cache[-2:], out[-2:] = pool(device, 2, 64)
    ops.gather_kv(cache, indices(device, [[124_999]]), indices(device, [0, 3]), out)
    assert widened_slots(cache[-2:], out[-2:]) == [64, 65, 66]


@pytest.mark.parametrize("requests", [0, 2])
def test_no_live_tokens(device, gather, requests):
    cache, out = pool(device, 4, 2)
    table = indices(device, [[1, 2]] * 2)[:requests]
    gather(cache, table, indices(device, [0] * (requests + 1)), out)
    assert widened_slots(cache, out) == []


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("cache", lambda x: x.bfloat16()),
        ("table", lambda x: x.long()),
        ("starts", lambda x: x[:1]),
        ("out", lambda x: x[:3]),
        ("out", lambda x: x.float()),
        ("out", lambda x: x[:1].expand_as(x)),
    ],
)
def test_bad_input_is_named_before_anything_is_written(device, name, spoil):
    cache, out = pool(device, 4, 2)
    table, starts = indices(device, [[1]]), indices(device, [0, 2])
    arguments = {"cache": cache, "table": table, "starts": starts, "out": out}
    with pytest.raises(InputError, match=f"^{name}: expected .*, got "):
        ops.gather_kv(**arguments | {name: spoil(arguments[name])})
    assert widened_slots(cache, out) == []


@pytest.mark.gpu
def test_a_graph_follows_the_lengths_of_each_replay():
    cache, out = pool("cuda", 8, 4)
    table, starts = indices("cuda", [[5, 2], [1, 6]]), indices("cuda", [0, 0, 0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ops.gather_kv(cache, table, starts, out)
    starts.copy_(indices("cuda", [0, 5, 6]))
    graph.replay()
    assert widened_slots(cache, out) == [4, 8, 20, 21, 22, 23]
