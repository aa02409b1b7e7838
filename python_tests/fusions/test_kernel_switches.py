"""BATCHES and the trials reach every kernel that csrc's own thresholds can pick."""

import itertools
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

import layers
from devices import using
from distorting import distorted
from emulation.census import Census
from mlafuse import ops
from mlafuse.formats import Activation, CacheLayout, MlaShape, Quant
from mlafuse.formats.batches import BATCHES
from mlafuse.formats.projections import MAX_TOKENS
from mlafuse.fusions import Fusion, specs
from mlafuse.fusions.norm_quant import trial as norm_trial
from mlafuse.fusions.rope_store.launch import absorbs
from mlafuse.hardware import GPUS
from mlafuse.model.layer import Cache, Layer, Mla, Projection
from mlafuse.plan import Decision, Kernels, Launch, decide
from mlafuse.prove import trials
from mlafuse.runtime import backends, library, registry
from mlafuse.runtime.library import Library
from mlafuse.runtime.op import Target
from mlafuse.runtime.readback import empty_cache
from mlafuse.runtime.scratch import Scratch
from mlafuse.settings import Backend, Settings

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
FORM = Activation.parse("fp8-group128:tma:ue8m0:swap_ab")
# Every small batch, and both sides of every multiple of 128 up to 1,024 and power of two beyond.
EDGES = *range(128, 1024, 128), *(1 << bit for bit in range(10, 16))
SWEEP = *range(1, 70), *(edge + step for edge in EDGES for step in (-1, 0, 1))
EVERY_TRIAL = list(
    trials.every_kernel(GPUS["sm90"], Backend.NATIVE, Settings(preview=frozenset(Fusion)))
)


@pytest.fixture(scope="module")
def built():
    return Census()


@pytest.fixture
def census(built):
    """On an H100. Nothing computes, not even the GEMM with W_UK."""
    registry.forget()
    built.launched()
    with (
        using(built),
        patch.object(library, "gpu_of", return_value=GPUS["sm90"]),
        patch("torch.bmm"),
    ):
        yield built


def blank(*size, dtype=BF16):
    return torch.empty(size, dtype=dtype)


def step(census, widths, weights, tokens, fp8_query=True, by_column=False, weight_dtype=BF16):
    """The kernels that a layer's hooks launch for such a batch, in prefill and in decode.

    Each comes with the width that it norms, or 0.
    """
    heads, index = len(weights["w_uk"]), blank(tokens, dtype=torch.int64)
    keys = blank(tokens, 512), blank(tokens, 64)
    store = {"cache": empty_cache(CacheLayout.FP8, 1, 1, 512, 64, BF16, FP8), "slots": index}
    store |= {"layout": "fp8"}
    decode = {
        "w_uk": blank(heads, 512, widths.nope).mT if by_column else weights["w_uk"],
        "decode_query": blank(tokens, heads, 576, dtype=FP8 if fp8_query else BF16),
        "query_scale": 1.0 if fp8_query else None,
    }
    ops.store_kv(latent=keys[0], rope=keys[1], **store)
    ops.concat_k(blank(tokens, heads, widths.nope), keys[1])
    if tokens <= MAX_TOKENS:
        ops.decode_prologue(
            blank(tokens, widths.hidden), positions=index, **weights | store | decode
        )
        return {(0, kernel) for kernel in census.launched()}
    inputs = blank(tokens, heads, widths.nope + 64), *keys, *weights["kv_norm"]
    for options in {}, decode:
        ops.rope_store(*inputs, positions=index, cos_sin=weights["cos_sin"], **store | options)
    kernels = {(0, kernel) for kernel in census.launched()}
    for width in widths.hidden, widths.q_latent:
        ops.norm_quant(blank(tokens, width), blank(width, dtype=weight_dtype), 1e-6, FORM)
        kernels |= {(width, kernel) for kernel in census.launched()}
    return kernels


def launched_by(census, trial):
    """In the passes that a GPU gets."""
    with patch.object(norm_trial, "dequantise"):
        for full in trial.passes(GPU):
            trial.run(Scratch(CPU, getattr(torch, trial.dtype), FP8, full), *trial.shapes)
    return census.launched()


@pytest.mark.parametrize("widths", [layers.DEEPSEEK, layers.GLM_5])
def test_the_batches_reach_every_kernel_and_none_can_be_spared(census, widths):
    weights, kernels = layers.layer(widths, 64, (str(FORM),) * 2, CPU), {}
    for tokens in sorted({*BATCHES, *(size for size in SWEEP if size < 10_000)}):
        kernels[tokens] = step(census, widths, weights, tokens)
        kernels[tokens].add((tokens <= MAX_TOKENS, FORM.for_tokens(tokens)))

    def reached(batches):
        return set().union(*(kernels[batch] for batch in batches))

    assert sorted(set(BATCHES)) == list(BATCHES)
    assert reached(BATCHES) == reached(kernels)
    # Each batch runs something of its own, and no other size runs that for two of them.
    own = [reached([batch]) - reached({*BATCHES} - {batch}) for batch in BATCHES]
    assert all(own)
    for first, second in itertools.combinations(own, 2):
        assert not [batch for batch in kernels if first | second <= kernels[batch]]


def start_up_trials(widths, heads):
    projection = Projection("a_proj", Quant.FP8_GROUP128, "a GEMM", FORM)
    shape = MlaShape(heads, widths.q_latent, 512, widths.nope, 64, 128)
    mla = Mla(shape, Cache(CacheLayout.FP8, "asked for"), projection, None)
    layer = Layer(0, widths.hidden, "bfloat16", (projection,), mla)
    plan = decide([layer], GPUS["sm90"], Launch("vllm", specs(*Fusion)), Settings(), Kernels())
    fusions = plan.layers[0].fusions
    everything = {name: replace(decision, enabled=True) for name, decision in fusions.items()}
    for sparse in Fusion.INDEXER, Fusion.SPARSE_ATTENTION:
        everything[sparse] = Decision(False, "the layer is dense")
    return trials.of_plan(replace(plan, layers=(replace(plan.layers[0], fusions=everything),)))


@pytest.mark.parametrize(
    ("widths", "heads"), [(layers.DEEPSEEK, 4), (layers.DEEPSEEK, 32), (layers.GLM_FLASH, 20)]
)
def test_the_start_up_trials_reach_every_kernel_that_serving_can(census, widths, heads):
    weights = layers.layer(widths, heads, (str(FORM),) * 2, CPU)
    calls = itertools.product(SWEEP, (False, True), (False, True), (BF16, torch.float32))
    served = {kernel for call in calls for _, kernel in step(census, widths, weights, *call)}
    tried = set().union(*(launched_by(census, trial) for trial in start_up_trials(widths, heads)))
    assert served - tried == set()


@pytest.mark.parametrize(("heads", "merges"), [(8, 2), (12, 2), (16, 1)])
def test_sparse_attentions_trial_reaches_every_size_of_band(census, heads, merges):
    trial = trial_of("sparse_attention")._replace(shapes=(heads, CacheLayout.DS_MLA))
    with patch.object(library, "multiprocessors", return_value=132):
        kernels = [name.partition("<")[0] for name in launched_by(census, trial)]
    assert kernels.count("prefill::merge_kernel") == merges
    assert {"prefill::widen_kernel", "prefill::band_kernel"} < set(kernels)


def test_check_runs_every_kernel_in_the_library(census):
    tried = set().union(*(launched_by(census, trial) for trial in EVERY_TRIAL))
    # Only gfx942's own FP8 reaches these.
    fnuz = {f"gather_kv_kernel<{dtype}, true>" for dtype in ("Bf16", "Fp16")}
    assert census.kernels - tried == fnuz


def calls_of(name):
    """The calls that reach the back end in an op's first trial."""
    trial, calls = trial_of(name), []
    with distorted(Library, name, calls.append):
        for full in trial.passes(GPU):
            trial.run(Scratch(CPU, BF16, FP8, full), *trial.shapes)
    return calls


def trial_of(name):
    return next(trial for trial in EVERY_TRIAL if str(trial).startswith(name))


@pytest.mark.parametrize("name", ["rope_store", "indexer"])
def test_both_tables_meet_both_styles_of_rope(census, name):
    rotaries = [call.rotary for call in calls_of(name)]
    assert {rotary.table.dtype for rotary in rotaries} == {BF16, torch.float32}
    assert {rotary.neox for rotary in rotaries} == {False, True}


def test_each_batch_of_the_projections_meets_each_entry_layout_and_table(census):
    calls = calls_of("decode_prologue")
    for tokens in (batch for batch in BATCHES if batch <= MAX_TOKENS):
        own = [call for call in calls if len(call.x) == tokens]
        assert {call.a.norm_weight is None for call in own} == {False, True}
        assert {call.rest.decode.w_uk.stride(2) == 1 for call in own} == {False, True}
        assert {call.rest.rotary.table.dtype for call in own} == {BF16, torch.float32}
    assert {call.rest.decode.out.dtype for call in calls} == {BF16, FP8}


def test_each_back_end_both_multiplies_by_w_uk_and_leaves_it_to_a_gemm(census):
    native, triton = (Target(backend, has_mma=True) for backend in (Backend.NATIVE, Backend.TRITON))
    calls = calls_of("rope_store")
    decodes = [call.decode for call in calls if call.decode]
    sizes = [
        (len(out) * len(w_uk), w_uk.shape[1], scale is not None) for w_uk, out, scale in decodes
    ]
    assert {(absorbs(native, *size), size[2]) for size in sizes} == {
        (True, True),
        (True, False),
        (False, False),
    }
    assert len({(absorbs(triton, *size), size[2]) for size in sizes}) == 4


def test_the_gather_passes_the_rows_that_its_grid_takes_at_once(census):
    """That switch is on the device. A block has eight warps, and there are 528."""
    calls = calls_of("gather_kv")
    sizes = [(int(call.starts[-1]), call.cache[..., 0].numel()) for call in calls]
    assert len({(live > 8 * 528, live >= slots) for live, slots in sizes}) == 4


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_kernel_that_is_wrong_in_large_batches_alone_is_caught(request, where):
    trial = trial_of("store_kv")

    def drop_a_token(call):
        return call._replace(store=call.store._replace(slots=call.store.slots[:767]))

    device, load = CPU if where == "cpu" else GPU, backends.load
    native = request.getfixturevalue("emulated") if where == "cpu" else load(Backend.NATIVE, GPU)
    passes = trial.passes(GPU)
    with (
        patch.object(
            backends, "load", lambda name, on: native if name == "native" else load(name, on)
        ),
        patch.object(type(trial), "passes", return_value=passes),
    ):
        registry.forget()
        assert trial.miss(Backend.NATIVE, device) is None
        registry.forget()
        with distorted(Library, "store_kv", drop_a_token):
            assert trial.miss(Backend.NATIVE, device).startswith("is off by")
    registry.forget()


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [16, 128])
def test_the_start_up_trials_pass_on_hopper(heads):
    if library.gpu_of(GPU) != GPUS["sm90"]:
        pytest.skip("these trials include Hopper's fused projections")
    tried = dict.fromkeys(start_up_trials(layers.DEEPSEEK, heads))
    misses = {str(trial): trial.miss(Backend.NATIVE, GPU) for trial in tried}
    assert set(misses.values()) == {None}, misses
