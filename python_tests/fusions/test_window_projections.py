"""`input_projections` and `window_query` against float64 and transformers."""

import contextlib
from dataclasses import replace

import pytest
import torch

from devices import native, on_gpu
from mlafuse import ops
from mlafuse.errors import InputError
from mlafuse.formats import Activation, CacheLayout, PageLayout, Quant, WindowedShape
from mlafuse.fusions.window_projections import bench, trial
from mlafuse.fusions.window_projections.spec import WINDOW_PROJECTIONS
from mlafuse.hardware import GPUS
from mlafuse.model.layer import Cache, Indexer, Layer, Projection, Windowed
from mlafuse.plan import Kernels, Launch, decide
from mlafuse.runtime.readback import read_v4_cache, relative_error
from mlafuse.runtime.workload import Inputs, Workload
from mlafuse.settings import Backend, Settings
from tensors import assert_last_bit_only, assert_same_bytes
from v4_prologues import (
    SIDES,
    dequantised,
    exact_arguments,
    input_arguments,
    pages_of,
    projected,
    query_arguments,
    scratch_on,
    unrounded,
)
from v4_rows import SENTINEL, as_the_hosts, blank_pages

# Relative errors of one token or head: a rounding to bfloat16, two of them, and one to FP8.
ROUNDING, TWO_ROUNDINGS, FP8_ROUNDING = 0.0025, 0.0035, 0.04
FLOAT32_SUM = 1e-5
emulated = pytest.mark.parametrize("device", ["emulated"], indirect=True)


def worst(got, want):
    """The largest relative error along the last dimension. Where zeros are wanted, only they do."""
    errors = (got.double() - want).norm(dim=-1)
    return float(torch.where(errors == 0, 0, errors / want.norm(dim=-1)).max())


def assert_same_results(got, want):
    for left, right in zip(got, want, strict=True):
        assert (left is None) == (right is None)
        if left is not None:
            assert_same_bytes(left, right)


def check_inputs(given):
    results = ops.input_projections(**given)
    dtypes = torch.bfloat16, torch.float32, torch.float32, torch.bfloat16
    for got, want, dtype in zip(results, projected(given), dtypes, strict=True):
        assert (got is None) == (want is None)
        if got is not None:
            assert (got.dtype, got.shape, got.is_contiguous()) == (dtype, want.shape, True)
            assert worst(got, want) < (FLOAT32_SUM if dtype == torch.float32 else ROUNDING)
    return results


def check_query(given):
    pages_of(given["cache"]).fill_(SENTINEL)
    query, index_query, weights = results = ops.window_query(**given)
    want_query, want_keys, want_index = unrounded(given)
    heads = want_query.shape[1]
    assert query.shape[1] == given.get("padded_heads", heads) and query.is_contiguous()
    assert worst(query[:, :heads], want_query) < TWO_ROUNDINGS
    assert not query[:, heads:].view(torch.int16).any()
    latent, rope = (part[given["slots"]] for part in read_v4_cache(given["cache"]))
    assert worst(latent, want_keys[:, :448]) < FP8_ROUNDING
    assert worst(rope, want_keys[:, 448:]) < 2 * ROUNDING
    if want_index is None:
        assert index_query is None and weights is None
    else:
        assert worst(index_query.double() * weights[..., None], want_index) < FP8_ROUNDING
        largest = index_query.float().abs().amax(-1)
        assert (largest >= 224).all() and (largest <= 448).all()
    return results


# With 7,168 columns every ring goes round, and the steps are no multiple of those read ahead.
@native
@pytest.mark.parametrize(
    ("tokens", "hidden", "sides"),
    [
        (1, 7168, (64, 32, 32)),
        (8, 1024, ()),
        (9, 4096, (64,)),
        (16, 7168, (32, 32, 64)),
        (17, 1024, (32, 32, 32)),
        (32, 7168, (64,)),
    ],
)
def test_each_kernel_of_the_input_projections(device, by_reference, tokens, hidden, sides):
    given = input_arguments(device, tokens, hidden, sides=sides, ue8m0=tokens % 2 == 0)
    check_inputs(given)
    with by_reference():
        check_inputs(given)


@native
@pytest.mark.parametrize(
    ("tokens", "q_latent", "heads", "padded_heads", "index_heads"),
    [
        (1, 1024, 2, 7, 8),
        (8, 1536, 1, 1, 0),
        (9, 1024, 1, 4, 0),
        (14, 1536, 1, 2, 4),
        (17, 1536, 1, 1, 4),
        (32, 1024, 2, 3, 4),
    ],
)
def test_each_kernel_of_the_query(
    device, by_reference, tokens, q_latent, heads, padded_heads, index_heads
):
    given = query_arguments(device, tokens, q_latent, heads, index_heads, ue8m0=tokens % 2 == 0)
    given |= {"padded_heads": padded_heads, "index_softmax_scale": 0.3}
    query = check_query(given)[0]
    with by_reference():
        assert relative_error(query, check_query(given)[0]) < ROUNDING / 10


@native
def test_epsilon_counts_in_all_three_norms(device):
    given = query_arguments(device, tokens=5)
    given["latents"] *= 0.01
    check_query(given | {"eps": 0.02})


@pytest.mark.vllm  # whose installation has transformers
@native
def test_the_chain_agrees_with_transformers(device):
    from transformers.models.deepseek_v4 import modeling_deepseek_v4 as model

    first = input_arguments(device, tokens=3, rows=1536, sides=())
    given = query_arguments(device, tokens=3, heads=2, index_heads=0)
    given["latents"] = ops.input_projections(**first, overlap_next=True)[0]
    query = ops.window_query(**given, settled=True)[0]
    keys = torch.cat(read_v4_cache(given["cache"]), 1)[given["slots"]]

    def normed(x, weight):
        norm = model.DeepseekV4RMSNorm(len(weight), given["eps"]).to(device)
        norm.weight.data = weight.float()
        return norm(x).detach()

    def rotated(heads):
        table = given["cos_sin"][given["positions"]].repeat_interleave(2, 1)
        return model.apply_rotary_pos_emb(heads, *table.chunk(2, 1))

    q_latent, kv_latent = projected(first)[0].float().split(1024, 1)
    heads = normed(q_latent, given["q_norm"]) @ dequantised(given["wq_b"]).float().T
    heads = model.DeepseekV4UnweightedRMSNorm(given["eps"])(heads.view(3, 2, 512))
    assert worst(query, rotated(heads)) < 2 * ROUNDING
    assert worst(keys, rotated(normed(kv_latent, given["kv_norm"])[:, None])[:, 0]) < FP8_ROUNDING


@native
def test_exact_sums_give_the_references_bytes(device, by_reference):
    given = exact_arguments(device, tokens=10)
    given["index_wq_b"][0].view(torch.uint8)[128:256] = 0  # This head takes the scale's floor.
    query, *indexer = ops.window_query(**given)
    pages = pages_of(given["cache"]).clone()
    with by_reference():
        want_query, *want_indexer = ops.window_query(**given)
    assert_last_bit_only(query, want_query)
    assert_same_results([*indexer, pages], [*want_indexer, pages_of(given["cache"])])


@native
@pytest.mark.parametrize(
    ("block_size", "slots"), [(2, [5, -1, 0, 8]), (64, [127, 128, 3]), (2, [-1]), (2, [])]
)
def test_only_the_slots_rows_are_written(device, by_reference, block_size, slots):
    given = exact_arguments(device, tokens=5, index_heads=0, block_size=block_size)
    given["slots"] = torch.tensor(slots, dtype=torch.int32, device=device)
    keys, want = unrounded(given)[1].bfloat16().cpu(), blank_pages(len(given["cache"]), block_size)
    as_the_hosts(want, block_size, given["slots"], keys)
    for context in contextlib.nullcontext(), by_reference():
        pages_of(given["cache"]).fill_(SENTINEL)
        with context:
            ops.window_query(**given)
        assert_same_bytes(pages_of(given["cache"]), want)


@native
def test_a_profile_run_has_no_cache_and_any_positions(device):
    given = query_arguments(device, tokens=2)
    want = ops.window_query(**given | {"positions": given["positions"].new_tensor([0, 65])})
    positions = torch.tensor([-3, 7, 2**30, 7], dtype=torch.int32, device=device)[::2]
    got = ops.window_query(**given | {"cache": None, "slots": None, "positions": positions})
    assert_same_results(got, want)


@native
def test_a_token_gets_the_same_bits_in_any_batch_and_keeps_its_nan(device):
    given = input_arguments(device, tokens=17, hidden=2048)
    given["x"][1, 200] = torch.nan
    results = ops.input_projections(**given)
    for result in results:
        assert result.isnan().sum(1).tolist() == [0, result.shape[1]] + [0] * 15
    alone = ops.input_projections(**given | {"x": given["x"][-1:]}, settled=True, overlap_next=True)
    assert_same_results(alone, [result[-1:] for result in results])

    given = query_arguments(device, tokens=17)
    given["latents"][1, 200] = given["latents"][2, -3] = torch.nan
    query, index_query, weights = results = ops.window_query(**given)
    keys = torch.cat(read_v4_cache(given["cache"]), 1)[given["slots"]]
    for rows, token in (query, 1), (index_query.float(), 1), (keys, 2):
        assert rows.isnan().flatten(1).sum(1).tolist() == [512 * (i == token) for i in range(17)]
    assert weights.isfinite().all()
    last = {name: given[name][-1:] for name in ("latents", "positions", "slots", "index_weights")}
    alone = ops.window_query(**given | last, settled=True, overlap_next=True)
    assert_same_results(alone, [result[-1:] for result in results])


def spaced(tensor):
    """The same rows, further apart."""
    return tensor.view(torch.uint8).repeat(1, 2).view(tensor.dtype)[:, tensor.shape[1] :]


@native
@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.uint8])
def test_strided_tensors_and_each_type_of_scale(device, scale_dtype):
    def changed(value):
        if isinstance(value, tuple):
            weight, scales, form = value
            codes = scales.view(torch.uint8)
            scales = (
                codes if scale_dtype == torch.uint8 else 2.0 ** (codes.int() - 127).cpu().double()
            )
            return spaced(weight), scales.to(device, scale_dtype).T.contiguous().T, form
        return spaced(value) if torch.is_tensor(value) and value.dim() == 2 else value

    for op, given in (
        (ops.input_projections, input_arguments(device, tokens=3, ue8m0=True)),
        (ops.window_query, query_arguments(device, tokens=3, ue8m0=True)),
    ):
        strided = {name: changed(value) for name, value in given.items()}
        assert_same_results(op(**strided), op(**given))


@native
def test_any_side_projection_may_be_absent(device):
    given = input_arguments(device, tokens=2)
    every = ops.input_projections(**given)
    for place, name in enumerate(SIDES, 1):
        want = *every[:place], None, *every[place + 1 :]
        assert_same_results(ops.input_projections(**given | {name: None}), want)


@native
def test_no_tokens(device):
    results = ops.input_projections(**input_arguments(device, tokens=0))
    assert [result.shape for result in results] == [(0, 160), (0, 64), (0, 32), (0, 32)]
    results = ops.window_query(**query_arguments(device, tokens=0), padded_heads=64)
    assert [result.shape for result in results] == [(0, 64, 512), (0, 4, 128), (0, 4)]


def prologue(first, second):
    latents, *sides = ops.input_projections(**first, overlap_next=True)
    made = {"latents": latents, "index_weights": sides[-1][:, : second["index_weights"].shape[1]]}
    return *sides, *ops.window_query(**second | made, padded_heads=64, settled=True)


def test_one_traced_graph_serves_every_batch_size():
    torch.compiler.reset()
    compiled = torch.compile(prologue, fullgraph=True, dynamic=True, backend="aot_eager")
    first, second = input_arguments("cpu", 11, rows=1536), query_arguments("cpu", 11)
    for tokens in 5, 7:
        batch = (
            first | {"x": first["x"][:tokens].clone()},
            second | {name: second[name][:tokens].clone() for name in ("positions", "slots")},
        )
        with torch.compiler.set_stance("default" if tokens == 5 else "fail_on_recompile"):
            got = *compiled(*batch), pages_of(second["cache"]).clone()
        assert_same_results(got, (*prologue(*batch), pages_of(second["cache"])))


def assert_refused(op, given, changes):
    for message, change in changes.items():
        with pytest.raises(InputError, match=message):
            op(**given | change)


@emulated
def test_bad_input_to_the_projections_is_named(device):
    given = input_arguments(device, tokens=2)
    x, side, (weight, scale, form) = given["x"], given["compressor"], given["wqa_wkv"]
    changes = {
        "^wqa_wkv: expected a tuple": {"wqa_wkv": weight},
        "^wqa_wkv: expected scales": {"wqa_wkv": (weight, None, form)},
        "^wqa_wkv: expected the format fp8-group128": {"wqa_wkv": (weight, scale, "fp8-token")},
        "^wqa_wkv's scales: expected shape": {"wqa_wkv": (weight, scale[:1], form)},
        "^wqa_wkv's scales: expected dtype": {"wqa_wkv": (weight, scale.half(), form)},
        r"^compressor: expected shape \[64, 1024\]": {"compressor": side[:, :512]},
        "^compressor: expected shape .* not empty": {"compressor": side[:0]},
        "^index_compressor: expected dtype": {"index_compressor": side.float()},
        r"multiples of 32, got \[160, 48, 32, 32\]": {"compressor": side[:48]},
        "multiple of 1024, up to 32768, got 512": input_arguments(device, 2, hidden=512),
        "^x: expected at most 32": {"x": x.repeat(17, 1)},
        "^x: expected rows aligned": {"x": x.repeat(1, 2)[:, 4:1028]},
        "need bfloat16, got float16": dict.fromkeys(SIDES) | {"x": x.half()},
    }
    assert_refused(ops.input_projections, given, changes)


@emulated
def test_bad_input_to_the_query_is_named(device):
    given = query_arguments(device, tokens=2, heads=2)
    cache, (weight, scale, form) = given["cache"], given["index_wq_b"]
    two_heads = {"index_wq_b": (weight[:256], scale[:2], form)}
    changes = {
        r"^latents: expected shape \[2, 1536\]": {"latents": given["latents"][:, :1024]},
        "^kv_norm: expected shape": {"kv_norm": given["q_norm"]},
        "^eps: expected a number that is not negative": {"eps": -1.0},
        r"^wq_b: expected shape \[heads x 512": {"wq_b": two_heads["index_wq_b"]},
        "^positions: expected shape": {"positions": given["positions"][:1]},
        "^cos_sin: expected dtype torch.float32": {"cos_sin": given["cos_sin"].bfloat16()},
        "^cos_sin: expected one row": {"cos_sin": given["cos_sin"][:0]},
        "^padded_heads: expected 0, or at least the 2 heads": {"padded_heads": 1},
        "^slots: expected a tensor": {"slots": None},
        "^slots: expected at most 2": {"slots": torch.arange(3)},
        "^cache: expected shape": {"cache": pages_of(cache)},
        "^cache: expected dtype .* got .*fnuz": {"cache": cache.view(torch.float8_e4m3fnuz)},
        "^index_weights: expected a tensor": {"index_weights": None},
        r"^index_weights: expected shape \[2, 2\]": two_heads,
        "^index_wq_b: expected a projection": {"index_wq_b": None},
        "^index_softmax_scale: expected a finite": {"index_softmax_scale": torch.nan},
        "multiple of 4 indexer heads": two_heads | {"index_weights": given["index_weights"][:, :2]},
        "q latent of 1024 or 1536, got 512": query_arguments(device, 2, q_latent=512),
        "^latents: expected at most 32": query_arguments(device, 33),
    }
    assert_refused(ops.window_query, given, changes)
    assert (pages_of(cache) == SENTINEL).all()


FP8 = Projection("wq_b", Quant.FP8_GROUP128, "a GEMM", Activation(Quant.FP8_GROUP128))
FLASH = WindowedShape(16, 1024, 512, 64, 128, 4, 2, 1024)


def layer_of(hidden=4096, sides=(2048, 512, 64), **changes):
    """A layer with an indexer, on one of four ranks of V4-Flash."""
    cache, indexer = Cache(PageLayout.DS_V4, "asked for"), Indexer(64, 128, FP8)
    block = replace(Windowed(FLASH, cache, FP8, FP8, FP8, sides, indexer), **changes)
    return Layer(0, hidden, "bfloat16", (FP8, *(Projection("side") for _ in sides)), windowed=block)


def plan_of(layer, gpu="sm90", **settings):
    launch = Launch("a host", (WINDOW_PROJECTIONS,), readable_gemms=("a GEMM",))
    settings = Settings(**settings)
    return decide([layer], GPUS[gpu], launch, settings, Kernels())


def test_the_guard_takes_both_models_and_says_why_it_refuses_others():
    pro = layer_of(7168, shape=replace(FLASH, q_lora_rank=1536, num_heads=32))
    for layer in layer_of(), pro, layer_of(sides=(), indexer=None):
        assert plan_of(layer).layers[0].has(WINDOW_PROJECTIONS.name)
    for reason, plan in {
        "sm90 alone": plan_of(layer_of(), gpu="sm100"),
        "only the native kernels": plan_of(layer_of(), backend=Backend.TRITON),
        "multiple of 1024": plan_of(layer_of(hidden=2560)),
        "multiples of 32": plan_of(layer_of(sides=(2048, 512, 8))),
        "q latent of": plan_of(layer_of(shape=replace(FLASH, q_lora_rank=768))),
        "latent width of 448": plan_of(layer_of(shape=replace(FLASH, head_dim=256))),
        "heads of 128": plan_of(layer_of(indexer=Indexer(64, 64, FP8))),
        "write fp8_ds_v4": plan_of(layer_of(cache=Cache(CacheLayout.PLAIN, "asked for"))),
        "wq_b to be fp8-group128": plan_of(layer_of(wq_b=Projection("wq_b"))),
        "to be none": plan_of(replace(layer_of(), inputs=(FP8,) * 4)),
        "weights of Marlin": plan_of(layer_of(wq_b=replace(FP8, gemm="Marlin"))),
        "does not know": plan_of(replace(layer_of(), inputs=(FP8,))),
    }.items():
        decision = plan.layers[0].fusions[WINDOW_PROJECTIONS.name]
        assert not decision.enabled and reason in decision.reason


@native
def test_a_layers_trials_pass(device, by_reference):
    plan = plan_of(layer_of())
    trials = [each for _, each in trial.of_layer(plan, plan.layers[0])]
    assert [each.op.name for each in trials] == ["input_projections", "window_query"]
    for each in trials:
        got = each.run(scratch_on(device), *each.shapes)
        with by_reference():
            want = each.run(scratch_on(device), *each.shapes)
        assert max(map(relative_error, got, want)) < each.tolerance / 2


def test_the_benchmark_runs_a_planned_layer():
    layer = layer_of(1024, (64, 32, 32), indexer=Indexer(32, 128, FP8))
    layer = replace(layer, windowed=replace(layer.windowed, shape=replace(FLASH, num_heads=1)))
    fp8, cpu = torch.float8_e4m3fn, torch.device("cpu")
    work = Workload(1024, None, Quant.FP8_GROUP128, CacheLayout.PLAIN, None, fp8, cpu, layer=layer)
    assert not bench.timed(work)
    work = replace(work, planned=frozenset({WINDOW_PROJECTIONS.name}))
    ours, given = bench.Ours(work), Inputs(work, tokens=2)
    first, second, (_, chained) = (getattr(ours, name)(given) for name in bench.timed(work))
    assert first[0].shape == (2, 1536) and second[0].shape == chained[0].shape == (2, 64, 512)
    with pytest.raises(NotImplementedError):
        ours.window_prologue(Inputs(work, tokens=33))


MODELS = [(4096, 1024, 8), (4096, 1024, 16), (4096, 1024, 32), (7168, 1536, 16), (7168, 1536, 32)]


def model_arguments(device, tokens, hidden, q_latent, heads):
    first = input_arguments(device, tokens, hidden, q_latent + 512, sides=(2048, 512, 64))
    return first, query_arguments(device, tokens, q_latent, heads, index_heads=64, block_size=64)


@on_gpu
@pytest.mark.parametrize("model", MODELS, ids=str)
@pytest.mark.parametrize("tokens", [1, 8, 16, 32])
def test_each_model_gets_the_same_bits_on_every_run(device, model, tokens):
    first, second = model_arguments(device, tokens, *model)
    check_inputs(first)
    check_query(second | {"padded_heads": 64})
    runs = [prologue(first, second) for _ in range(50)]
    for results in runs[1:]:
        assert_same_results(results, runs[0])


@on_gpu
@pytest.mark.parametrize("tokens", [1, 13, 32])
def test_a_graph_replays_on_new_values(device, tokens):
    (first, second), graph = model_arguments(device, tokens, *MODELS[1]), torch.cuda.CUDAGraph()
    prologue(first, second)
    with torch.cuda.graph(graph):
        results = prologue(first, second)
    for _ in range(3):
        first["x"].normal_()
        second["positions"].random_(64)
        second["slots"].copy_(torch.randperm(128)[:tokens])
        pages = pages_of(second["cache"]).fill_(SENTINEL)
        graph.replay()
        got = *results, pages.clone()
        pages.fill_(SENTINEL)
        assert_same_results(got, (*prologue(first, second), pages))
