"""The start-up check, on the real kernels and on planted wrong ones."""

import logging
from unittest.mock import patch

import pytest

from mlafuse.check import startup
from mlafuse.errors import StartupError
from mlafuse.formats import Activation, CacheLayout, MlaShape, Quant
from mlafuse.hardware import GPUS
from mlafuse.ops import backends, library, reference
from mlafuse.ops.native import Native
from mlafuse.plan import Cache, Kernels, Launch, Layer, Mla, Projection
from mlafuse.plan.facts import Indexer
from mlafuse.settings import Backend, Settings

FORM = Activation.parse("fp8-group128:tma:ue8m0:swap_ab")
LOG = logging.getLogger(__name__)


def layer(layout=CacheLayout.FP8, rope=64):
    projection = Projection("a_proj", Quant.FP8_GROUP128, "a GEMM", FORM)
    shape, indexer = MlaShape(2, 128, 512, 128, rope, 128), Indexer(3, 128, projection)
    mla = Mla(shape, Cache(layout, "asked for"), projection, indexer)
    return Layer(0, 256, "bfloat16", (projection,), mla)


@pytest.fixture
def prove(device):
    """Plans for an H100. The first result of each trial is the reference's, as on a real GPU."""
    kernels, calls = backends.for_device(device), []
    making = startup._Bench

    def bench(*arguments):
        calls.append(arguments)
        return making(*arguments)

    def run(each, compiled=False, **settings):
        with (
            patch.object(startup, "_Bench", bench),
            patch.object(
                backends, "for_device", lambda _: reference if len(calls) % 2 else kernels
            ),
            patch.object(backends, "installed_kernels", Kernels),
            patch.object(library, "gpu_of", return_value=GPUS["sm90"]),
        ):
            return startup.proven_plan(
                [each], Launch("vllm", compiled), Settings(**settings), device, None, LOG
            )

    return run


@pytest.mark.parametrize("layout", list(CacheLayout))
@pytest.mark.parametrize("rope", [0, 64])
def test_right_kernels_pass(prove, layout, rope):
    assert prove(layer(layout, rope), compiled=True, strict=True).backend == Backend.NATIVE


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


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_kernel_leaves_everything_to_the_host(prove, fault, caplog):
    op, distort = FAULTS[fault]
    right = getattr(Native, op)
    with patch.object(Native, op, lambda self, *arguments: right(self, *distort(*arguments))):
        plan = prove(layer())
        with pytest.raises(StartupError, match=f"MLAFUSE_STRICT=1, and the start-up check of {op}"):
            prove(layer(), strict=True)
    assert (plan.backend, plan.fuses_anything) == (None, False)
    assert f"the start-up check of {op}" in plan.layers[0].fusions["rope_store"].reason
    assert "mlafuse stands down" in caplog.text


def test_strict_refuses_when_nothing_is_fused(prove):
    with pytest.raises(StartupError, match=r"(?s)nothing is fused.*has no Triton kernels"):
        prove(layer(), strict=True, backend=Backend.TRITON)
