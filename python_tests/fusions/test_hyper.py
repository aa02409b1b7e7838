"""`hyper_connection` against float64, vLLM's own PyTorch code and transformers."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from devices import native, on_gpu
from mlafuse import ops
from mlafuse.errors import InputError
from mlafuse.formats import Activation, Quant, Rule, ScaleLayout
from mlafuse.fusions.hyper import bench, limits, trial
from mlafuse.fusions.hyper.spec import HYPER_CONNECTION
from mlafuse.hardware import GPUS
from mlafuse.model.layer import HyperConnections, Layer
from mlafuse.plan.spec import Context
from mlafuse.runtime.readback import relative_error
from mlafuse.runtime.scratch import Scratch
from mlafuse.runtime.workload import Inputs
from mlafuse.settings import Backend
from tensors import assert_same_bytes

CPU = torch.device("cpu")
SMALL, LARGE = 3, limits.FLOAT_TOKENS + 1  # a batch for each projection
STATE = "x", "residual", "post_mix", "res_mix"
# The relative errors of one rounding to bfloat16, of a few in float32, and of 16-bit weights.
ROUNDING, FLOAT, SPLIT = 0.0025, 5e-7, 1e-5
each_projection = pytest.mark.parametrize("tokens", [SMALL, LARGE])


def inputs(device, tokens, hidden=512):
    scratch = Scratch(device, torch.bfloat16, torch.float8_e4m3fn)
    return trial.random_arguments(scratch, tokens=tokens, hidden=hidden)


def of_tokens(given, tokens):
    return given | {name: given[name][tokens] for name in STATE}


def in_float64(given, stored):
    """The four results, unrounded. `stored` is the new residual that is to be collapsed."""
    x, residual, post_mix, res_mix = (given[name].double() for name in STATE)
    mixed = post_mix * x[:, None] + res_mix.mT @ residual
    flat = (mixed if len(x) <= limits.FLOAT_TOKENS else stored.double()).flatten(1)
    flat = torch.rms_norm(flat, flat.shape[1:], eps=given["rms_eps"])
    scale = given["hc_scale"][[0] * 4 + [1] * 4 + [2] * 16]
    logits, eps = flat @ given["fn"].double().T * scale + given["hc_base"], given["hc_eps"]
    matrix = logits[:, 8:].view(-1, 4, 4).softmax(2) + eps
    for axis in [1] + [2, 1] * (given["sinkhorn_iterations"] - 1):
        matrix /= matrix.sum(axis, keepdim=True) + eps
    row = ((logits[:, None, :4].sigmoid() + eps) @ stored.double())[:, 0]
    normed = torch.rms_norm(row, row.shape[1:], given["norm_weight"].double(), given["norm_eps"])
    return mixed, logits[:, 4:8, None].sigmoid() * given.get("post_multiplier", 2), matrix, normed


def check(given, of_mixes=None):
    """Holds every token of every result to float64."""
    made = ops.hyper_connection(**given)
    of_mixes = of_mixes or (FLOAT if len(given["x"]) <= limits.FLOAT_TOKENS else SPLIT)
    bounds = ROUNDING, of_mixes, of_mixes, ROUNDING
    wanted = in_float64(given, made.residual)
    for name, got, want, bound in zip(made._fields, made, wanted, bounds, strict=False):
        assert got.shape == want.shape and got.is_contiguous(), name
        errors = (got - want).flatten(1).norm(dim=1) / want.flatten(1).norm(dim=1).clamp(min=1e-30)
        assert errors.max() < bound, (name, errors.argmax())
    return made


def assert_same_results(got, want):
    for left, right in zip(got, want, strict=True):
        assert (left is None) == (right is None)
        if left is not None:
            assert_same_bytes(left, right)


@native
@pytest.mark.parametrize(
    ("hidden", "tokens"),
    [(512, 1), (512, 32), (512, 37), (4096, 1), (4096, 15), (4096, 35), (7168, 3), (7168, 33)],
)
def test_each_kernel(device, hidden, tokens):
    given = inputs(device, tokens, hidden)
    made = check(given | {"settled": tokens % 3 == 0})
    assert made.quantised is None and made.scales is None


@each_projection
def test_the_reference(tokens):
    check(inputs(CPU, tokens))


@native
@pytest.mark.parametrize("iterations", [1, 2, 3, 4])
def test_each_number_has_its_own_place(device, by_reference, iterations):
    numbers = {"rms_eps": 0.5, "hc_eps": 0.03, "norm_eps": 3.0, "post_multiplier": 1.5}
    given = inputs(device, SMALL) | numbers | {"sinkhorn_iterations": iterations}
    check(given)
    with by_reference():
        check(given)


@native
def test_logits_past_the_range_of_exp(device):
    given = inputs(device, 8)
    given["hc_base"] = (given["hc_base"] * 100).round()
    given["hc_base"][:8] = given["hc_base"].new_tensor([-200, 200, 0, -90] * 2)
    check(given, of_mixes=2**-15)  # a float32 logit of 256 is rounded by half as much


@native
@each_projection
def test_streams_that_cancel_or_are_zero(device, tokens):
    """The norm is that of the collapsed row itself, however much larger the streams are."""
    given = inputs(device, tokens)
    given["residual"][:, 0] *= 256
    given["residual"][:, 1] = -given["residual"][:, 0]
    given["res_mix"][:] = torch.eye(4)
    given["post_mix"][:, :2] = 0
    given["hc_base"][:2] = 50
    given["x"][1], given["residual"][1] = 0, 0
    assert not check(given).normed[1].any()


@pytest.mark.vllm
@native
@each_projection
def test_vllms_pytorch_code_agrees(device, tokens):
    from vllm.model_executor.kernels.mhc.torch import mhc_post_torch, mhc_pre_torch

    given = inputs(device, tokens)
    made = ops.hyper_connection(**given)
    residual = mhc_post_torch(*(given[name] for name in STATE))
    assert (made.residual != residual).float().mean() < 0.001  # by the order of a sum
    assert relative_error(made.residual, residual) < ROUNDING
    weights = given["fn"], given["hc_scale"], given["hc_base"]
    post_mix, res_mix, row = mhc_pre_torch(made.residual, *weights, 1e-6, 1e-6, 1e-6, 2.0, 20)
    normed = torch.rms_norm(row.float(), row.shape[1:], given["norm_weight"].float(), 1e-6)
    # That code always projects the rounded streams, and also rounds before the norm.
    for got, want in (made.post_mix, post_mix), (made.res_mix, res_mix):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        assert relative_error(got, want) < (ROUNDING if tokens == SMALL else SPLIT)
    assert relative_error(made.normed, normed) < 2 * ROUNDING


@pytest.mark.vllm
@native
def test_transformers_agrees_over_a_chain_of_boundaries(device):
    from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4HyperConnection

    given = inputs(device, SMALL)
    config = {"hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6, "rms_norm_eps": 1e-6}
    module = DeepseekV4HyperConnection(SimpleNamespace(**config, hidden_size=512)).to(device)
    module.load_state_dict({name: given[key] for name, key in _TRANSFORMERS_NAMES.items()})
    x, streams, post, comb = (given[name].float() for name in STATE)
    for boundary in 1, 2, 3:
        streams = post.view(-1, 4, 1) * x[:, None] + comb.mT @ streams
        with torch.no_grad():
            post, comb, row = (result[0] for result in module(streams[None]))
        x = torch.rms_norm(row, row.shape[1:], given["norm_weight"].float(), 1e-6)
        made = ops.hyper_connection(**given)
        for got, want in zip(made, (streams, post[..., None], comb, x), strict=False):
            assert relative_error(got, want) < 2 * boundary * ROUNDING
        given |= dict(zip(STATE, (made.normed, *made[:3]), strict=True))


_TRANSFORMERS_NAMES = {"fn": "fn", "scale": "hc_scale", "base": "hc_base"}
_GROUPS = Activation(Quant.FP8_GROUP128)
FORMS = [
    *(replace(_GROUPS, rule=rule) for rule in Rule),
    *(replace(_GROUPS, rule=rule, ue8m0=True) for rule in Rule if rule != Rule.MULTIPLIER),
    *(replace(_GROUPS, layout=layout) for layout in (ScaleLayout.COLUMN, ScaleLayout.TMA)),
    replace(_GROUPS, layout=ScaleLayout.PACKED, ue8m0=True),
]
SWAPS = "fp8-group128:tma:ue8m0:swap_ab"


def assert_quantised_as_by_norm_quant(made, form, tokens):
    """Ones norm to their weight, so `norm_quant` quantises a row that is given as the weight."""
    ones = torch.ones_like(made.normed)
    for token in tokens:
        values, scales = ops.norm_quant(ones, made.normed[token], 0.0, form)
        assert made.scales.stride() == scales.stride()
        assert_same_bytes(made.quantised[token], values[token])
        assert_same_bytes(made.scales[token], scales[token])


@native
@pytest.mark.parametrize(
    ("form", "hidden", "tokens"),
    [
        *((form, 512, SMALL) for form in FORMS),
        *((SWAPS, 512, tokens) for tokens in (SMALL, LARGE)),
        (FORMS[-1], 7168, 2),
    ],
    ids=str,
)
def test_it_quantises_as_norm_quant_does(device, by_reference, form, hidden, tokens):
    given = inputs(device, tokens, hidden)
    given["norm_weight"][128:256] = 0
    made = ops.hyper_connection(**given, format=form)
    assert_quantised_as_by_norm_quant(made, form, [0, tokens - 1])
    with by_reference():
        reference = ops.hyper_connection(**given, format=form)
        assert_quantised_as_by_norm_quant(reference, form, [0, tokens - 1])
    assert relative_error(made.normed, reference.normed) < ROUNDING


@native
@each_projection
def test_out_may_be_the_residual_and_the_options_change_no_bit(device, by_reference, tokens):
    given = inputs(device, tokens)
    old = given["residual"].clone()
    plain = ops.hyper_connection(**given)
    assert_same_bytes(given["residual"], old)
    options = {"settled": True, "overlap_next": True, "format": "fp8-group128"}
    made = ops.hyper_connection(**given, **options, out=given["residual"])
    assert made.residual is given["residual"]
    assert_same_results(made[:4], plain[:4])
    with by_reference():
        apart = ops.hyper_connection(**given | {"residual": old})
        assert_same_results(ops.hyper_connection(**given | {"residual": old}, out=old), apart)


@native
@each_projection
def test_strided_tensors(device, tokens):
    given = inputs(device, tokens)
    plain = ops.hyper_connection(**given)
    given["post_mix"] = given["post_mix"][..., 0]
    for name in *STATE, "fn":
        given[name] = torch.cat([given[name] + 1, given[name]], -1).chunk(2, -1)[1]
    room = given["x"].new_full((5, tokens + 1, 520), 7)
    out = room[1:, :-1, 8:].transpose(0, 1)
    assert_same_results(ops.hyper_connection(**given, out=out), plain)
    out.fill_(7)
    assert (room == 7).all()


@native
@pytest.mark.parametrize(("tokens", "fewer"), [(7, 1), (LARGE + 3, LARGE)])
def test_a_token_keeps_its_bits_in_another_batch_and_its_nan_to_itself(
    device, by_reference, tokens, fewer
):
    given = inputs(device, tokens) | {"format": "fp8-group128"}
    given["x"][1, 300], given["res_mix"][2, 1, 3] = torch.nan, torch.inf
    made = ops.hyper_connection(**given)
    with by_reference():
        reference = ops.hyper_connection(**given)
    for got, want in zip(made, reference, strict=True):
        assert torch.equal(got.float().isnan(), want.float().isnan())
    assert made.normed.isnan().sum(1).tolist() == [0, 512, 512] + [0] * (tokens - 3)
    alone = ops.hyper_connection(**of_tokens(given, slice(-fewer, None)))
    assert_same_results(alone, [result[-fewer:] for result in made])


@native
def test_no_tokens(device):
    made = ops.hyper_connection(**of_tokens(inputs(device, 1), slice(0)), format=SWAPS)
    shapes = [(0, 4, 512), (0, 4, 1), (0, 4, 4), (0, 512), (0, 512), (0, 4)]
    assert [result.shape for result in made] == shapes


@native
@pytest.mark.parametrize("in_place", [False, True])
def test_one_compiled_graph_serves_both_projections(device, in_place):
    def boundary(given):
        out = given["residual"] if in_place else None
        return tuple(ops.hyper_connection(**given, format="fp8-group128", out=out))

    def fresh(tokens):
        given = inputs(device, tokens)
        return given | {name: given[name].clone() for name in given if torch.is_tensor(given[name])}

    torch.compiler.reset()
    compiled = torch.compile(boundary, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in (5, "default"), (LARGE, "fail_on_recompile"):
        with torch.compiler.set_stance(stance):
            assert_same_results(compiled(fresh(tokens)), boundary(fresh(tokens)))


@pytest.mark.parametrize("device", ["emulated"], indirect=True)
def test_bad_input_is_named(device):
    given = inputs(device, 2)
    residual, fn = given["residual"], given["fn"]
    halves = {name: given[name].half() for name in ("x", "residual", "norm_weight")}
    two_streams = {
        "residual": residual[:, :2],
        "post_mix": given["post_mix"][:, :2],
        "res_mix": given["res_mix"][:, :2, :2],
        "fn": fn[:8, :1024],
        "hc_base": given["hc_base"][:8],
    }
    for message, change in {
        r"residual: expected shape \[2, streams, 512\]": {"residual": residual[:1]},
        "residual: expected streams that are not empty": {"residual": residual[:, :0]},
        "post_mix: expected dtype torch.float32": {"post_mix": given["post_mix"].bfloat16()},
        "post_mix: expected rows aligned": {"post_mix": given["res_mix"][..., :1]},
        "res_mix: expected stride 1": {"res_mix": given["res_mix"].mT},
        r"fn: expected shape \[24, 2048\]": {"fn": fn[:20]},
        r"hc_scale: expected shape \[3\]": {"hc_scale": given["hc_base"]},
        r"hc_base: expected shape \[24\]": {"hc_base": given["hc_scale"]},
        "norm_weight: expected dtype": {"norm_weight": given["norm_weight"].float()},
        "rms_eps: expected a number that is not negative": {"rms_eps": -1.0},
        "norm_eps: expected a number that is finite": {"norm_eps": float("nan")},
        "hc_eps: expected a number from": {"hc_eps": 0.0},
        "post_multiplier: expected a number that is finite": {"post_multiplier": float("inf")},
        "sinkhorn_iterations: expected 1 to": {"sinkhorn_iterations": 0},
        "format: expected none or fp8-group128, got fp8-token": {"format": "fp8-token"},
        "out: expected shape": {"out": residual[:, :3]},
        "out: expected rows that do not overlap": {"out": residual[:1].expand(2, -1, -1)},
        "x: expected a width that is a multiple of 128": inputs(device, 2, 64) | {"format": SWAPS},
        "needs a hidden size of 512, 4096, 7168, got 768": inputs(device, 2, 768),
        "needs bfloat16, got float16": halves,
        "needs 4 streams, got 2": two_streams,
    }.items():
        with pytest.raises(InputError, match=message):
            ops.hyper_connection(**given | change)


LAYER = Layer(0, 4096, "bfloat16", (), hyper=HyperConnections(streams=4, sinkhorn_iterations=20))


@pytest.mark.parametrize(
    ("change", "gpu", "backend", "reason"),
    [
        ({}, "sm90", Backend.NATIVE, f"batches of up to {limits.HOOK_TOKENS} tokens"),
        ({}, "sm100", Backend.NATIVE, "sm90 alone, not sm100"),
        ({}, "sm90", Backend.TRITON, "only the native kernels"),
        ({"hyper": None}, "sm90", Backend.NATIVE, "no hyper-connections"),
        ({"hyper": HyperConnections(2, 20)}, "sm90", Backend.NATIVE, "4 streams, got 2"),
        ({"hyper": HyperConnections(4, 0)}, "sm90", Backend.NATIVE, "an iteration or more"),
        ({"hidden_size": 5120}, "sm90", Backend.NATIVE, "got 5120"),
        ({"dtype": "float16"}, "sm90", Backend.NATIVE, "needs bfloat16"),
    ],
)
def test_the_guard_gives_its_reason(change, gpu, backend, reason):
    context = Context(GPUS[gpu], launch=None, kernels=None, backend=backend)
    verdict = HYPER_CONNECTION.guard(replace(LAYER, **change), context)
    assert reason in verdict.reason and verdict.enabled == reason.startswith("batches")


@native
def test_the_trial_agrees_with_the_reference(device, by_reference):
    tried = next(trial.every_kernel(GPUS["sm90"]))

    def run():
        scratch = Scratch(device, torch.bfloat16, torch.float8_e4m3fn)
        return tried.run(scratch, *tried.shapes[:2], FORMS[-1])

    with by_reference():
        wanted = run()
    errors = [relative_error(*pair) for pair in zip(run(), wanted, strict=True)]
    assert len(errors) == 5 and max(errors) < tried.tolerance


def test_the_benchmark_makes_its_inputs_once():
    planned = frozenset({HYPER_CONNECTION.name})
    work = SimpleNamespace(layer=LAYER, planned=planned, device=CPU, fp8=torch.float8_e4m3fn)
    given = Inputs(work, tokens=2)
    assert bench.timed(work) == ["hyper_connection"]
    assert bench.Ours(work).hyper_connection(given).normed.shape == (2, 4096)
    assert bench.arguments_of(given) is bench.arguments_of(given)


@pytest.mark.vllm
@on_gpu
@pytest.mark.parametrize("hidden", [4096, 7168])
@pytest.mark.parametrize("tokens", [1, 8, 32, 33, 64, 1000])
def test_it_is_as_precise_as_vllms_kernels(device, hidden, tokens):
    pytest.importorskip("tilelang")
    from vllm.model_executor.kernels.mhc.tilelang import mhc_fused_post_pre_tilelang

    given = inputs(device, tokens, hidden)
    tensors = (given[name] for name in (*STATE, "fn", "hc_scale", "hc_base"))
    norm = {"norm_weight": given["norm_weight"], "norm_eps": 1e-6}
    hosts = mhc_fused_post_pre_tilelang(*tensors, 1e-6, 1e-6, 1e-6, 2.0, 20, **norm)
    ours = check(given)[:4]
    wanted = in_float64(given, ours[0]), in_float64(given, hosts[0])
    for our, host, our_truth, host_truth in zip(ours, hosts, *wanted, strict=True):
        assert (our.shape, our.dtype, our.stride()) == (host.shape, host.dtype, host.stride())
        # Of two results that are both within a last bit or two, either may be the closer.
        floor = 2 * torch.finfo(torch.float32).eps
        assert relative_error(our, our_truth) <= relative_error(host, host_truth) + floor


@on_gpu
@pytest.mark.parametrize("hidden", limits.HIDDEN_SIZES)
@pytest.mark.parametrize("tokens", [1, 27, 64, 4099])
def test_a_chain_gives_the_same_bits_in_every_run_and_in_a_graph(device, hidden, tokens):
    """Under PDL, each boundary reads what the last has only just written."""
    given = inputs(device, tokens, hidden) | {"format": "fp8-group128:tma"}

    def chain(overlaps):
        state = {name: given[name].clone() for name in STATE}
        for _ in range(6):
            options = {"out": state["residual"], "settled": overlaps, "overlap_next": overlaps}
            made = ops.hyper_connection(**given | state, **options)
            state = dict(zip(STATE, (made.normed, *made[:3]), strict=True))
            if not overlaps:
                torch.cuda.synchronize()
        return made

    check(given)
    chain(overlaps=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = chain(overlaps=True)
    for _ in range(10):
        given["x"].normal_()
        graph.replay()
        assert_same_results(replayed, chain(overlaps=False))
