"""`window_attention` against attention in float64, over rows that the test itself decodes."""

import math
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from devices import native, on_gpu
from mlafuse import ops
from mlafuse.errors import InputError
from mlafuse.formats import PageLayout, Quant, WindowedShape
from mlafuse.fusions import Fusion, specs
from mlafuse.fusions.steps import Ours
from mlafuse.fusions.window_attention import limits, tuning
from mlafuse.fusions.window_attention.trial import (
    chosen,
    listed,
    random_pages,
    try_window_attention,
)
from mlafuse.hardware import GPUS
from mlafuse.model.layer import Cache, Layer, Projection, Windowed
from mlafuse.plan import Kernels, Launch, decide
from mlafuse.runtime import registry
from mlafuse.runtime.readback import relative_error
from mlafuse.runtime.scratch import Scratch
from mlafuse.runtime.workload import Inputs, Workload
from mlafuse.settings import Settings
from posing import run_in_subprocess
from v4_rows import as_cache, blank_pages, store

ROUNDING = 0.004  # of the weights and of the result, to bfloat16
CPU, FP8, SCALE = torch.device("cpu"), torch.float8_e4m3fn, 512**-0.5
NARROW, WIDE = tuning.Split(head_tiles=1, blocks=2), tuning.Split(head_tiles=2, blocks=8)
emulated_only = pytest.mark.parametrize("device", ["emulated"], indirect=True)


@contextmanager
def split_as(split):
    registry.forget()
    with patch.object(tuning, "split", return_value=split):
        yield
    registry.forget()


def inputs(device, window, pooled=None, *, heads=8, selected=0, width=None):
    """Each token has so many rows. The indexer picks `selected` pooled ones, or all are listed."""
    scratch = Scratch(device, torch.bfloat16, FP8)
    cache = random_pages(scratch, pages=5, page_size=64)
    given = {"window": listed(scratch, cache, lengths=window, width=128), "pooled": None}
    if selected:
        cache = random_pages(scratch, pages=9, page_size=64)
        given["pooled"] = chosen(scratch, cache, lengths=pooled, width=selected)
    elif pooled:
        cache = random_pages(scratch, pages=350, page_size=2)
        given["pooled"] = listed(scratch, cache, lengths=pooled, width=width or max(pooled) + 3)
    query = scratch.random(len(window), 64, 512)[:, :heads]
    sinks = 2 * scratch.random(heads, dtype=torch.float32)
    return given | {"query": query, "sinks": sinks, "softmax_scale": SCALE}


def changed(given, name, **fields):
    return given | {name: given[name]._replace(**fields)}


def run(given, **options):
    """Into a view of a buffer with one more head, which holds sevens."""
    tokens, heads, _ = given["query"].shape
    padded = given["query"].new_full((tokens, heads + 1, 512), 7)
    ops.window_attention(**given, out=padded[:, :heads], **options)
    return padded[:, :heads]


def live_slots(rows, token):
    pages, page_size, _ = rows.cache.shape
    slots = rows.indices[token].tolist()
    if rows.lengths is not None:
        slots = slots[: max(int(rows.lengths[token]), 0)]
    if rows.valid is not None and not rows.valid[token]:
        return []
    if rows.table is not None:
        owner = int(rows.owners[token])
        table = rows.table[owner].tolist() if 0 <= owner < len(rows.table) else []
        places = (divmod(index, page_size) for index in slots)
        slots = [table[page] * page_size + row for page, row in places if 0 <= page < len(table)]
    return [slot for slot in slots if 0 <= slot < pages * page_size]


def bytes_of(cache, slots):
    """Indices into `cache.flatten(1)`: of those slots' values, and then of their scales."""
    slots, size = torch.tensor(slots, dtype=torch.int64)[:, None], cache.shape[1]
    values = slots % size * 576 + torch.arange(576)
    scales = size * 576 + slots % size * 8 + torch.arange(8)
    return slots // size, torch.cat([values, scales], 1)


def decoded(cache, slots):
    found = cache.flatten(1)[bytes_of(cache, slots)].cpu()
    scales = 2 ** (found[:, 576:583].double() - 127)
    latents = found[:, :448].view(FP8).double() * scales.repeat_interleave(64, 1)
    return torch.cat([latents, found[:, 448:576].view(torch.bfloat16).double()], 1)


def rows_of(given, token):
    sources = (rows for rows in (given["window"], given["pooled"]) if rows)
    return torch.cat([decoded(rows.cache, live_slots(rows, token)) for rows in sources])


def in_float64(given):
    out, sinks = given["query"].cpu().double(), given["sinks"].cpu().double()[:, None]
    for token, query in enumerate(out):
        rows = rows_of(given, token)
        scores = torch.cat([query @ rows.T * given["softmax_scale"], sinks], 1)
        out[token] = scores.softmax(1)[:, :-1] @ rows
    return out


def assert_close(got, want):
    """In every head, so that a small one cannot hide behind the others."""
    misses = (got.cpu().double() - want).norm(dim=2) - ROUNDING * want.norm(dim=2)
    assert (misses <= 0).all(), (~(misses <= 0)).nonzero().tolist()


def check(given, by_reference, **options):
    out, want = run(given, **options), in_float64(given)
    assert_close(out, want)
    assert (out._base[:, -1] == 7).all()
    with by_reference():
        assert_close(run(given), want)
    return out


@native
@pytest.mark.parametrize("blocks", [2, 4, 8])
@pytest.mark.parametrize(("head_tiles", "heads"), [(1, 8), (2, 16)])
def test_each_split(device, by_reference, head_tiles, heads, blocks):
    with split_as(tuning.Split(head_tiles=head_tiles, blocks=blocks)):
        check(inputs(device, [128], [141], heads=heads), by_reference, settled=blocks == 4)


@native
@pytest.mark.parametrize(("head_tiles", "heads"), [(1, 3), (1, 12), (2, 20), (2, 32)])
def test_heads_over_several_clusters_or_short_of_a_tile(device, by_reference, head_tiles, heads):
    with split_as(tuning.Split(head_tiles=head_tiles, blocks=2)):
        check(inputs(device, [40, 9], heads=heads), by_reference)


@native
def test_contexts_that_cross_a_band_a_tile_and_the_window(device, by_reference):
    """Position p sees min(p + 1, 128) rows of the window, and (p + 1) // 128 pooled ones."""
    contexts = [1, 32, 33, 64, 65, 127, 128, 129, 256]
    window, pooled = [min(size, 128) for size in contexts], [size // 128 for size in contexts]
    with split_as(NARROW):
        check(inputs(device, window, pooled, width=8192), by_reference)


@native
def test_contexts_that_cross_the_selections_size(device, by_reference):
    with split_as(NARROW):
        check(inputs(device, [4, 70, 128, 128], [1, 63, 64, 500], selected=64), by_reference)


@native
@pytest.mark.parametrize("selected", [0, 1024])
def test_the_ring_and_the_lookups_go_round(device, by_reference, selected):
    """A block has up to nine tiles, and so three rounds."""
    with split_as(NARROW):
        check(inputs(device, [128], [990], selected=selected), by_reference, settled=True)


@native
def test_a_block_that_ends_early_spares_the_rows_in_anothers_inbox(device, by_reference):
    """The first blocks have three tiles, and the last has none."""
    with split_as(WIDE):
        check(inputs(device, [128], [900], heads=16), by_reference)


@native
def test_no_row_gives_zeros_and_one_row_gives_itself(device, by_reference):
    given = inputs(device, [0, 1, 0, 90], [0, 0, 1, 0])
    given["window"].indices[3] = -1
    given["sinks"][:4] = -math.inf
    with split_as(tuning.Split(head_tiles=1, blocks=4)):
        out = check(given, by_reference).cpu()
    assert not out[0].any() and not out[3].any()
    for token in 1, 2:
        assert torch.equal(out[token, :4].double(), rows_of(given, token).expand(4, -1))


@native
def test_sinks_from_minus_to_plus_infinity(device, by_reference):
    given = inputs(device, [50, 0])
    given["sinks"][:] = torch.tensor([-math.inf, -200, -5, 0, 5, 30, 200, math.inf])
    with by_reference():
        outs = [run(given)]
    for out in run(given), *outs:
        assert_close(out[:, :6], in_float64(given)[:, :6])
        assert not out[:, 6:].any()


@native
def test_the_first_and_last_rows_of_pages_and_of_the_cache(device, by_reference):
    given = inputs(device, [6], [5])
    given["window"].indices[0, :6] = torch.tensor([0, 63, 64, 127, 256, 319])
    given["pooled"].indices[0, :5] = torch.tensor([0, 1, 2, 698, 699])
    check(given, by_reference)


@native
@pytest.mark.parametrize("selected", [0, 96])
def test_rows_that_are_not_live_are_left_out_and_may_hold_nan(device, by_reference, selected):
    given = inputs(device, [100, 37], [80, 70], selected=selected)
    for rows in given["window"], given["pooled"]:
        rows.indices[:, 1:30:4] = -1
        rows.indices[0, 32:64] = -1  # a whole band
        rows.indices[1, :3] = torch.tensor([-(2**31), 2**31 - 1, 700])
    if selected:
        given["pooled"].table[:, 1] = torch.tensor([-1, 9])
    for rows in given["window"], given["pooled"]:
        live = {slot for token in (0, 1) for slot in live_slots(rows, token)}
        dead = sorted({*range(rows.cache[..., 0].numel())} - live)
        rows.cache.flatten(1)[bytes_of(rows.cache, dead)] = 0xFF
    with split_as(NARROW):
        check(given, by_reference)


@native
def test_padded_tokens_give_zeros_whatever_they_hold(device, by_reference):
    given = inputs(device, [20, 0, 20, -3, 0], [30] * 5, selected=32)
    valid = torch.tensor([True, False, False, True, True], device=device)
    given = changed(changed(given, "window", valid=valid), "pooled", valid=valid)
    given["pooled"].owners[1:] = torch.tensor([2**30, 0, -1, 5])
    given["query"][1:] = math.nan
    with split_as(NARROW):
        assert not check(given, by_reference)[1:].any()


@native
def test_lengths_past_the_indices_stop_at_their_end(device, by_reference):
    check(inputs(device, [2**31 - 1], [2**31 - 1], width=5), by_reference)


@native
def test_strided_indices_and_tokens_that_share_a_request(device, by_reference):
    given = inputs(device, [9, 10], [200, 200], selected=32)
    rows = given["pooled"]
    wide = {name: getattr(rows, name).repeat(1, 3) for name in ("indices", "table")}
    views = {name: both.chunk(3, 1)[1] for name, both in wide.items()}
    with split_as(NARROW):
        check(changed(given, "pooled", **views, owners=rows.owners.fill_(1)), by_reference)


@native
def test_stored_keys_and_queries_of_very_different_sizes(device):
    """Each slice of the keys has a size of its own, and the query makes up for it."""
    sizes = (2.0 ** torch.tensor([-12, 20, 0, 7, -6, 30, 3, -20])).repeat_interleave(64)
    keys = torch.randn(70, 512) * sizes * 2.0 ** torch.randint(-3, 2, (70, 1))
    memory = store(blank_pages(2, 64, device), 64, torch.arange(70), keys.bfloat16())
    given = inputs(device, [70])
    given["window"].indices[0] = torch.arange(128)
    given["query"] /= sizes.to(device)
    given["query"][0, 0] = 0
    given = changed(given, "window", cache=as_cache(memory, 64))
    assert_close(run(given).cpu() / sizes, in_float64(given) / sizes)


@native
def test_scores_far_apart_do_not_overflow(device, by_reference):
    with split_as(NARROW):
        check(inputs(device, [128], [100]) | {"softmax_scale": 9.0}, by_reference)


@native
def test_nan_stays_in_the_head_or_the_token_that_has_it(device):
    given = inputs(device, [40, 40, 40])
    given["query"][0, 5, 17] = math.nan
    given["window"].indices[:, :40] = torch.arange(120).view(3, 40)
    cache = given["window"].cache
    page, places = bytes_of(cache, [75])
    cache.flatten(1)[page, places[:, :1]] = 0x7F
    with split_as(NARROW):
        found = run(given).isnan().sum(2).tolist()
    assert found == [[0] * 5 + [512, 0, 0], [512] * 8, [0] * 8]


@native
def test_the_promises_change_no_bit_and_no_tokens_are_fine(device):
    given = inputs(device, [77], [40], selected=32)
    assert torch.equal(run(given), run(given, settled=True, overlap_next=True))
    nothing = ops.CacheRows(given["window"].cache, given["window"].indices[:0])
    assert not len(run(given | {"query": given["query"][:0], "window": nothing, "pooled": None}))


def test_it_traces_as_one_op():
    given, graphs = inputs(CPU, [9, 3], [5, 70], selected=32), []
    traced = torch.compile(
        run, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
    )
    assert torch.equal(traced(given), run(given))
    assert "mlafuse.window_attention" in graphs[0].code


def _compare_with_vllms_slots_and_transformers():
    from transformers.models.deepseek_v4.modeling_deepseek_v4 import eager_attention_forward
    from vllm.models.deepseek_v4.common.ops import compute_global_topk_indices_and_lens

    given = inputs(CPU, [128, 0, 5], [300, 40, 1], selected=64)
    given = changed(given, "pooled", valid=torch.tensor([True, False, True]))
    rows, out = given["pooled"], run(given)
    slots, lengths = compute_global_topk_indices_and_lens(
        rows.indices, rows.owners, rows.table, 64, rows.valid
    )
    translated = given | {"pooled": ops.CacheRows(rows.cache, slots, lengths=lengths)}
    assert torch.equal(run(translated), out)
    module = SimpleNamespace(num_key_value_groups=8, sinks=given["sinks"].double(), training=False)
    for token, query in enumerate(given["query"].double()):
        keys = rows_of(translated, token)[None, None]
        want, _ = eager_attention_forward(module, query[None, :, None], keys, keys, None, SCALE)
        assert_close(out[token, None], want[0])
    return lengths.tolist()


@pytest.mark.vllm
def test_the_reference_equals_vllms_translation_and_transformers_attention():
    compare = _compare_with_vllms_slots_and_transformers
    assert run_in_subprocess(compare, env={"TRITON_INTERPRET": "1"}) == [64, 0, 1]


@native
def test_the_brief_trial_passes(device, by_reference):
    ours = try_window_attention(Scratch(device, torch.bfloat16, FP8), heads=8)
    with by_reference():
        wanted = try_window_attention(Scratch(device, torch.bfloat16, FP8), heads=8)
    assert all(relative_error(*pair) < ROUNDING for pair in zip(ours, wanted, strict=True))


def test_a_batch_gets_the_largest_clusters_that_run_in_one_wave():
    def split(tokens, heads):
        return tuple(tuning.split(tokens=tokens, heads=heads, sms=132))

    assert [split(tokens, 16) for tokens in (1, 8, 16, 64)] == [(1, 8), (2, 8), (2, 4), (2, 2)]
    assert [split(tokens, 8) for tokens in (8, 16, 64)] == [(1, 8), (1, 4), (1, 2)]
    assert split(limits.MAX_TOKENS, limits.MAX_HEADS) == (2, 2)


def layer_of(heads=16, layout=PageLayout.DS_V4, ratio=4):
    shape, plain = WindowedShape(heads, 1024, 512, 64, 128, ratio, 2, 1024), Projection("any")
    selected = 64 if ratio == 4 else 0
    block = Windowed(shape, Cache(layout, "asked for"), plain, plain, plain, selected=selected)
    return Layer(0, 4096, "bfloat16", (plain,), windowed=block)


@pytest.mark.parametrize(
    ("layer", "gpu", "reason"),
    [
        (layer_of(32), "sm90", "decode batches of up to 64 tokens"),
        (layer_of(64), "sm90", "takes up to 32 heads a rank, not 64"),
        (layer_of(layout="plain rows"), "sm90", "reads fp8_ds_v4, not plain rows"),
        (layer_of(), "sm100", "exists for sm90 alone, not sm100"),
    ],
)
def test_the_guard(layer, gpu, reason):
    fusion = Fusion.WINDOW_ATTENTION
    launch, settings = Launch("a host", specs(fusion)), Settings()
    decision = decide([layer], GPUS[gpu], launch, settings, Kernels()).layers[0].fusions[fusion]
    assert decision.reason.endswith(reason) and decision.enabled == reason.startswith("decode")


@pytest.mark.parametrize("ratio", [1, 4, 128])
def test_bench_makes_a_batch_for_each_kind_of_layer(ratio):
    layer, planned = layer_of(ratio=ratio), frozenset({"window_attention"})
    work = Workload(4096, None, Quant.NONE, None, None, FP8, CPU, layer=layer, planned=planned)
    out = Ours(work).window_attention(Inputs(work, tokens=2))
    assert out.shape == (2, 16, 512) and out.isfinite().all() and out.any()


def ints(*size):
    return torch.zeros(size, dtype=torch.int32)


def shifted_page():
    return blank_pages(1, 64)[:, 8 : 8 + 64 * 584].view(1, 64, 584)


BAD = {
    "window: expected a CacheRows": lambda given: given | {"window": given["window"].cache},
    "window: expected slots": lambda given: given | {"window": given["pooled"]},
    "window's indices: expected a tensor": lambda given: changed(given, "window", indices=None),
    "pooled's cache: expected a tensor": lambda given: changed(given, "pooled", cache=None),
    "pooled: expected a table and owners": lambda given: changed(given, "pooled", owners=None),
    r"window's indices: expected shape \[2, width\]": lambda given: changed(
        given, "window", indices=ints(2, 1, 128)
    ),
    "window's lengths: expected dtype": lambda given: changed(
        given, "window", lengths=ints(2).long()
    ),
    "pooled's valid: expected dtype": lambda given: changed(given, "pooled", valid=ints(2)),
    "pooled's table: expected one request": lambda given: changed(
        given, "pooled", table=ints(0, 4)
    ),
    "pooled's cache: expected shape": lambda given: changed(
        given, "pooled", cache=given["pooled"].cache[..., :576]
    ),
    "window's cache: expected one slot": lambda given: changed(
        given, "window", cache=given["window"].cache[:0]
    ),
    "window's cache: expected pages aligned": lambda given: changed(
        given, "window", cache=shifted_page()
    ),
    "window's cache: expected FP8 as": lambda given: changed(
        given, "window", cache=given["window"].cache.view(torch.float8_e4m3fnuz)
    ),
    r"sinks: expected shape \[8\]": lambda given: given | {"sinks": torch.zeros(64)},
    "softmax_scale: expected": lambda given: given | {"softmax_scale": math.nan},
    "query: expected shape": lambda given: given | {"query": given["query"][..., :448]},
    "needs bfloat16": lambda given: given | {"query": given["query"].half()},
    "up to 32 heads": lambda given: inputs(CPU, [1], heads=33),
    "query: expected at most 64 tokens": lambda given: inputs(CPU, [1] * 65),
}


@emulated_only
@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_named(device, message):
    with pytest.raises(InputError, match=message):
        run(BAD[message](inputs(device, [9, 3], [5, 70], selected=32)))


@on_gpu
@pytest.mark.parametrize("heads", [8, 16, 32])
@pytest.mark.parametrize("tokens", [1, 4, 8, 16, 31, 64])
@pytest.mark.parametrize("selected", [0, 512, 1024])
def test_each_models_batches_give_the_same_bits_every_time(
    device, by_reference, heads, tokens, selected
):
    pooled = [8192, *range(8, 8 + 41 * (tokens - 1), 41)]
    window = [128 - 2 * token for token in range(tokens)]
    given = inputs(device, window, pooled, heads=heads, selected=selected)
    out = check(given, by_reference)
    for repeat in range(50):
        assert torch.equal(run(given, settled=bool(repeat % 2), overlap_next=True), out)


@native
@pytest.mark.parametrize("name", ["window", "pooled"])
def test_pages_past_4_gib(device, name):
    """The pages before those are never touched, so they take none of a CPU's memory."""
    given = inputs(device, [128], [300])
    rows, out = given[name], run(given)
    pages, page_size, _ = rows.cache.shape
    page_bytes = rows.cache.stride(0)
    before = 2**32 // page_bytes
    cache = as_cache(rows.cache.new_empty(before + pages, page_bytes), page_size)
    cache[before:] = rows.cache
    moved = changed(given, name, cache=cache, indices=rows.indices + before * page_size)
    assert torch.equal(run(moved), out)


@on_gpu
def test_a_graph_is_replayed_with_other_lengths_and_queries(device):
    given = inputs(device, [1, 1, 1], [0, 0, 0], heads=16, width=8192)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = run(given, settled=True)
    for window, pooled in ([128, 1, 70], [8192, 0, 0]), ([0, 128, 128], [0, 8, 1025]):
        given["window"].lengths.copy_(torch.tensor(window))
        given["pooled"].lengths.copy_(torch.tensor(pooled))
        given["query"].normal_()
        graph.replay()
        assert_close(out, in_float64(given))


@on_gpu
@pytest.mark.vllm
@pytest.mark.parametrize(("pooled", "selected"), [(None, 0), ([1000, 1, 33], 0), ([3000] * 3, 512)])
def test_it_is_as_precise_as_flashmla(device, pooled, selected):
    from vllm.models.deepseek_v4.common.ops import compute_global_topk_indices_and_lens
    from vllm.v1.attention.ops.flashmla import flash_mla_with_kvcache, get_mla_metadata

    given = inputs(device, [128, 128, 77], pooled, heads=16, selected=selected, width=1024)
    window, rows, extra = given["window"], given["pooled"], {}
    if rows:
        slots, lengths = rows.indices, rows.lengths
        if selected:
            valid = torch.ones(3, dtype=torch.bool, device=device)
            slots, lengths = compute_global_topk_indices_and_lens(
                slots, rows.owners, rows.table, 64, valid
            )
        extra = {
            "extra_k_cache": rows.cache[:, :, None],
            "extra_indices_in_kvcache": slots[:, None],
            "extra_topk_length": lengths,
        }
    theirs, _ = flash_mla_with_kvcache(
        q=given["query"].repeat(1, 4, 1)[:, None],
        k_cache=window.cache[:, :, None],
        block_table=None,
        cache_seqlens=None,
        head_dim_v=512,
        tile_scheduler_metadata=get_mla_metadata()[0],
        is_fp8_kvcache=True,
        indices=window.indices[:, None],
        topk_length=window.lengths,
        softmax_scale=SCALE,
        attn_sink=given["sinks"].repeat(4),
        **extra,
    )
    want = in_float64(given)
    ours, hosts = (relative_error(out.cpu(), want) for out in (run(given), theirs[:, 0, :16]))
    # Both round the same things, so their errors differ by chance.
    assert hosts < ROUNDING and ours <= 1.05 * hosts
