"""The norm emits what the layer that reads it takes, whatever the rest of the model does."""

from dataclasses import replace

import pytest

from configs import (
    A_PARTS,
    compressed,
    explained,
    first,
    fp8,
    model,
    modelopt,
    names,
    quants,
    quark,
    wrapped,
)
from mlafuse.errors import InputError
from mlafuse.formats import Activation, Quant
from mlafuse.fusions import Fusion
from mlafuse.fusions.norm_quant.spec import shares_input
from mlafuse.hardware import by_name
from mlafuse.hosts.vllm.rules.launch import FUSIONS
from mlafuse.plan import Kernels, Launch, decide
from mlafuse.settings import Settings

each_format = pytest.mark.parametrize(
    "ignoring",
    [
        lambda ignore: fp8(ignored_layers=ignore),
        lambda ignore: compressed("token", ignore=ignore),
        lambda ignore: quark("token", ignore),
        lambda ignore: modelopt("FP8", ignore),
    ],
    ids=["fp8", "compressed-tensors", "quark", "modelopt"],
)


def test_global_mxfp4_with_attention_excluded_gets_16_bits():
    layer, verdict = first(wrapped(quark("mxfp4", ["re:.*self_attn.*"])), "MI355X")
    assert (layer.inputs[0].quant, verdict.emits) == (Quant.NONE, None)
    assert "16-bit" in verdict.reason


def test_global_mxfp4_with_attention_overridden_gets_one_scale_a_token():
    _, verdict = first(model(quark("mxfp4", overrides={"*self_attn*": "token"})), "MI355X")
    assert (verdict.emits.quant, verdict.emits.quant.group_size) == (Quant.FP8_TOKEN, None)


@pytest.mark.parametrize("block", [64, 128])
def test_block_fp8_is_refused_where_the_gemm_takes_only_per_token_input(block):
    layer, _ = first(model(fp8(block=block)), "MI300X")
    layer = replace(layer, inputs=(replace(layer.inputs[0], accepts=Activation(Quant.FP8_TOKEN)),))
    plan = decide([layer], by_name("MI300X"), Launch("vllm", FUSIONS), Settings(), Kernels())
    verdict = plan.layers[0].fusions[Fusion.INPUT_NORM_QUANT]
    assert not verdict.enabled
    assert "takes only fp8-token" in verdict.reason


def test_aiter_s_block_gemm_gets_no_quantised_input_in_vllm():
    layer, verdict = first(model(fp8()), "MI300X", aiter=True)
    assert (layer.inputs[0].gemm, verdict.enabled) == ("AiterFp8BlockLinearKernel", False)
    assert layer.inputs[0].accepts is None


@each_format
def test_ignoring_layer_3_leaves_layers_4_and_30_quantised(ignoring):
    found = quants(model(ignoring(names(3, *A_PARTS)), num_hidden_layers=40))
    assert [index for index, quant in enumerate(found) if quant == "none"] == [3]


@each_format
@pytest.mark.parametrize("host", ["vllm", "sglang"])
@pytest.mark.parametrize("part", A_PARTS)
def test_ignoring_only_one_part_names_both(ignoring, part, host):
    with pytest.raises(InputError, match=r"config\.json.*layers\.3") as raised:
        explained(model(ignoring(names(3, part))), host=host)
    assert all(f" {part} " in str(raised.value) for part in A_PARTS)


@each_format
def test_an_unquantised_second_reader_never_gets_quantised_input(ignoring):
    layer, verdict = first(model(ignoring(names(0, "kv_a_proj_with_mqa")), q_lora_rank=None))
    q_proj, kv_proj = layer.inputs
    assert (q_proj.name, q_proj.quant.is_fp8, kv_proj.quant) == ("q_proj", True, Quant.NONE)
    assert not shares_input(q_proj, kv_proj)
    assert not verdict.enabled or "kv_a_proj_with_mqa gets a 16-bit copy" in verdict.reason


@pytest.mark.parametrize("checkpoint", [None, quark("mxfp4", ["re:.*self_attn.*"])])
@pytest.mark.parametrize(
    ("name", "quant"),
    [("fp8", "fp8-token"), ("fp8_per_channel", "fp8-token"), ("fp8_per_block", "fp8-group128")],
)
def test_online_fp8_decides_for_unquantised_attention(checkpoint, name, quant):
    assert first(model(checkpoint), quantization=name)[1].emits.quant == quant


def test_online_fp8_leaves_a_quantised_projection_alone():
    config = model(fp8(ignored_layers=names(1, *A_PARTS)))
    found = quants(config, quantization="fp8_per_channel")
    assert found[:3] == ["fp8-group128", "fp8-token", "fp8-group128"]
