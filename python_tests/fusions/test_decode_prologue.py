"""`decode_prologue`'s kernels. They exist for sm90 alone, and are emulated with waves of 32."""

from unittest.mock import patch

import pytest
import torch

import layers
from devices import native, on_gpu
from distorting import launch_now
from layers import DEEPSEEK, FP8, GLM_5, GLM_FLASH, LATENT, ROPE
from mlafuse import ops
from mlafuse.errors import InputError
from mlafuse.formats import Activation, CacheLayout, Ownership, Quant
from mlafuse.fusions.norm_quant.call import NormQuant
from mlafuse.fusions.norm_quant.op import OP as NORM_QUANT
from mlafuse.fusions.projections import op, reference
from mlafuse.fusions.projections.call import Stage
from mlafuse.runtime import backends, library, registry
from mlafuse.runtime.readback import empty_cache
from tensors import assert_last_bit_only, assert_same_bytes, random

BLOCK, TOKEN, PLAIN = "fp8-group128", "fp8-token", "none"


@pytest.fixture
def device(device):
    if device.type == "cuda" and library.gpu_of(device).architecture != "sm90":
        pytest.skip("the GPU is not sm90")
    return device


def inputs(device, widths=GLM_FLASH, heads=2, forms=(BLOCK, BLOCK), tokens=3, entry="residual"):
    """Rows have gaps between them, and groups differ in size."""
    sizes = torch.randn(tokens, widths.hidden // 128, device=device).exp()
    x, residual = (random(device, tokens, widths.hidden + 8)[:, 8:] for _ in "ab")
    x *= sizes.repeat_interleave(128, 1)
    given = layers.layer(widths, heads, forms, device) | {
        "x": x,
        "residual": residual if entry == "residual" else None,
        "positions": torch.randint(layers.POSITIONS, (tokens,), device=device),
        "slots": torch.randperm(2 * tokens, device=device)[:tokens] - 1,
        "layout": "fp8",
        "scale": torch.tensor(0.07, device=device),
        "query_scale": torch.tensor(0.05, device=device),
    }
    return given | ({"input_norm": None} if entry == "normed" else {})


def outputs(given):
    """Zeros, with one row more than is asked for."""
    x, heads, layout = given["x"], len(given["w_uk"]), CacheLayout(given["layout"])
    tokens, query_dtype = len(x), x.dtype if given["query_scale"] is None else FP8
    return {
        "cache": empty_cache(layout, tokens + 1, 2, LATENT, ROPE, x.dtype, FP8).to(x.device),
        "latent_out": x.new_zeros(tokens + 1, LATENT),
        "rope_out": x.new_zeros(tokens + 1, ROPE),
        "q_latent_out": x.new_zeros(tokens + 1, len(given["q_norm"][0])),
        "decode_query": x.new_zeros(tokens + 1, heads, LATENT + ROPE, dtype=query_dtype),
    } | ({"normed_out": x.new_zeros(tokens + 1, x.shape[1])} if given["input_norm"] else {})


def run(given, decodes=None, op=ops.decode_prologue):
    whole, tokens = outputs(given), len(given["x"])
    sizes = {"cache": None, "decode_query": tokens if decodes is None else decodes}
    got = {name: output[: sizes.get(name, tokens)] for name, output in whole.items()}
    if given["residual"] is not None:
        got["residual"] = given["residual"].clone()
    op(**given | got)
    for name, output in whole.items():
        assert not output[len(got[name]) :].view(torch.uint8).any(), name
    return got


def assert_close(got, want):
    """Sums in another order round a few values the other way. A wrong quantiser is 2% off."""
    limit = 0.008 if got.dtype == FP8 else 0.002
    got, want = got.float().flatten(1), want.float().flatten(1)
    errors = (got - want).norm(dim=1) / want.norm(dim=1)
    assert float(errors.max()) <= limit


def check(given, by_reference, decodes=None):
    """A last bit can move an FP8 value by 6%, so each projection is given the kernel's input."""
    got = run(given, decodes)
    options = ("layout", "scale", "ue8m0", "fast_math", "ownership")
    with by_reference():
        if given["input_norm"]:
            want = run(given, decodes)
            assert_last_bit_only(got["normed_out"], want["normed_out"])
            if "residual" in got:
                assert_same_bytes(got["residual"], want["residual"])
        normed = {"x": got.get("normed_out", given["x"]), "input_norm": None, "residual": None}
        want = run(given | normed, decodes)
        for name in ("q_latent_out", "latent_out"):
            assert_close(got[name], want[name])
        # One last bit is a large share of a row of 64, so these rows are taken together.
        assert_close(got["rope_out"][None], want["rope_out"][None])

        weight, scale, form = given["q_b_proj"]
        stage = Stage(None, 0, None, Activation.parse(form).for_tokens(1), weight, scale)
        query = reference.project(got["q_latent_out"], stage).unflatten(1, (len(given["w_uk"]), -1))
        shared = ("positions", "cos_sin", "neox", "w_uk", "query_scale")
        ops.rope_store(
            *(query, got["latent_out"], got["rope_out"], *given["kv_norm"]),
            **{name: given[name] for name in shared if name in given},
            decode_query=want["decode_query"],
        )
        for part in (slice(LATENT), slice(LATENT, None)):
            assert_close(got["decode_query"][..., part], want["decode_query"][..., part])

        cache = outputs(given)["cache"]
        stored = {name: given[name] for name in options if name in given}
        ops.store_kv(cache, given["slots"], got["latent_out"], got["rope_out"], **stored)
        assert_same_bytes(got["cache"], cache)


@native
@pytest.mark.parametrize(
    ("widths", "heads", "form", "tokens", "entry"),
    [
        (DEEPSEEK, 2, BLOCK, 1, "residual"),
        (DEEPSEEK, 1, PLAIN, 14, "residual"),
        (GLM_5, 1, PLAIN, 3, "normed"),
        (GLM_FLASH, 2, TOKEN, 1, "normed"),
        (GLM_FLASH, 1, TOKEN, 11, "residual"),
        (GLM_FLASH, 2, PLAIN, 1, "residual"),
        (GLM_FLASH, 1, PLAIN, 16, "norm"),
        (GLM_FLASH, 1, BLOCK, 19, "residual"),  # the q projection is launched twice
        (GLM_FLASH, 1, PLAIN, 32, "normed"),
        (GLM_FLASH, 31, PLAIN, 2, "norm"),  # a cluster takes two heads or three
    ],
)
def test_each_kind_of_kernel(device, by_reference, widths, heads, form, tokens, entry):
    check(inputs(device, widths, heads, (form, form), tokens, entry), by_reference)


@on_gpu
@pytest.mark.parametrize(
    ("widths", "heads"),
    [
        *((DEEPSEEK, heads) for heads in (4, 16, 24, 32, 128)),
        *((GLM_5, heads) for heads in (4, 16, 64)),
        *((GLM_FLASH, heads) for heads in (5, 20)),
    ],
)
@pytest.mark.parametrize("form", [BLOCK, TOKEN, PLAIN])
@pytest.mark.parametrize("entry", ["residual", "normed"])
def test_real_shapes(device, by_reference, widths, heads, form, entry):
    for tokens in range(1, 33) if (widths, heads) == (DEEPSEEK, 16) else (1, 2, 7, 16, 27):
        check(inputs(device, widths, heads, (form, form), tokens, entry), by_reference)


@native
@pytest.mark.parametrize(
    "forms",
    [
        (f"{BLOCK}:tma:ue8m0:swap_ab", f"{BLOCK}:packed:ue8m0"),
        (f"{BLOCK}:fast_group", f"{TOKEN}:fast_token"),
        (PLAIN, f"{BLOCK}:floored"),
        (f"{TOKEN}:reciprocal", PLAIN),
    ],
)
def test_rules_and_mixed_weights(device, by_reference, forms):
    """The fast rules' reciprocal is the GPU's own, so `norm_quant` quantises for the reference."""
    given, kernels = inputs(device, forms=forms), backends.for_op("norm_quant", device)

    def quantise(x, group, quantiser):
        form = Activation(Quant(TOKEN if group == x.shape[1] else BLOCK))
        values = torch.empty_like(x, dtype=FP8, memory_format=torch.contiguous_format)
        scales, ones = torch.empty(len(x), x.shape[1] // group, device=device), x.new_ones(x.shape)
        for i, row in enumerate(x):  # ones norm to their weight
            written = values[i : i + 1], scales[i : i + 1]
            call = NormQuant(ones[:1], row, 0, form, quantiser, *[None] * 3, *written)
            launch_now(kernels.prepare(NORM_QUANT, call, device))
        return values, scales

    with patch("mlafuse.runtime.reference.quantise", quantise):
        check(given, by_reference)


@native
@pytest.mark.parametrize(
    ("layout", "tokens", "decodes"), [("16-bit", 10, 9), ("fp8_ds_mla", 19, 18), ("16-bit", 18, 3)]
)
def test_as_sglang_keeps_things(device, by_reference, layout, tokens, decodes):
    given = inputs(device, heads=1, tokens=tokens)
    weight, scale, form = given["a_proj"]
    given |= {
        "a_proj": (weight, scale.T.contiguous().T, form),
        "w_uk": given["w_uk"].mT.contiguous().mT,
        "cos_sin": given["cos_sin"].float(),
        "positions": given["positions"].int(),
        "slots": given["slots"][:decodes].int(),
        "neox": True,
        "layout": layout,
        "query_scale": None,
        "ownership": Ownership(1, 2, 1),
    }
    check(given, by_reference, decodes=decodes)


@native
def test_exact_sums_give_the_same_bytes(device, by_reference):
    """Small integers and scales that are powers of two. The first token is all zeros."""
    given = inputs(device, entry="normed") | {"cos_sin": None}
    given["x"] = torch.randint_like(given["x"], -20, 21)
    given["x"][0] = 0
    weight, scale, _ = given["a_proj"]
    weight = torch.randint(-3, 4, weight.shape, device=device).to(FP8)
    given["a_proj"] = weight, torch.randint_like(scale, 3).exp2(), f"{BLOCK}:ue8m0"
    got = run(given)
    with by_reference():
        assert_same_bytes(got["rope_out"], run(given)["rope_out"])
    assert not got["decode_query"][0].float().any()


@native
@pytest.mark.parametrize("form", [BLOCK, PLAIN])
def test_a_token_does_not_depend_on_its_batch(device, form):
    """Not even on one of padding, which may hold anything."""
    given = inputs(device, forms=(form, form), tokens=9)
    given["x"][1:] = torch.nan
    given["positions"][1:] = 1 << 40
    rows = ("x", "residual", "positions", "slots")
    together, alone = run(given), run(given | {name: given[name][:1] for name in rows})
    for name in alone.keys() - {"cache"}:
        assert_same_bytes(together[name][:1], alone[name])


@native
def test_a_repeated_call_takes_its_own_tensors(device, by_reference):
    run(inputs(device))
    given = inputs(device)
    with patch.object(op, "check_rope_store", side_effect=AssertionError):
        got = run(given)
    registry.forget()
    for name, want in run(given).items():
        assert_same_bytes(got[name], want)


@native
def test_no_tokens_and_no_cache(device):
    run(inputs(device, tokens=0))
    given = inputs(device, tokens=1)
    want, query = run(given), outputs(given)["decode_query"][:1]
    ops.decode_prologue(**given | {"slots": None}, decode_query=query)
    assert_same_bytes(query, want["decode_query"])


@native
def test_under_torch_compile(device):
    torch.compiler.reset()
    given = inputs(device)
    got = run(given, op=torch.compile(ops.decode_prologue, fullgraph=True))
    for name, want in run(given).items():
        assert_same_bytes(got[name], want)


@on_gpu
@pytest.mark.parametrize("tokens", [1, 16, 32])
def test_graphs_on_two_streams_give_the_same_bytes_every_time(device, tokens):
    """Each replay's weights are written by the kernel just before the op."""
    jobs = []
    for heads in (16, 64):
        given = inputs(device, DEEPSEEK, heads, tokens=tokens)
        want, weight = run(given), given["a_proj"][0].view(torch.uint8)
        source, graph = weight.clone(), torch.cuda.CUDAGraph()
        got = {name: torch.zeros_like(output) for name, output in want.items()}
        with torch.cuda.graph(graph):
            got["residual"].copy_(given["residual"])
            torch.bitwise_or(source, 0, out=weight)
            ops.decode_prologue(**given | got)
            weight.zero_()
        jobs.append((torch.cuda.Stream(), graph, got, want, given, source))
    for _ in range(10):
        torch.cuda.synchronize()
        for stream, graph, *_ in jobs * 20:
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        for _, _, got, want, *_ in jobs:
            for name in want:
                assert_same_bytes(got[name], want[name])


def test_the_reference_is_the_layer():
    """Against plain float64 arithmetic, which FP8 inputs miss by a few per cent."""
    given = inputs("cpu") | {"cos_sin": None, "query_scale": None}

    def norm(x, name):
        return torch.rms_norm(x, x.shape[1:], given[name][0].double(), given[name][1])

    def project(x, name):
        weight, scale, _ = given[name]
        blocks = torch.kron(scale, torch.ones(128, 128))[: len(weight)]
        return x @ (weight.double() * blocks).T

    total = given["x"].double() + given["residual"].double()
    q_latent, latent, rope = project(norm(total, "input_norm"), "a_proj").split([768, 512, 64], 1)
    query = project(norm(q_latent, "q_norm"), "q_b_proj").unflatten(1, (2, -1))
    absorbed = torch.einsum("thn,hnl->thl", query[..., :-ROPE], given["w_uk"].double())
    wanted = {
        "residual": total,
        "latent_out": norm(latent, "kv_norm"),
        "rope_out": rope,
        "decode_query": torch.cat([absorbed, query[..., -ROPE:]], -1),
    }
    got = run(given)
    for name, want in wanted.items():
        assert (got[name] - want).norm() < 0.05 * want.norm(), name


def _part(name, index, change):
    def spoil(given):
        parts = list(given[name])
        parts[index] = change(parts[index])
        return {name: tuple(parts)}

    return spoil


@pytest.mark.parametrize("device", ["emulated"], indirect=True)
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda given: {"x": given["x"].float()}, "x: expected dtype"),
        (lambda given: {"input_norm": None}, "input_norm: expected a norm"),
        (lambda given: {"residual": given["residual"][:1]}, "residual: expected shape"),
        (lambda given: {"w_uk": given["w_uk"][:1]}, "q_b_proj: expected shape"),
        (lambda given: {"query_scale": None}, "query_scale: expected a tensor"),
        (lambda given: {"decode_query": given["x"]}, "decode_query: expected shape"),
        (lambda given: {"normed_out": given["x"][:, :8]}, "normed_out: expected shape"),
        (_part("a_proj", 0, lambda weight: weight.T), "a_proj: expected shape"),
        (_part("a_proj", 0, lambda weight: weight.T.contiguous().T), "a_proj: expected stride 1"),
        (_part("a_proj", 0, lambda weight: weight.view(torch.float8_e4m3fnuz)), "a_proj: .* dtype"),
        (_part("a_proj", 1, lambda scale: scale[1:]), "a_proj's scales: expected shape"),
        (_part("a_proj", 1, lambda scale: None), "a_proj: expected scales"),
        (_part("a_proj", 2, lambda form: "fp8-group64"), "a_proj: expected a format"),
        (_part("q_b_proj", 1, lambda scale: scale.int()), "q_b_proj's scales: expected dtype"),
        (_part("q_b_proj", 2, lambda form: TOKEN), "q_b_proj's scales: expected shape"),
        (_part("q_b_proj", 2, lambda form: PLAIN), "q_b_proj: expected dtype"),
        (_part("q_norm", 1, lambda eps: -1.0), "q_norm: expected an epsilon"),
        (_part("kv_norm", 0, lambda gain: gain[:8]), "kv_norm: expected shape"),
        (_part("input_norm", 0, lambda gain: gain.repeat(2)[1:2049]), "input_norm: .* aligned"),
    ],
)
def test_bad_input_is_named_before_anything_is_written(device, spoil, message):
    given = inputs(device)
    written, before = (
        {name: output[:3] for name, output in outputs(given).items()},
        given["residual"],
    )
    given["residual"] = before.clone()
    with pytest.raises(InputError, match=message):
        ops.decode_prologue(**given | written | spoil(given))
    assert_same_bytes(given["residual"], before)
    assert not any(output.view(torch.uint8).any() for output in written.values())


@pytest.mark.parametrize("device", ["emulated"], indirect=True)
def test_what_has_no_kernel_is_refused(device):
    with pytest.raises(InputError, match="at most 32 tokens"):
        run(inputs(device, tokens=33))
    with pytest.raises(InputError, match=r"got \(1024, 768, 512, 192, 64\)"):
        run(inputs(device, GLM_FLASH._replace(hidden=1024)))
