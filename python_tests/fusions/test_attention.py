"""`decode_attention` against attention in float64, request by request."""

from unittest.mock import patch

import pytest
import torch

from devices import native, on_gpu
from mlafuse import ops
from mlafuse.errors import InputError
from mlafuse.formats import CacheLayout
from mlafuse.fusions.attention import limits, trial, tuning
from mlafuse.runtime import library, registry
from mlafuse.runtime.readback import read_cache, relative_error
from mlafuse.runtime.scratch import Scratch, random_cache

PLAIN, FP8, SCALED = CacheLayout
# The softmax's weights, the attended latent and the result are each rounded to bfloat16.
ROUNDING = 0.005
each_layout = pytest.mark.parametrize("layout", list(CacheLayout))


def inputs(device, lengths, tokens=None, *, layout=PLAIN, heads=2, value=128, page_size=16):
    """No two requests share a page."""
    scratch = Scratch(device, torch.bfloat16, torch.float8_e4m3fn)
    tokens = tokens or [1] * len(lengths)
    sizes = {"pages": len(lengths) * -(-max(lengths) // page_size) + 3, "page_size": page_size}
    cache = random_cache(scratch, layout, **sizes)
    if layout == SCALED:  # SGLang's scales need not be powers of two.
        cache.view(torch.float32)[..., 128:132] *= 0.3 + torch.rand(*cache.shape[:2], 4).to(device)
    return {
        "query": scratch.random(sum(tokens), heads, 576),
        "cache": cache,
        "context": trial.paged(scratch, lengths=lengths, tokens=tokens, **sizes),
        "layout": layout,
        "scale": 0.7,
        "settled": len(lengths) % 2 == 1,
        "softmax_scale": 0.1,
        "w_uv": scratch.random(heads, 512, value, spread=0.05),
    }


def run(given):
    query, w_uv = given["query"], given["w_uv"]
    out = query.new_full((*query.shape[:2], w_uv.shape[2]), torch.nan)
    ops.decode_attention(**given, out=out)
    return out


def visible_slots(given):
    """A list for each token."""
    table, lengths, starts, selection, owners = (
        tensor if tensor is None else tensor.tolist() for tensor in given["context"]
    )
    (pages, size, _), tokens = given["cache"].shape, len(given["query"])

    def slots(request, positions):
        places = [divmod(position, size) for position in positions if position >= 0]
        row = table[request] if table else range(pages)
        places = [(row[place], offset) for place, offset in places if place < len(row)]
        return [page * size + offset for page, offset in places if 0 <= page < pages]

    if selection:
        counted = (row[: lengths and lengths[token]] for token, row in enumerate(selection))
        return [slots(owners and owners[token], row) for token, row in enumerate(counted)]
    starts, found = starts or range(0, tokens + 1, tokens // len(lengths)), [[]] * tokens
    for request, length in enumerate(lengths):
        for token in range(starts[request], starts[request + 1]):
            found[token] = slots(request, range(length - (starts[request + 1] - 1 - token)))
    return found


def in_float64(given):
    rows = torch.cat(read_cache(given["cache"], given["layout"], 512), 1)
    factor, results = given["scale"] if given["layout"] == FP8 else 1, []
    for query, slots in zip(given["query"].double(), visible_slots(given), strict=True):
        keys = rows[slots].double() * factor
        attended = (query @ keys.T * given["softmax_scale"]).softmax(-1) @ keys[:, :512]
        results.append(torch.einsum("hl,hlv->hv", attended, given["w_uv"].double()))
    return torch.stack(results)


def check(given, by_reference):
    out, want = run(given), in_float64(given)
    with by_reference():
        referred = run(given)
    for token in range(len(out)):
        assert relative_error(out[token], want[token]) < ROUNDING, token
        assert relative_error(referred[token], want[token]) < ROUNDING, token
    return out


def changed(given, **tensors):
    return given | {"context": given["context"]._replace(**tensors)}


@native
@each_layout
@pytest.mark.parametrize(("heads", "value"), [(3, 256), (9, 128), (17, 128)])
def test_each_kernel(device, by_reference, layout, heads, value):
    check(inputs(device, [70, 33], layout=layout, heads=heads, value=value), by_reference)


@native
@pytest.mark.parametrize("page_size", [1, 24, 64])
def test_one_cached_token_and_the_edges_of_tiles_and_pages(device, by_reference, page_size):
    lengths = [1, 23, 24, 25, 31, 32, 33, 63, 64, 65]
    check(changed(inputs(device, lengths, page_size=page_size), starts=None), by_reference)


@native
@pytest.mark.parametrize(("layout", "sms"), [(FP8, 1), (PLAIN, 2), (SCALED, 80)])
def test_a_long_request_among_short_ones(device, by_reference, layout, sms):
    """One block goes round its ring and its look-ups; or many leave results to be combined."""
    registry.forget()
    with patch.object(library, "multiprocessors", return_value=sms):
        lengths = [3, 2400, 40, 7] if sms > 2 else [3, 700, 40]
        check(inputs(device, lengths, layout=layout, heads=1), by_reference)
    registry.forget()


@native
@pytest.mark.parametrize(("heads", "tokens"), [(4, [4, 4]), (11, [5, 0, 1, 3]), (1, [6] * 3)])
def test_speculations_tokens_see_none_after_their_own(device, by_reference, heads, tokens):
    lengths = [34, 6, 65, 3][: len(tokens)]
    check(inputs(device, lengths, tokens, layout=FP8, heads=heads), by_reference)


@native
@each_layout
def test_a_selection_of_positions_that_is_short_or_has_gaps(device, by_reference, layout):
    given = inputs(device, [300, 50, 1], layout=layout)
    scratch = Scratch(device, torch.bfloat16, torch.float8_e4m3fn)
    context = trial.selected(scratch, given["context"], width=132)
    context.selection[0, :70:2] = context.selection[1, :40] = -1
    context.selection[0, 99] = 10_000  # past the table
    order = torch.tensor([2, 0, 1], device=device)
    context = context._replace(selection=context.selection[order], owners=context.owners[order])
    check(given | {"context": context}, by_reference)


@native
def test_a_selection_of_slots_counts_up_to_its_length(device, by_reference):
    given = inputs(device, [90, 90], layout=SCALED, page_size=1)
    slots = given["context"].table
    slots[0, 5], slots[0, 6] = -1, len(given["cache"])
    lengths = slots.new_tensor([90, 37])
    check(given | {"context": ops.Context(selection=slots, lengths=lengths)}, by_reference)


@native
@each_layout
def test_nan_in_rows_that_are_not_live_changes_nothing(device, layout):
    given = inputs(device, [37, 5], layout=layout)
    clean, dead = run(given), torch.ones(given["cache"].shape[:2], dtype=torch.bool, device=device)
    dead.view(-1)[[slot for slots in visible_slots(given) for slot in slots]] = False
    given["cache"].view(torch.uint8)[dead] = 0xFF
    assert torch.equal(run(given), clean) and clean.isfinite().all()


@native
def test_padded_rows_give_zeros_and_their_nan_stays_with_them(device, by_reference):
    given = inputs(device, [20, 9, 40], [1, 1, 3])
    given["context"].lengths[1] = 0
    given["context"].starts[-1] -= 2  # The last two tokens belong to no request.
    given["query"][[1, 3, 4]] = torch.nan
    out = check(given, by_reference)
    assert not out[[1, 3, 4]].any()
    given["query"][0, 1, 7] = torch.nan
    spoilt = run(given)
    assert spoilt[0, 1].isnan().all() and torch.equal(spoilt[0, 0], out[0, 0])


@native
@pytest.mark.parametrize("factor", [2.0**-20, 2.0**20])
def test_the_size_of_keys_and_queries_costs_no_precision(device, by_reference, factor):
    given = inputs(device, [50], layout=FP8)
    check(given | {"scale": factor, "query": given["query"] / factor}, by_reference)


@native
def test_scores_far_apart_overflow_nothing(device, by_reference):
    check(inputs(device, [200]) | {"softmax_scale": 30.0}, by_reference)


@native
def test_strided_tensors_and_either_layout_of_w_uv(device):
    given = inputs(device, [40, 9, 20], heads=3, value=256)
    want, spaced = run(given), {}
    for name in "query", "cache":
        tensor = given[name]
        room = tensor.new_full([size + 8 for size in tensor.shape], torch.nan)
        spaced[name] = room[: len(tensor), : tensor.shape[1], :576].copy_(tensor)
    spaced["w_uv"] = given["w_uv"].mT.contiguous().mT
    table = given["context"].table
    out = want.new_zeros(3, 4, 258)
    strided = changed(given | spaced, table=table.repeat(1, 2)[:, : table.shape[1]])
    ops.decode_attention(**strided, out=out[:, 1:, 1:-1])
    assert torch.equal(out[:, 1:, 1:-1], want) and out.count_nonzero() == want.count_nonzero()


@native
def test_offsets_past_2_gib(device):
    given = inputs(device, [20], layout=FP8)
    small = given["cache"].view(torch.uint8)
    room = torch.empty(len(small), 1 << 30, dtype=torch.uint8, device=device)
    far = room[:, : small[0].numel()].view(small.shape).copy_(small).view(given["cache"].dtype)
    given = changed(given, table=given["context"].table.new_tensor([[4, 2]]))
    assert torch.equal(run(given | {"cache": far}), run(given))


def test_it_is_traced_as_one_op():
    given, graphs = inputs(torch.device("cpu"), [9, 3]), []
    traced = torch.compile(
        run, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
    )
    assert torch.equal(traced(given), run(given))
    assert "mlafuse.decode_attention" in graphs[0].code


def test_the_hooks_leave_large_batches_short_prompts_and_many_wide_passes_to_the_host():
    def takes(tokens, requests, heads, sparse=False):
        return limits.takes(tokens=tokens, requests=requests, heads=heads, sparse=sparse)

    assert takes(1, 1, 16) and takes(64, 64, 16) and takes(64, 32, 8) and takes(8, 1, 16)
    assert not (takes(0, 0, 16) or takes(65, 65, 16) or takes(9, 1, 1))
    assert takes(8, 2, 16) and takes(4, 4, 32) and takes(16, 4, 8)
    assert not (takes(12, 3, 16) or takes(5, 5, 32) or takes(20, 5, 8))
    assert takes(64, 1, 16, sparse=True) and takes(16, 4, 32, sparse=True)
    assert not (takes(65, 65, 8, sparse=True) or takes(17, 17, 32, sparse=True))


def test_a_pass_never_has_more_columns_than_the_kernels():
    for heads in range(1, limits.MAX_HEADS + 1):
        split = tuning.split(tokens=64, requests=1, heads=heads, layout=FP8, sms=132)
        assert limits.MAX_HEADS - heads < split.span * heads <= limits.MAX_HEADS


BAD = {
    "context: expected a Context": lambda given: given | {"context": None},
    "context: expected a table and lengths": lambda given: changed(given, lengths=None),
    "context: expected a table.*got table, lengths, selection$": lambda given: changed(
        given, starts=None, selection=given["context"].table
    ),
    "lengths: expected dtype": lambda given: changed(given, lengths=torch.ones(2).long()),
    r"starts: expected shape \[3\]": lambda given: changed(given, starts=torch.ones(2).int()),
    "starts: expected a tensor, as 2 requests": lambda given: changed(given, starts=None),
    "cache: expected dtype": lambda given: given | {"layout": "fp8"},
    "cache: expected one slot": lambda given: given | {"cache": given["cache"][:0]},
    "softmax_scale: expected": lambda given: given | {"softmax_scale": torch.nan},
    r"w_uv: expected shape \[2,": lambda given: given | {"w_uv": given["w_uv"][:1]},
    "w_uv: expected rows or columns": lambda given: (
        given | {"w_uv": given["w_uv"].repeat(1, 1, 2)[..., ::2]}
    ),
    "value widths": lambda given: given | {"w_uv": given["w_uv"][..., :64]},
    "query: expected at most 128": lambda given: given | {"query": given["query"].repeat(43, 1, 1)},
}


@pytest.mark.parametrize("device", ["emulated"], indirect=True)
@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_named(device, message):
    with pytest.raises(InputError, match=message):
        run(BAD[message](inputs(device, [9, 3], [2, 1])))


@on_gpu
@each_layout
@pytest.mark.parametrize(("heads", "value"), [(8, 256), (16, 128), (32, 128)])
def test_serving_sizes_and_the_same_bits_in_every_run(device, by_reference, layout, heads, value):
    shape = {"layout": layout, "heads": heads, "value": value, "page_size": 64}
    for lengths, tokens in (
        ([32768], [1]),
        ([1024] * 4, [4] * 4),
        ([8192, *range(1, 127 * 9, 9)], None),
    ):
        given = inputs(device, lengths, tokens, **shape)
        out = check(given, by_reference)
        assert all(torch.equal(run(given), out) for _ in range(20))


@on_gpu
def test_a_graph_is_replayed_with_other_lengths(device):
    given = inputs(device, [5000, 5000, 5000], layout=FP8, heads=16)
    given["scale"], lengths = torch.tensor(0.7, device=device), given["context"].lengths
    lengths.fill_(1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = run(given)
    for new in [5000, 1, 70], [0, 64, 4097], [3, 3, 3]:
        lengths.copy_(torch.tensor(new))
        graph.replay()
        assert relative_error(out, in_float64(given)) < ROUNDING
