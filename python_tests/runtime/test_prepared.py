"""A prepared launch does what a fresh one would."""

from unittest.mock import Mock, patch

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from devices import using
from mlafuse import ops
from mlafuse.fusions import Fusion
from mlafuse.fusions.norm_quant import op as norm_quant
from mlafuse.fusions.rope_store import op as rope_store
from mlafuse.fusions.rope_store.call import check_rope_store
from mlafuse.hardware import GPUS
from mlafuse.prove import trials
from mlafuse.runtime import registry
from mlafuse.runtime.op import Target
from mlafuse.runtime.scratch import Scratch
from mlafuse.settings import Backend, Settings
from tensors import assert_same_bytes


def step(device, seed, decodes=2, query_dtype=torch.float8_e4m3fn, nope=32):
    """Every op on new tensors. Returns all that they read and wrote."""
    torch.manual_seed(seed)
    sizes = (3, 256), (3, 256), (256,), (3, 2, nope + 16), (8, 16), (2, nope, 64)
    x, residual, weight, query, table, w_uk = (
        torch.randn(size).bfloat16().to(device) for size in sizes
    )
    scale, query_scale = (torch.rand(1).to(device) for _ in "ab")
    slots, positions = (torch.randperm(8)[:3].to(device) for _ in "ab")
    cache = torch.zeros(2, 4, 80, dtype=torch.float8_e4m3fn, device=device)
    absorbed = torch.zeros(decodes, 2, 80, dtype=query_dtype, device=device)
    results = ops.norm_quant(x, weight, 1e-6, "fp8-group128:tma", residual, keep_normed=True)
    results += ops.norm_quant(x, weight, 1e-6, "fp8-static", scale=scale)
    ops.rope_store(
        *(query, x[:, :64], x[:, 64:80], weight[:64], 1e-6),
        positions=positions,
        cos_sin=table,
        cache=cache,
        slots=slots,
        layout="fp8",
        scale=scale,
        w_uk=w_uk,
        decode_query=absorbed,
        query_scale=query_scale if query_dtype.itemsize == 1 else None,
    )
    return (*results, residual, query, cache, absorbed, ops.concat_k(query, x[:, 16:32]))


@pytest.mark.parametrize("query_dtype", [torch.float8_e4m3fn, torch.bfloat16])
@pytest.mark.parametrize(("nope", "in_kernel"), [(32, True), (24, False)])
def test_new_tensors_get_their_own_results(request, device, query_dtype, nope, in_kernel):
    """A width of 24 makes `rope_store` run a GEMM first, which each call must repeat."""
    first = step(device, 0, 2, query_dtype, nope)
    kept = [tensor.clone() for tensor in first]
    with (
        patch.object(norm_quant, "check_norm_quant", side_effect=AssertionError),
        patch.object(rope_store, "check_rope_store", wraps=check_rope_store) as vetted,
        patch("torch.bmm", wraps=torch.bmm) as gemm,
    ):
        second = step(device, 1, 2, query_dtype, nope)
    has_mma = request.node.callspec.params["device"] != "wave64"
    assert not vetted.called
    assert gemm.called == (not (in_kernel and has_mma))
    registry.forget()
    for got, want in zip(
        second + first, (*step(device, 1, 2, query_dtype, nope), *kept), strict=True
    ):
        assert_same_bytes(got, want)


def test_a_call_whose_arguments_coincide_is_not_taken_for_the_rule(device, by_reference):
    x, y, residual = torch.randn(3, 1, 128, device=device).bfloat16()
    weight, total = torch.ones_like(x[0]), y + residual
    ops.norm_quant(x, weight, 1e-6, "none", x)
    got, _ = ops.norm_quant(y, weight, 1e-6, "none", residual)
    assert_same_bytes(residual, total)
    with by_reference():
        torch.testing.assert_close(got, ops.norm_quant(total, weight, 1e-6, "none")[0])


def test_a_prepared_launch_hides_no_bad_argument(device):
    rows, weight = torch.ones(2, 256, device=device).half(), torch.ones(128, device=device).half()
    ops.norm_quant(rows[:, :128], weight, 1e-6, "none")
    with pytest.raises(ValueError, match="x: expected rows aligned"):
        ops.norm_quant(rows[:, 1:129], weight, 1e-6, "none")
    with pytest.raises(ValueError, match="weight: expected dtype"):
        ops.norm_quant(rows[:, :128], weight.bfloat16(), 1e-6, "none")


class OnlyAllocations(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        assert function.is_view or "empty" in function.name(), function
        return function(*arguments, **keywords or {})


def test_no_op_computes_while_it_is_prepared():
    """Such work, like clearing an output, would be lost: a launch gets new memory."""
    run, seen = registry.TorchOp._run, set()

    def watched(self, *values):
        with OnlyAllocations():
            return run(self, *values)

    def prepare(op, call, device):
        seen.add(op)
        op.launch(call, Target(Backend.NATIVE, has_mma=False))

    every = trials.every_kernel(GPUS["sm90"], Backend.NATIVE, Settings(preview=frozenset(Fusion)))
    first = {trial.op: trial for trial in every}
    with using(Mock(prepare=prepare)), patch.object(registry.TorchOp, "_run", watched):
        for trial in first.values():
            scratch = Scratch(torch.device("cpu"), getattr(torch, trial.dtype), torch.float8_e4m3fn)
            trial.run(scratch, *trial.shapes)
    assert seen == set(first)


def test_the_profiler_sees_an_op():
    with torch.profiler.profile() as profile:
        ops.concat_k(torch.ones(1, 2, 16).half(), torch.ones(1, 16).half())
    assert "mlafuse::concat_k" in {event.name for event in profile.events()}
