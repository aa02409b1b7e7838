"""`sparse_attention` against attention in float64, token by token."""

from contextlib import contextmanager
from unittest.mock import Mock, patch

import pytest
import torch

from devices import native, on_gpu
from mlafuse import ops
from mlafuse.errors import InputError
from mlafuse.formats import CacheLayout
from mlafuse.fusions.prefill import limits, trial
from mlafuse.runtime import library, registry
from mlafuse.runtime.readback import read_cache, relative_error
from mlafuse.runtime.scratch import Scratch

PLAIN, SCALED = limits.LAYOUTS
# The softmax's weights and the result are each rounded to bfloat16. So are scaled FP8 rows, as in
# the hosts' kernels, and their error grows through the softmax.
ROUNDING = {PLAIN: 0.004, SCALED: 0.012}
each_layout = pytest.mark.parametrize("layout", limits.LAYOUTS)


@pytest.fixture(autouse=True)
def largest_bands():
    """With one SM, even a few tokens share their rows."""
    with sms(1):
        yield


@contextmanager
def sms(count):
    registry.forget()
    with patch.object(library, "multiprocessors", return_value=count):
        yield
    registry.forget()


def inputs(device, lengths, tokens, *, layout=PLAIN, heads=2, width=40, page_size=16):
    scratch = Scratch(device, torch.bfloat16, torch.float8_e4m3fn)
    shape = {"heads": heads, "width": width, "layout": layout, "page_size": page_size}
    given = trial.prefill(scratch, lengths=lengths, tokens=tokens, **shape)
    if layout == SCALED:  # SGLang's scales need not be powers of two.
        scales = given["cache"].view(torch.float32)[..., 128:132]
        scales *= 0.3 + torch.rand(scales.shape).to(device)
    return given


def run(given):
    return ops.sparse_attention(**given)


def selected_slots(given, token):
    (pages, size, _), starts = given["cache"].shape, given["starts"].tolist()
    request = sum(start <= token for start in starts) - 1
    if request == len(starts) - 1:
        return []
    count = None if given.get("lengths") is None else int(given["lengths"][token])
    row = range(pages) if given["table"] is None else given["table"][request].tolist()
    places = [divmod(at, size) for at in given["selection"][token, :count].tolist() if at >= 0]
    places = [(row[place], offset) for place, offset in places if place < len(row)]
    return [page * size + offset for page, offset in places if 0 <= page < pages]


def in_float64(given, tokens):
    rows = torch.cat(read_cache(given["cache"], given["layout"], 512), 1)
    for token in tokens:
        keys = rows[selected_slots(given, token)].double()
        query = torch.cat([given["absorbed"][token], given["rotated"][token]], 1).double()
        yield (query @ keys.T * given["softmax_scale"]).softmax(-1) @ keys[:, :512]


def check(given, by_reference, every=1):
    out, bound = run(given), ROUNDING[given["layout"]]
    with by_reference():
        referred = run(given)
    tokens = range(len(out) - 1, -1, -every)
    for token, want in zip(tokens, in_float64(given, tokens), strict=True):
        assert relative_error(out[token], want) < bound, token
        assert relative_error(referred[token], want) < bound, token
    return out


@native
@each_layout
@pytest.mark.parametrize("heads", [3, 8, 20])
def test_a_chunk_after_a_prefix_that_goes_round_the_stages(device, by_reference, layout, heads):
    tokens = min(8, 64 // heads) + 1
    check(inputs(device, [400], [tokens], layout=layout, heads=heads, width=90), by_reference)


@native
@pytest.mark.parametrize("page_size", [1, 24])
def test_decodes_beside_prompts_and_a_request_without_tokens(device, by_reference, page_size):
    lengths, tokens = [70, 1, 9, 11, 49], [1, 1, 0, 11, 3]
    check(inputs(device, lengths, tokens, page_size=page_size), by_reference)


@native
@pytest.mark.parametrize("rows", [63, 64, 65])
def test_the_edge_of_a_step(device, by_reference, rows):
    check(inputs(device, [rows], [2], width=rows), by_reference)


@native
def test_gaps_repeats_and_entries_that_name_no_row(device, by_reference):
    given = inputs(device, [300], [4], width=70)
    selection = given["selection"]
    selection[0, :60:2] = selection[1, :65] = -1
    selection[2, 5], given["table"][0, 3], given["table"][0, 4] = 10_000, -1, 10_000
    selection[3, :20] = selection[0, 61:63] = selection[0, 69].item()
    check(given, by_reference)


@native
def test_a_selection_of_slots_counts_up_to_its_length(device, by_reference):
    given = inputs(device, [90], [3], layout=SCALED, page_size=1)
    given["selection"][0, 6] = len(given["cache"])
    lengths = given["starts"].new_tensor([40, 1, 17])
    check(given | {"table": None, "lengths": lengths}, by_reference)


@native
def test_slots_that_meet_in_the_hash_table(device, by_reference):
    """The cache repeats one page, in which each slot's row is known by its remainder."""
    given = inputs(device, [61], [8], page_size=61, width=30)
    many = torch.randint(0, 500, (8, 30)) * 32768 + torch.randint(0, 3, (8, 30))
    small = given | {"table": None, "selection": (many % 61).int().to(device)}
    cache = given["cache"].expand(limits.MAX_SLOTS // 61, -1, -1)
    out = run(small | {"cache": cache, "selection": many.int().to(device)})
    for token, want in enumerate(in_float64(small, range(8))):
        assert relative_error(out[token], want) < ROUNDING[PLAIN]


@native
@each_layout
def test_nan_in_other_rows_and_other_requests_changes_nothing(device, layout):
    given = inputs(device, [100, 50], [3, 2], layout=layout, width=9)
    clean, dead = run(given), torch.ones(given["cache"].shape[:2], dtype=torch.bool, device=device)
    dead.view(-1)[[slot for token in range(3) for slot in selected_slots(given, token)]] = False
    given["cache"].view(torch.uint8)[dead] = 0xFF
    spoilt = run(given)
    assert torch.equal(spoilt[:3], clean[:3]) and clean.isfinite().all()
    assert spoilt[3:].isnan().all()


@native
def test_padding_gives_zeros_and_a_querys_nan_stays_with_it(device, by_reference):
    given = inputs(device, [20, 40], [3, 4])
    given["starts"][-1] -= 2  # The last two tokens belong to no request.
    given["selection"][1] = -1
    given["absorbed"][[1, 5, 6]] = torch.nan
    out = check(given, by_reference)
    assert not out[[1, 5, 6]].any()
    given["rotated"][0, 1, 7] = torch.nan
    spoilt = run(given)
    assert spoilt[0, 1].isnan().all() and torch.equal(spoilt[0, 0], out[0, 0])
    assert torch.equal(spoilt[1:], out[1:])


@native
def test_scores_far_apart_overflow_nothing(device, by_reference):
    check(inputs(device, [200], [2], width=150) | {"softmax_scale": 30.0}, by_reference)


@native
@pytest.mark.parametrize("chunk", [4, 8])
def test_fp8_gives_the_same_bits_whether_or_not_its_copy_has_room(device, by_reference, chunk):
    """The cache ends inside a run. Room for two runs is too little from the second chunk on."""
    given = inputs(device, [70, 80], [4, 4], layout=SCALED, page_size=10)
    given["table"] = torch.arange(16, dtype=torch.int32, device=device).view(2, 8)
    results = []
    for runs in 1, 2, 3:
        with patch.multiple(limits, copied_runs=Mock(return_value=runs), _MAX_CHUNK_TOKENS=chunk):
            registry.forget()
            results.append(check(given, by_reference))
    assert all(torch.equal(result, results[0]) for result in results)


@native
def test_a_batch_in_several_chunks_and_bands_of_one_token(device, by_reference):
    given = inputs(device, [30, 60], [4, 7], width=20)
    with patch.object(limits, "_MAX_CHUNK_TOKENS", 4), sms(132):
        check(given, by_reference)


@native
def test_strided_tensors_and_offsets_past_2_gib(device):
    given = inputs(device, [70], [3], layout=SCALED)
    want, small = run(given), given["cache"]
    room = torch.empty(len(small), 1 << 30, dtype=torch.uint8, device=device)
    strided = {
        "cache": room[:, : small[0].numel()].view(small.shape).copy_(small),
        "absorbed": given["absorbed"].transpose(0, 1).contiguous().transpose(0, 1),
        "selection": given["selection"].repeat(1, 2)[:, :40],
    }
    assert torch.equal(run(given | strided), want)


def test_it_is_traced_as_one_op():
    given, graphs = inputs(torch.device("cpu"), [9, 3], [2, 1]), []
    traced = torch.compile(
        run, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
    )
    assert torch.equal(traced(given), run(given))
    assert "mlafuse.sparse_attention" in graphs[0].code


def test_the_hooks_leave_small_batches_decodes_and_speculation_to_the_host():
    assert limits.takes(tokens=128, requests=1, longest=128)
    assert limits.takes(tokens=400, requests=200, longest=201)
    assert not limits.takes(tokens=127, requests=1, longest=127)
    assert not limits.takes(tokens=399, requests=200, longest=200)
    assert not limits.takes(tokens=512, requests=128, longest=4)


def test_bands_shrink_until_they_would_need_another_wave():
    def size(tokens, heads=8):
        return limits.band_tokens(tokens=tokens, requests=1, heads=heads, sms=132)

    assert [size(tokens) for tokens in (132, 133, 1056, 1100, 4096)] == [1, 2, 8, 5, 8]
    assert (size(4096, heads=16), size(4096, heads=32), size(4096, heads=1)) == (4, 2, 8)
    assert [limits.chunk_tokens(tokens) for tokens in (1, 8192, 8194)] == [1, 8192, 4097]
    assert [limits.copied_runs(tokens) for tokens in (1, 128, 4096, 9999)] == [1, 64, 2048, 2048]


BAD = {
    r"rotated: expected shape \[3, 2,": lambda given: {"rotated": given["rotated"][:, :1]},
    "layout: expected 16-bit or fp8_ds_mla": lambda given: {"layout": CacheLayout.FP8},
    "cache: expected dtype": lambda given: {"layout": SCALED},
    "cache: expected one slot": lambda given: {"cache": given["cache"][:0]},
    r"cache: expected at most 2\^24": lambda given: {
        "cache": given["cache"][:1].expand((1 << 20) + 1, -1, -1)
    },
    "softmax_scale: expected.*positive": lambda given: {"softmax_scale": -1.0},
    "selection: expected dtype": lambda given: {"selection": given["selection"].long()},
    "selection: expected one entry": lambda given: {"selection": given["selection"][:, :0]},
    "selection: expected at most 2048": lambda given: {
        "selection": given["selection"].repeat(1, 52)
    },
    "starts: expected the bounds": lambda given: {"starts": given["starts"][:1]},
    r"table: expected shape \[2,": lambda given: {"table": given["table"][:1]},
    r"lengths: expected shape \[3\]": lambda given: {"lengths": given["starts"][:2]},
    "up to 32 heads": lambda given: {
        part: given[part].repeat(1, 17, 1) for part in ("absorbed", "rotated")
    },
}


@pytest.mark.parametrize("device", ["emulated"], indirect=True)
@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_named(device, message):
    given = inputs(device, [9, 3], [2, 1])
    with pytest.raises(InputError, match=message):
        run(given | BAD[message](given))


@on_gpu
@each_layout
@pytest.mark.parametrize("heads", [8, 16, 32])
def test_serving_sizes_and_the_same_bits_in_every_run(device, by_reference, layout, heads):
    shape = {"layout": layout, "heads": heads, "width": 2048, "page_size": 64}
    for lengths, tokens in (
        ([4096], [4096]),
        ([70_000, 3000, 9000], [1, 300, 8300]),
    ):
        given = inputs(device, lengths, tokens, **shape)
        with sms(torch.cuda.get_device_properties(device).multi_processor_count):
            out = check(given, by_reference, every=43)
            assert all(torch.equal(run(given), out) for _ in range(20))


@on_gpu
def test_a_graph_is_replayed_with_other_requests(device):
    given = inputs(device, [5000, 5000], [100, 100], layout=SCALED, heads=16, width=512)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = run(given)
    for starts in [0, 100, 200], [0, 3, 150], [0, 0, 200]:
        given["starts"].copy_(torch.tensor(starts))
        graph.replay()
        assert relative_error(out, torch.stack([*in_float64(given, range(200))])) < ROUNDING[SCALED]
