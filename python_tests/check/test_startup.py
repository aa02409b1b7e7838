"""The start-up check, on the real kernels and on planted wrong ones."""

import contextlib
import itertools
import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from mlafuse import ops
from mlafuse.check.formats import empty_cache
from mlafuse.errors import StartupError
from mlafuse.formats import Activation, CacheLayout, MlaShape, Quant
from mlafuse.fusions import Fusion, specs
from mlafuse.hardware import GPUS
from mlafuse.hosts.vllm.rules.launch import FUSIONS
from mlafuse.model.layer import Cache, Indexer, Layer, Mla, Projection
from mlafuse.ops import backends, library, reference, replay
from mlafuse.ops.native import Native, Packer
from mlafuse.plan import Kernels, Launch
from mlafuse.prove import backend, startup, trials
from mlafuse.settings import Backend, Settings
from posing import run_in_subprocess

FORM = Activation.parse("fp8-group128:tma:ue8m0:swap_ab")
NO_HOOKS = SimpleNamespace(cases=lambda plan: [], apply=lambda plan, edits: None)
LOG = logging.getLogger(__name__)
INSTALLED, NO_ERROR = library.installed.__wrapped__, contextlib.nullcontext()


def layer(layout=CacheLayout.FP8, rope=64):
    projection = Projection("a_proj", Quant.FP8_GROUP128, "a GEMM", FORM)
    shape, indexer = MlaShape(2, 128, 512, 128, rope, 128), Indexer(3, 128, projection)
    mla = Mla(shape, Cache(layout, "asked for"), projection, indexer)
    return Layer(0, 256, "bfloat16", (projection,), mla)


@contextlib.contextmanager
def machine(device, gpu="sm90", **implementations):
    """A fresh process on `gpu`, whose back ends are these if any are given."""
    replay.forget()
    with contextlib.ExitStack() as stack:
        for state in backends._failures, backends._chosen, backend._asked:
            stack.enter_context(patch.dict(state, clear=True))
        if implementations:
            loaded = implementations | {"reference": reference}
            stack.enter_context(patch.object(backends, "load", lambda name, _: loaded[name]))
            stack.enter_context(patch.object(library, "gpu_of", return_value=GPUS[gpu]))
            stack.enter_context(patch.object(library, "installed")).return_value = Kernels()

        def prove(each=None, compiled=False, pooled=False, group=None, **settings):
            launch = Launch("vllm", specs(*Fusion) if pooled else FUSIONS, compiled)
            return startup.fuse(
                *([each or layer()], launch, NO_HOOKS),
                changed=(),
                moe=None,
                settings=Settings(**settings),
                device=device,
                log=LOG,
                groups=[group] if group else [],
            )

        prove.running = lambda: type(backends.for_device(device)).__name__
        yield prove


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def prove(request):
    both = {}
    if request.param == "cpu":
        fixtures = {"native": "emulated", "triton": "interpreted"}
        both = {name: request.getfixturevalue(each) for name, each in fixtures.items()}
    with machine(torch.device("cpu" if both else "cuda:0"), **both) as run:
        yield run


@pytest.mark.parametrize("layout", list(CacheLayout))
@pytest.mark.parametrize("rope", [0, 64])
def test_right_kernels_pass(prove, layout, rope):
    assert prove(layer(layout, rope), compiled=True, strict=True).backend == Backend.NATIVE
    assert prove.running() == "Native"


@pytest.mark.parametrize("gpu", ["sm100", "gfx942", "gfx950"])
def test_they_pass_in_the_formats_of_other_gpus(wave64, gpu):
    with machine(torch.device("cpu"), gpu, native=wave64) as prove:
        plan = prove(compiled=True, pooled=True, strict=True)
        tried = {each.shapes[1].quant for each in backend._asked if "norm_quant" in str(each)}
    assert plan.backend == Backend.NATIVE
    assert {quant for quant in tried if quant.block_size} == GPUS[gpu].microscaling


def unrounded(call):
    return call._replace(quantiser=call.quantiser.__class__(call.quantiser.dtype, 0))


FAULTS = {
    "unrounded scales": ("norm_quant", lambda call: [unrounded(call)]),
    "other RoPE style": (
        "rope_store",
        lambda call: [call._replace(rotary=call.rotary._replace(neox=True))],
    ),
    "no cache scale": (
        "rope_store",
        lambda call: [call._replace(store=call.store._replace(scale=None))],
    ),
    "no indexer bias": ("indexer", lambda call: [call._replace(norm_bias=0 * call.norm_bias)]),
    "selection not cleared": ("indexer", lambda call: [call._replace(selection=None)]),
    "wrong RoPE part": ("concat_k", lambda nope, rope, out: [nope, rope.flip(0), out]),
}


def planted(fault, owner):
    op, distort = FAULTS[fault]
    right = getattr(Packer, op)
    return patch.object(owner, op, lambda self, *arguments: right(self, *distort(*arguments)))


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_kernel_in_both_back_ends_leaves_everything_to_the_host(prove, fault, caplog):
    with planted(fault, Packer):
        plan = prove()
    assert (plan.backend, plan.fuses_anything) == (None, False)
    reason = plan.layers[0].fusions["rope_store"].reason
    assert reason.count(f"the start-up check of {FAULTS[fault][0]}") == 2
    assert [each.message.split(":")[0] for each in caplog.records] == [
        "mlafuse moves on to its triton kernels",
        "mlafuse stands down",
    ]
    assert backends.installed_kernels().triton_failure


def test_after_a_wrong_native_kernel_the_ops_run_on_triton(prove, caplog):
    with planted("other RoPE style", Native):
        plan = prove()
    assert (plan.backend, plan.fuses_anything, prove.running()) == (Backend.TRITON, True, "Triton")
    (warning,) = caplog.records
    assert warning.levelname == "WARNING"
    assert "rope_store(2x128x512x128x64x128, fp8) in the native back end is off" in warning.message
    # Nor does a later model, whose own kernels might pass, go back.
    assert prove().backend == Backend.TRITON


def test_a_back_end_that_takes_over_is_tried_on_earlier_models_too(prove):
    assert prove().backend == Backend.NATIVE
    replay.forget()
    with (
        patch.object(Native, "norm_quant", side_effect=RuntimeError("no kernel image")),
        planted("wrong RoPE part", Packer),
    ):
        assert prove(layer(rope=0)).backend is None


def test_strict_refuses_a_wrong_kernel(prove):
    message = "MLAFUSE_STRICT=1, and the start-up check of concat_k"
    with planted("wrong RoPE part", Native), pytest.raises(StartupError, match=message):
        prove(strict=True)


def test_a_named_back_end_has_no_successor(prove):
    with planted("unrounded scales", Native):
        assert prove(backend=Backend.NATIVE).backend is None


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
        assert backends.for_device(gpu) is reference
    assert "the triton back end did not load" in caplog.text


def _one_rank(rank, store, strict):
    """The kernels are the reference, but rank 1's native ones fail."""
    torch.distributed.init_process_group("gloo", Path(store).as_uri(), world_size=2, rank=rank)
    native = "no kernels at all" if rank else reference
    with machine(torch.device("cpu"), native=native, triton=reference) as prove:
        try:
            return prove(group=torch.distributed.group.WORLD, strict=strict).backend
        except StartupError as error:
            return str(error)


@pytest.mark.parametrize(
    ("strict", "outcome"), [(False, "triton"), (True, "MLAFUSE_STRICT=1, and on rank 1, the start")]
)
def test_one_ranks_miss_moves_every_rank(tmp_path, strict, outcome):
    with ThreadPoolExecutor() as pool:
        ranks = [
            pool.submit(run_in_subprocess, _one_rank, rank, tmp_path / "store", strict)
            for rank in range(2)
        ]
    assert [each.result()[: len(outcome)] for each in ranks] == [outcome] * 2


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
    ("gpu", "layout"), [*(("sm90", each) for each in CacheLayout), ("gfx942", CacheLayout.FP8)]
)
def test_triton_compiles_nothing_after_the_check(interpreted, gpu, layout):
    from interpreter import Interpreter

    launcher, cpu = Interpreter(GPUS[gpu]), torch.device("cpu")
    with machine(cpu, gpu, triton=type(interpreted)(launcher)) as prove:
        with patch.object(trials, "_BATCHES", (3,)):  # even one batch compiles for all
            prove(layer(layout), pooled=True, strict=True, backend=Backend.TRITON)
        launcher.loaded = dict.fromkeys(launcher.loaded, lambda *_: None)
        with (
            patch.object(launcher, "_load", side_effect=AssertionError("a compilation")),
            patch.object(launcher, "launch", wraps=launcher.launch) as launched,
        ):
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
