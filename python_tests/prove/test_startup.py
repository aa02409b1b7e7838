"""The start-up check, on the real kernels and on planted wrong ones."""

import contextlib
import itertools
import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock, patch

import pytest
import torch

from distorting import distorted
from mlafuse import ops
from mlafuse.errors import StartupError
from mlafuse.formats import Activation, CacheLayout, MlaShape, Quant
from mlafuse.fusions import Fusion, specs
from mlafuse.fusions.norm_quant import trial as norm_trial
from mlafuse.hardware import GPUS
from mlafuse.hosts.vllm.rules.launch import FUSIONS
from mlafuse.model.layer import Cache, Indexer, Layer, Mla, Projection
from mlafuse.plan import Kernels, Launch
from mlafuse.plan.report import summary
from mlafuse.prove import backend, startup
from mlafuse.runtime import backends, library, registry
from mlafuse.runtime.library import Library
from mlafuse.runtime.readback import empty_cache
from mlafuse.settings import Backend, Settings
from posing import run_in_subprocess

pytestmark = pytest.mark.slow

FORM = Activation.parse("fp8-group128:tma:ue8m0:swap_ab")
NO_HOOKS = SimpleNamespace(cases=lambda plan: [], apply=lambda plan, edits: None)
LOG = logging.getLogger(__name__)
INSTALLED, NO_ERROR = library.installed.__wrapped__, contextlib.nullcontext()


def layer(layout=CacheLayout.FP8, rope=64):
    """Its widths leave it only the fusions whose ops have a Triton twin."""
    projection = Projection("a_proj", Quant.FP8_GROUP128, "a GEMM", FORM)
    shape, indexer = MlaShape(2, 128, 512, 128, rope, 64), Indexer(3, 128, projection)
    mla = Mla(shape, Cache(layout, "asked for"), projection, indexer)
    return Layer(0, 256, "bfloat16", (projection,), mla)


@contextlib.contextmanager
def machine(device, gpu="sm90", **implementations):
    """A fresh process on `gpu`, whose back ends are these if any are given."""
    registry.forget()
    with contextlib.ExitStack() as stack:
        for state in backends._failures, backends._chosen, backend._asked:
            stack.enter_context(patch.dict(state, clear=True))
        if implementations:
            loaded = implementations | {"reference": backends.REFERENCE}
            stack.enter_context(patch.object(backends, "load", lambda name, _: loaded[name]))
            stack.enter_context(patch.object(library, "gpu_of", return_value=GPUS[gpu]))
            stack.enter_context(patch.object(library, "installed")).return_value = Kernels()

        def prove(described=None, compiled=False, pooled=False, group=None, **settings):
            launch = Launch("vllm", specs(*Fusion) if pooled else FUSIONS, compiled)
            return startup.fuse(
                *([described or layer()], launch, NO_HOOKS),
                changed=(),
                moe=None,
                settings=Settings(**settings),
                device=device,
                log=LOG,
                groups=[group] if group else [],
            )

        prove.running = lambda op="rope_store": type(backends.for_op(op, device)).__name__
        yield prove


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def prove(request):
    both = {}
    if request.param == "cpu":
        fixtures = {"native": "emulated", "triton": "interpreted"}
        both = {name: request.getfixturevalue(fixture) for name, fixture in fixtures.items()}
    with machine(torch.device("cpu" if both else "cuda:0"), **both) as run:
        yield run


@pytest.mark.parametrize("layout", list(CacheLayout))
@pytest.mark.parametrize("rope", [0, 64])
def test_right_kernels_pass(prove, layout, rope):
    assert prove(layer(layout, rope), compiled=True, strict=True).backend == Backend.NATIVE
    assert prove.running() == "Library"


@pytest.mark.parametrize("gpu", ["sm100", "gfx942", "gfx950"])
def test_they_pass_in_the_formats_of_other_gpus(wave64, gpu):
    with machine(torch.device("cpu"), gpu, native=wave64) as prove:
        plan = prove(compiled=True, pooled=True, strict=True)
        tried = {trial.shapes[1].quant for trial in backend._asked if "norm_quant" in str(trial)}
    assert plan.backend == Backend.NATIVE
    assert {quant for quant in tried if quant.block_size} == GPUS[gpu].microscaling


def unrounded(call):
    return call._replace(quantiser=call.quantiser.__class__(call.quantiser.dtype, 0))


FAULTS = {
    "unrounded scales": ("norm_quant", unrounded),
    "other RoPE style": (
        "rope_store",
        lambda call: call._replace(rotary=call.rotary._replace(neox=True)),
    ),
    "no cache scale": (
        "rope_store",
        lambda call: call._replace(store=call.store._replace(scale=None)),
    ),
    "no indexer bias": ("indexer", lambda call: call._replace(norm_bias=0 * call.norm_bias)),
    "selection not cleared": ("indexer", lambda call: call._replace(selection=None)),
    "wrong RoPE part": ("concat_k", lambda call: call._replace(rope=call.rope.flip(0))),
}
# The fusions of `layer()`, by the op that they launch.
FUSED_BY = {
    "norm_quant": {"input_norm_quant", "q_norm_quant"},
    "rope_store": {"rope_store", "decode_query"},
    "indexer": {"indexer"},
    "concat_k": {"concat_k"},
}
EVERY_FUSION = set().union(*FUSED_BY.values())


def planted(fault, backend_class):
    return distorted(backend_class, *FAULTS[fault])


def planted_in_triton(fault):
    from mlafuse.runtime.triton import Triton

    return planted(fault, Triton)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_kernel_that_is_wrong_in_both_back_ends_costs_only_its_fusions(prove, fault, caplog):
    op = FAULTS[fault][0]
    with planted(fault, Library), planted_in_triton(fault):
        plan = prove()
    assert plan.enabled == EVERY_FUSION - FUSED_BY[op]
    for fusion in FUSED_BY[op] - {"decode_query"}:
        assert plan.layers[0].fusions[fusion].reason.count(f"the start-up check of {op}") == 2
    assert [record.message.split(":")[0] for record in caplog.records] == [
        f"mlafuse drops the native kernels of {op}",
        f"mlafuse drops the triton kernels of {op}",
    ]
    assert {prove.running(other) for other in FUSED_BY.keys() - {op}} == {"Library"}


def test_after_a_wrong_native_kernel_only_its_op_runs_on_triton(prove, caplog):
    with planted("other RoPE style", Library):
        plan = prove()
    assert (plan.backend, plan.enabled) == (Backend.NATIVE, EVERY_FUSION)
    assert (prove.running("rope_store"), prove.running("norm_quant")) == ("Triton", "Library")
    assert plan.as_json()["fallbacks"] == {"rope_store": "triton"}
    assert "the rope_store op runs its triton kernels" in summary(plan)
    (warning,) = caplog.records
    assert warning.levelname == "WARNING"
    assert "rope_store(2x128x512x128x64x64, fp8) in the native back end is off" in warning.message
    # Nor does a later model, whose own kernels might pass, go back.
    assert prove().fallbacks == {"rope_store": Backend.TRITON}


def test_a_back_end_that_takes_over_is_tried_on_earlier_models_too(prove):
    assert prove().enabled == EVERY_FUSION
    registry.forget()
    with planted("no cache scale", Library), planted_in_triton("other RoPE style"):
        assert "rope_store" not in prove(layer(rope=0)).enabled


def test_a_wrong_kernel_without_a_triton_twin_stands_its_fusion_down(emulated):
    plain, shape = Projection("a_proj"), MlaShape(5, 768, 512, 192, 64, 256)
    wide = Layer(0, 2048, "bfloat16", (plain,), Mla(shape, Cache(CacheLayout.PLAIN, ""), plain))
    with (
        machine(torch.device("cpu"), native=emulated) as prove,
        distorted(Library, "decode_prologue", lambda call: None),
    ):
        plan = prove(wide)
    assert plan.enabled == {"rope_store", "decode_query", "concat_k", "decode_attention"}
    assert plan.layers[0].fusions["projections"].reason.endswith("has no Triton kernel")


def test_strict_refuses_a_wrong_kernel(prove):
    message = "MLAFUSE_STRICT=1, and the start-up check of concat_k"
    with planted("wrong RoPE part", Library), pytest.raises(StartupError, match=message):
        prove(strict=True)


def test_a_named_back_end_has_no_successor(prove):
    with planted("unrounded scales", Library):
        assert prove(backend=Backend.NATIVE).enabled == EVERY_FUSION - FUSED_BY["norm_quant"]


@pytest.mark.parametrize("content", [b"not a library", None])
def test_a_broken_library_is_a_fault_and_a_missing_one_is_none(prove, content, tmp_path, caplog):
    path = tmp_path / "libmlafuse_cuda.so"
    if content:
        path.write_bytes(content)
    with patch.multiple(library, PATH=path, installed=INSTALLED):
        assert prove().backend == Backend.TRITON
        assert ("the native library did not load" in caplog.text) == bool(content)
        with pytest.raises(StartupError, match="did not load") if content else NO_ERROR:
            prove(strict=True)
    assert prove.running() == "Triton"


def test_strict_refuses_when_nothing_is_fused(prove):
    backends.rule_out(Backend.TRITON, "Triton is not installed")
    with pytest.raises(StartupError, match=r"(?s)nothing is fused.*Triton is not installed"):
        prove(strict=True, backend=Backend.TRITON)


def test_ops_outside_a_host_pass_over_a_triton_that_cannot_load(caplog):
    gpu = torch.device("cuda", 0)
    with machine(gpu, native=None), patch.object(library, "installed", return_value="no nvcc"):
        assert backends.for_op("norm_quant", gpu) is backends.REFERENCE
    assert "the triton back end did not load" in caplog.text


def _one_rank(rank, store, strict):
    """The kernels are the reference, but rank 1's native ones fail."""
    torch.distributed.init_process_group("gloo", Path(store).as_uri(), world_size=2, rank=rank)
    native = "no kernels at all" if rank else backends.REFERENCE
    with machine(torch.device("cpu"), native=native, triton=backends.REFERENCE) as prove:
        try:
            plan = prove(group=torch.distributed.group.WORLD, strict=strict)
            return " ".join(plan.fallbacks[op] for op in FUSED_BY)
        except StartupError as error:
            return str(error)


@pytest.mark.parametrize(
    ("strict", "outcome"),
    [(False, "triton triton triton triton"), (True, "MLAFUSE_STRICT=1, and on rank 1, the start")],
)
def test_one_ranks_miss_moves_every_rank(tmp_path, strict, outcome):
    with ThreadPoolExecutor() as pool:
        ranks = [
            pool.submit(run_in_subprocess, _one_rank, rank, tmp_path / "store", strict)
            for rank in range(2)
        ]
    assert [future.result()[: len(outcome)] for future in ranks] == [outcome] * 2


def serve(device, fp8, layout):
    """Calls as the hosts make them: any batch, strides and options, and with parts absent."""

    def ones(*size, dtype=torch.bfloat16):
        return torch.ones(size, dtype=dtype, device=device)

    for tokens, flag, wide in itertools.product((1, 16, 33, 2100), (False, True), (False, True)):
        x, floats = ones(tokens, 1024 + 8 * flag)[:, 8 * wide :], torch.float32
        kind = floats if wide else torch.bfloat16
        index = torch.arange(tokens, device=device, dtype=torch.int64 if wide else torch.int32)
        cache = empty_cache(layout, 3, 1 + 15 * flag, 512, 64, torch.bfloat16, fp8).to(device)
        for width in 256, 128:
            residual, weight = ones(tokens, width) if flag else None, ones(width, dtype=kind)
            ops.norm_quant(x[:, :width], weight, 1e-5, FORM, residual, keep_normed=wide)
        keys = x[:, :512], x[:, 512:576]
        for decodes in None, 1, tokens:
            ops.rope_store(
                *(ones(tokens, 2, 192), *keys, ones(512), 1e-6),
                positions=index,
                cos_sin=ones(9, 64, dtype=kind),
                neox=flag,
                cache=cache if decodes else None,
                slots=index if decodes else None,
                layout=layout,
                ue8m0=flag,
                latent_out=ones(tokens, 512) if flag else None,
                w_uk=ones(2, 512, 128).mT if wide else ones(2, 128, 512),
                decode_query=decodes and ones(decodes, 2, 576, dtype=fp8 if flag else x.dtype),
                query_scale=ones(1, dtype=floats) if flag else None,
                round_latent=wide,
            )
        ops.store_kv(cache, index, *keys, layout, fast_math=flag)
        ops.concat_k(ones(tokens, 2, 128), keys[1])
        ops.indexer(
            *(ones(tokens, 3, 128), x[:, :128], ones(tokens, 3, dtype=kind)),
            *(ones(128, dtype=floats), ones(128, dtype=floats), 1e-6),
            softmax_scale=1.0,
            positions=index,
            cos_sin=ones(9, 64, dtype=kind),
            hadamard=flag,
            fp8_dtype=fp8,
        )
        if layout == CacheLayout.FP8:
            table = torch.zeros(tokens, 2, dtype=torch.int32, device=device)
            ops.gather_kv(cache, table, index.new_zeros(tokens + 1), ones(*cache.shape))


@pytest.mark.parametrize(
    ("gpu", "layout"), [*(("sm90", layout) for layout in CacheLayout), ("gfx942", CacheLayout.FP8)]
)
def test_triton_compiles_nothing_after_the_check(interpreted, gpu, layout):
    from interpreter import Interpreter

    launcher, cpu = Interpreter(GPUS[gpu]), torch.device("cpu")
    with machine(cpu, gpu, triton=type(interpreted)(launcher)) as prove:
        with patch.object(norm_trial, "_BRIEF_BATCHES", (3,)):  # even one batch compiles for all
            prove(layer(layout), pooled=True, strict=True, backend=Backend.TRITON)
        launched = Mock()
        launcher.loaded = dict.fromkeys(launcher.loaded, launched)
        registry.forget()  # the launches that the check prepared
        with patch.object(launcher, "_load", side_effect=AssertionError("a compilation")):
            serve(cpu, getattr(torch, GPUS[gpu].fp8_dtype), layout)
    assert launched.call_count > 100


@pytest.mark.gpu
def test_nor_does_it_on_a_gpu():
    device = torch.device("cuda", 0)
    with machine(device) as prove:
        plan = prove(pooled=True, strict=True, backend=Backend.TRITON)
        with patch("triton.compile", side_effect=AssertionError("a compilation")):
            serve(device, getattr(torch, plan.gpu.fp8_dtype), CacheLayout.FP8)
        torch.cuda.synchronize()
