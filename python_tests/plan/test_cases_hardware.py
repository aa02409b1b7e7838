"""Fusions that a GPU, or the host's build for it, cannot take."""

import pytest

from configs import compressed, explained, first, fp8, model, modelopt, quark, write
from mlafuse.explain import explain
from mlafuse.formats import Activation, Quant
from mlafuse.fusions import Fusion
from mlafuse.hardware import by_architecture, by_name
from mlafuse.hosts.vllm.rules.launch import FUSIONS
from mlafuse.plan import Kernels, Launch, decide
from mlafuse.plan.facts import Pattern
from mlafuse.settings import Backend, Settings


def test_rocm_without_aiter_has_no_group_pattern_and_says_why():
    plan = explained(model(fp8()), "MI300X").plan
    assert not plan.patterns[Pattern.GROUP].enabled
    assert "no group quant op on gfx942" in plan.patterns[Pattern.GROUP].reason
    assert plan.layers[0].fusions[Fusion.INPUT_NORM_QUANT].enabled  # by a hook
    assert plan.patterns[Pattern.TOKEN].enabled
    assert plan.layers[0].fusions[Fusion.ROPE_STORE].enabled


@pytest.mark.parametrize("host", ["vllm", "sglang"])
@pytest.mark.parametrize(
    "quantization", [fp8(), fp8("static", None), compressed("token"), modelopt("FP8")]
)
def test_fp8_on_a100_keeps_16_bit_input(quantization, host):
    plan = explained(model(quantization), "A100", host=host).plan
    layer = plan.layers[0]
    for projection in (layer.layer.inputs[0], layer.layer.mla.q_b_proj):
        assert projection.gemm.startswith(("Marlin", "Humming"))
        assert projection.accepts is None
    assert not any(decision.emits for decision in layer.fusions.values())
    assert not any(decision.enabled for decision in plan.patterns.values())


def test_an_fp8_cache_on_a100_is_not_written():
    explanation = explained(model(fp8()), "A100", kv_cache_dtype="fp8")
    assert not explanation.plan.layers[0].fusions[Fusion.ROPE_STORE].enabled
    assert "will not start" in explanation.notes[0]


def test_capabilities_80_and_89_differ_only_where_fp8_is_needed():
    ampere, ada = (explained(model(compressed("token")), gpu).plan for gpu in ("sm80", "sm89"))
    fusions = [plan.layers[0].fusions for plan in (ampere, ada)]
    assert [decisions[Fusion.INPUT_NORM_QUANT].enabled for decisions in fusions] == [False, True]
    assert [decisions[Fusion.ROPE_STORE].enabled for decisions in fusions] == [True, True]
    assert (ampere.moe.selected, ada.moe.selected) == ("marlin", "triton")


def test_capabilities_100_and_103_each_need_their_own_build():
    given = {"kernels": Kernels(architectures=frozenset({"sm100"}), triton_failure="none")}
    assert first(model(fp8()), "B200", given=given)[1].enabled
    assert "not sm103" in first(model(fp8()), "B300", given=given)[1].reason
    assert first(model(fp8()), "B300")[1].enabled


@pytest.mark.parametrize(
    ("asked", "kernels", "backend"),
    [
        ("auto", Kernels(), "native"),
        ("auto", Kernels(architectures=frozenset({"sm100"})), "triton"),
        ("auto", Kernels(failure="no nvcc"), "triton"),
        ("auto", Kernels(failure="no nvcc", triton_failure="no Triton"), None),
        ("native", Kernels(failure="no nvcc"), None),
        ("triton", Kernels(), "triton"),
        ("triton", Kernels(triton_failure="no Triton"), None),
    ],
)
def test_auto_means_native_and_then_triton(asked, kernels, backend):
    layer, settings = first(model(fp8()), "H100")[0], Settings(backend=Backend(asked))
    plan = decide([layer], by_name("H100"), Launch("vllm", FUSIONS), settings, kernels)
    assert (plan.backend, plan.fuses_anything) == (backend, bool(backend))
    if not backend:
        reasons = "; ".join(filter(None, [kernels.failure, kernels.triton_failure]))
        assert plan.layers[0].fusions[Fusion.ROPE_STORE].reason == reasons


@pytest.mark.parametrize(("gpu", "allowed"), [("gfx942", False), ("gfx950", True)])
def test_mxfp4_has_its_own_gate(gpu, allowed):
    plan = explained(model(quark("mxfp4")), gpu).plan
    verdict = plan.layers[0].fusions[Fusion.INPUT_NORM_QUANT]
    assert verdict.emits == (Activation(Quant.MXFP4) if allowed else None)
    assert plan.patterns[Pattern.MXFP4].enabled == allowed
    assert allowed or "no GEMM for mxfp4" in verdict.reason


@pytest.mark.parametrize("quant", ["nvfp4", "mxfp8"])
@pytest.mark.parametrize(
    ("gpu", "backend", "reason"),
    [
        ("B200", "auto", "which takes {}:swizzled"),
        ("sm120", "auto", "which takes {}:swizzled"),
        ("B200", "flashinfer_trtllm", "takes no ready {} input"),
        ("H100", "auto", "sm90 has no GEMM for {} input"),
    ],
)
def test_blackwells_formats(quant, gpu, backend, reason):
    _, verdict = first(model(modelopt(quant.upper())), gpu, linear_backend=backend)
    assert verdict.reason.endswith(reason.format(quant))
    assert verdict.enabled == reason.startswith("which")


def test_an_unknown_gpu_gets_no_native_kernel(tmp_path):
    plan = explain(write(tmp_path, model()), by_architecture("sm130")).plan
    assert not plan.fuses_anything
    assert "sm130 is not a GPU" in plan.layers[0].fusions[Fusion.ROPE_STORE].reason
