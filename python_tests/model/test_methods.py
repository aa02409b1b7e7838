"""Each format's schemes, and its rules for which layers they cover."""

import pytest

from configs import (
    A_PARTS,
    auto_round,
    compressed,
    explained,
    first,
    fp8,
    llama,
    model,
    modelopt,
    modelopt_file,
    names,
    quants,
    quark,
    rotated,
    wrapped,
)
from mlafuse.errors import InputError
from mlafuse.model.layer import PLAIN_GEMM

GROUP, TOKEN, STATIC, NONE = "fp8-group128", "fp8-token", "fp8-static", "none"
HOSTS = ("vllm", "sglang")


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize(
    ("quantization", "quant"),
    [
        (None, NONE),
        (fp8(), GROUP),
        (fp8(scale_fmt="ue8m0"), GROUP),
        (fp8(block=64), "fp8-group64"),
        (fp8(block=32, scale_fmt="ue8m0"), "mxfp8"),
        (fp8(block=256), "other"),
        (fp8("static", None), STATIC),
        (fp8("dynamic", None), TOKEN),
        (fp8() | {"quant_method": "FP8"}, GROUP),
        ({"quant_method": "w4afp8"}, GROUP),
        (compressed("token"), TOKEN),
        (compressed("tensor"), TOKEN),
        (compressed(("token", "LINEAR")), TOKEN),
        (compressed("channel-static"), STATIC),
        (compressed("block") | {"quant_method": "Compressed_Tensors"}, GROUP),
        (compressed("weight-only"), NONE),
        (compressed("int8"), "other"),
        (compressed("nvfp4"), "nvfp4"),
        (quark("mxfp4"), "mxfp4"),
        (quark("token"), TOKEN),
        (quark("static"), STATIC),
        (quark("block"), GROUP),
        (quark("weight-only"), NONE),
        (modelopt("fp8"), STATIC),
        (modelopt("FP8_PER_CHANNEL_PER_TOKEN"), TOKEN),
        (modelopt("NVFP4"), "nvfp4"),
        (modelopt("NVFP4", config_groups={"group_0": {"input_activations": None}}), NONE),
        (modelopt("W4A16_NVFP4"), NONE),
        (modelopt("W8A16_FP8"), NONE),
        (auto_round(), "other"),
        ({"quant_method": "AWQ"}, NONE),
        ({"quant_method": "gptq"}, NONE),
        ({"quant_method": "tomorrow"}, "other"),
    ],
)
def test_a_format_gives_both_projections_its_input(quantization, quant, host):
    layer, _ = first(model(quantization), host=host)
    assert (layer.inputs[0].quant, layer.mla.q_b_proj.quant) == (quant, quant)


@pytest.mark.parametrize(
    ("quantization", "plain", "warns"),
    [
        (fp8(ignored_layers=names(2, *A_PARTS)), {2}, False),
        (fp8(modules_to_not_convert=names(2, "fused_qkv_a_proj")), {2}, False),
        (fp8(modules_to_not_convert=names(2, "q_a_layernorm", "q_b_proj")), set(), False),
        (fp8(modules_to_not_convert=["model.layers.1"]), {1}, True),
        (compressed("token", ignore=[r"re:model\.layers\.[13]\.self_attn"]), {1, 3}, False),
        (compressed("token", ignore=["re:self_attn"]), set(), False),
        (compressed("token", ignore=["*self_attn*"]), set(), False),
        (compressed("token", ignore=["re:lm_head|.*layers.4.self"]), {4}, False),
        (quark("token", [r"re:.*layers\.5\..*"]), {5}, False),
        (quark("token", ["*.layers.1?.*"]), {10, 11}, True),
        (modelopt("FP8", ["model.layers.1.self_attn*"]), {1}, False),
        (modelopt("FP8", ["layers.1"]), {1, 10, 11}, False),
        (modelopt("FP8", [f"*.2.*.{part}" for part in A_PARTS]), {2}, False),
    ],
)
def test_ignore_lists_in_vllm(quantization, plain, warns):
    config = model(quantization, num_hidden_layers=12)
    assert {index for index, each in enumerate(quants(config)) if each == NONE} == plain
    assert any("does not apply" in note for note in explained(config).notes) == warns


def test_sglang_reads_entries_its_own_way():
    assert explained(model(fp8(ignored_layers=["layers.1.self_attn"])), host="sglang").notes == ()
    suffixes = model(compressed("token", ignore=A_PARTS))
    assert set(quants(suffixes, host="sglang")) == {NONE}
    assert set(quants(suffixes)) == {TOKEN}
    one_layer = model(modelopt("FP8", names(1, *A_PARTS)))
    assert set(quants(one_layer, host="sglang")) == {NONE}
    assert quants(one_layer).count(NONE) == 1


LAYER_1 = names(1, *A_PARTS)
MXFP8 = {"quant_method": "mxfp8"}
NVFP4_EXPERTS = {"model.layers.1.mlp.experts": "NVFP4"}
BLOCK_SCALES = modelopt(
    "MIXED_PRECISION", layers=dict.fromkeys(LAYER_1, "FP8_BLOCK_SCALES") | NVFP4_EXPERTS
)
ROTATED = compressed("token", transform_config=rotated("re:.*layers.1.*a_proj"))


@pytest.mark.parametrize(
    ("host", "quantization", "second", "said"),
    [
        ("vllm", MXFP8 | {"ignored_layers": LAYER_1}, NONE, None),
        ("vllm", MXFP8 | {"modules_to_not_convert": LAYER_1}, NONE, "does not apply the entry"),
        ("sglang", MXFP8 | {"modules_to_not_convert": LAYER_1}, NONE, None),
        ("vllm", modelopt("MXFP8", ["model.layers.1.self_attn*"]), NONE, None),
        ("sglang", modelopt("MXFP8", ["model.layers.1.self_attn*"]), NONE, "does not apply"),
        ("sglang", modelopt("FP8", names(0, *A_PARTS)), NONE, "extends another layer's entry"),
        ("sglang", modelopt("FP8", A_PARTS), NONE, None),
        ("vllm", {"quant_method": "w4afp8", "ignored_layers": LAYER_1}, NONE, None),
        ("sglang", {"quant_method": "w4afp8", "ignored_layers": LAYER_1}, NONE, "does not apply"),
        ("vllm", BLOCK_SCALES, NONE, "has no linear layer for the algorithm"),
        ("sglang", BLOCK_SCALES, GROUP, None),
        ("sglang", modelopt("MIXED_PRECISION"), GROUP, None),
        ("sglang", modelopt("MIXED_PRECISION", layers={"lm_head": "FP8"}), GROUP, "expects block"),
        ("vllm", auto_round([r"1\.self_attn"]), NONE, None),
        ("sglang", auto_round([r"1\.self_attn"]), NONE, "does not apply a partial name"),
        ("sglang", auto_round([r".*1\.self_attn.*"]), NONE, None),
        ("sglang", auto_round(LAYER_1), NONE, None),
        ("vllm", ROTATED, TOKEN, None),
        ("sglang", ROTATED, TOKEN, "applies no transform"),
    ],
)
def test_a_host_that_will_build_other_layers_gets_a_note(host, quantization, second, said):
    found = explained(model(quantization), host=host)
    notes = [note for note in found.notes if "other layers than the checkpoint holds" in note]
    assert found.plan.layers[1].layer.inputs[0].quant == second
    assert [said in note for note in notes] == ([True] if said else [])


@pytest.mark.parametrize(
    ("location", "off"),
    [
        ("input", {"q_norm_quant", "projections"}),
        ("output", {"projections"}),
        ("weight_input", set()),
    ],
)
def test_a_transform_that_runs_in_vllm_keeps_the_steps_beside_it(location, off):
    wide = {"hidden_size": 7168, "q_lora_rank": 1536}
    plain, transformed = (
        explained(model(compressed("token", transform_config=config), **wide)).verdict.fusions
        for config in (None, rotated("re:.*q_b_proj", location))
    )
    assert set(plain) - set(transformed) == off


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize(
    ("quantization", "plain"),
    [
        (auto_round(LAYER_1), {1}),
        (auto_round([r"layers\.[23]\.self_attn"]), {2, 3}),
        (auto_round(block_name_to_quantize="model.layers.0,model.layers.1"), {2, 3, 4, 5}),
        ({"quant_method": "awq", "modules_to_not_convert": ["ers.4.self"]}, {4}),
        ({"quant_method": "gptq", "dynamic": {r"+:.*\.0\.": {}, r"-:.*\.[01]\.self": {}}}, {1}),
    ],
)
def test_which_layers_a_weight_only_format_leaves_in_16_bits(quantization, plain, host):
    layers = (it.layer for it in explained(model(quantization), host=host).plan.layers)
    assert {layer.index for layer in layers if layer.inputs[0].gemm == PLAIN_GEMM} == plain


@pytest.mark.parametrize(
    ("quantization", "flag", "quant"),
    [
        (None, "w8a8_int8", "other"),
        (compressed("int8"), "w8a8_int8", "other"),
        (compressed("token"), "w8a8_fp8", TOKEN),
        (fp8(), "nvfp4_online", GROUP),
        (auto_round(), "auto-round", "other"),
        (None, "unquant", NONE),
    ],
)
def test_sglang_s_flag_may_name_or_replace_the_format(quantization, flag, quant):
    assert set(quants(model(quantization), host="sglang", quantization=flag)) == {quant}


def test_a_named_target_beats_the_class_wherever_it_is_listed():
    config = model(
        compressed("block", ("token", r"re:.*\.2\.self_attn"), ("static", *names(4, *A_PARTS)))
    )
    assert quants(config) == [GROUP, GROUP, TOKEN, GROUP, STATIC, GROUP]


def test_a_layer_that_no_group_targets_is_not_quantised():
    assert set(quants(model(compressed(("token", "re:.*mlp.*"))))) == {NONE}


def test_quark_takes_exclusions_then_the_first_override():
    overrides = {"*.1.self_attn*": "static", "*self_attn*": "token", "*.2.*": "block"}
    config = model(quark("mxfp4", names(0, *A_PARTS), overrides))
    assert quants(config) == [NONE, STATIC, TOKEN, TOKEN, TOKEN, TOKEN]


def test_mixed_precision_quantises_only_what_it_lists():
    layers = dict.fromkeys(names(1, *A_PARTS), "FP8") | dict.fromkeys(names(2, *A_PARTS), "NVFP4")
    listed = modelopt("MIXED_PRECISION", layers=layers)
    beside = modelopt_file("MIXED_PRECISION", quantized_layers=listed["quantized_layers"])
    expected = [NONE, STATIC, "nvfp4", NONE, NONE, NONE]
    assert quants(model(listed)) == expected
    assert quants(model(), beside=beside) == expected
    assert quants(model(modelopt("MIXED_PRECISION")), beside=beside) == expected


@pytest.mark.parametrize(
    "quantization",
    [
        compressed("block", ("token", "re:.*q_a_proj")),
        quark("mxfp4", overrides={"*.q_a_proj": "token"}),
        modelopt("MIXED_PRECISION", layers=dict.fromkeys(names(0, "q_a_proj"), "FP8")),
    ],
)
def test_parts_with_different_schemes_are_an_error(quantization):
    with pytest.raises(InputError, match="q_a_proj and kv_a_proj_with_mqa are quantised diff"):
        explained(model(quantization))


@pytest.mark.parametrize("prefix", ["language_model.model", "language_model", "model"])
def test_a_wrapper_s_layers_go_by_each_prefix(prefix):
    config = wrapped(modelopt("FP8", [f"{prefix}.layers.1.self_attn*"]))
    assert quants(config) == [STATIC, NONE, STATIC, STATIC, STATIC, STATIC]


def test_a_wrapper_may_keep_its_quantisation_in_text_config():
    assert set(quants(wrapped(quantization_config=fp8()))) == {GROUP}


def test_draft_layers_come_last_and_have_their_own_names():
    config = model(modelopt("FP8", ["model.layers.7*"]), num_nextn_predict_layers=2)
    layers = explained(config).as_json()["layers"]
    found = [(each["index"], each["draft"], each["input_quant"]) for each in layers[5:]]
    assert found == [(5, False, STATIC), (6, True, STATIC), (7, True, NONE)]


def test_hybrid_layer_lists_count_from_one():
    hybrid = {"kda_layers": [1, 2, 4, 5], "full_attn_layers": [3, 6]}
    config = model(architectures=["KimiLinearForCausalLM"], linear_attn_config=hybrid)
    assert [each["index"] for each in explained(config).as_json()["layers"] if each["mla"]] == [
        2,
        5,
    ]


def test_a_model_without_mla_has_its_input_norm_fused_only_when_compiled():
    layer, verdict = first(llama(fp8("static", None)))
    assert (layer.mla, layer.inputs[0].name, verdict.enabled) == (None, "qkv_proj", True)
    assert not first(llama(fp8("static", None)), enforce_eager=True)[1].enabled


@pytest.mark.parametrize(
    ("quantization", "has_fp8_experts"),
    [
        (fp8(), True),
        (fp8(expert_dtype="fp4"), False),
        (compressed("token", ignore=["re:.*self_attn"]), True),
        (compressed("token", ignore=["re:.*experts"]), False),
        (quark("mxfp4", overrides={"*self_attn*": "token"}), False),
        (quark("mxfp4", overrides={"*experts*": "token"}), True),
        (modelopt("MIXED_PRECISION", layers={"model.layers.3.mlp.experts": "FP8"}), True),
        (modelopt("NVFP4"), False),
        (None, False),
    ],
)
def test_experts_resolve_apart_from_attention(quantization, has_fp8_experts):
    assert (explained(model(quantization)).plan.moe is not None) == has_fp8_experts
