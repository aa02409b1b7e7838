"""Bad input exits 2 with the file, the field and the cause."""

import copy
import json
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from configs import (
    compressed,
    explained,
    fp8,
    llama,
    model,
    modelopt,
    modelopt_file,
    names,
    quark,
    wrapped,
    write,
)
from mlafuse.errors import InputError
from mlafuse.explain.table import render

GOOD = json.dumps(model(fp8()))
KIMI_LINEAR = {"architectures": ["KimiLinearForCausalLM"]}
ESCAPES = "\x1b[2J\x9b31m\x07\r\n\u202e\ud800"


def nested(levels):
    return f'{GOOD[:-1]}, "deep": {"[" * (levels - 1)}{"]" * (levels - 1)}}}'


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not valid JSON"),
        (GOOD[:150].encode(), "line 1 column"),
        (b'{"a": "\xff"}', "not valid JSON"),
        (b"[]", "expected an object"),
        (b"null", "expected an object"),
        (b'{"a": ' + b"9" * 9000 + b"}", "not valid JSON"),
        (nested(101).encode(), "nested more than 100"),
        (b"[" * 1_000_000, "nested more than 100"),
        (GOOD.ljust((16 << 20) + 1).encode(), "larger than 16 MiB"),
    ],
    ids=range(9),
)
def test_a_file_that_is_no_config(run, tmp_path, content, cause):
    (tmp_path / "config.json").write_bytes(content)
    status, out, error = run(tmp_path)
    assert (status, out) == (2, "")
    assert f"{tmp_path}/config.json: " in error
    assert cause in error


@pytest.mark.parametrize(
    "content",
    [
        GOOD.encode("utf-8-sig"),
        GOOD.encode("utf-16"),
        nested(100).encode(),
        GOOD.ljust(16 << 20).encode(),
    ],
    ids=["bom", "utf-16", "100 levels", "16 MiB"],
)
def test_an_odd_file_gives_the_same_plan(run, tmp_path, content):
    expected = run(write(tmp_path, json.loads(GOOD)))
    (tmp_path / "config.json").write_bytes(content)
    assert run(tmp_path) == expected
    assert expected[0] == 0


def test_a_path_that_holds_no_config(run, tmp_path):
    assert "absent: no such file" in run(tmp_path / "absent")[2]
    assert "config.json: No such file" in run(tmp_path)[2]
    os.mkfifo(tmp_path / "config.json")
    assert "not a regular file" in run(tmp_path)[2]


@pytest.mark.parametrize(
    ("config", "field"),
    [
        (model(num_hidden_layers=None), "num_hidden_layers"),
        (model(num_hidden_layers=10**9), "num_hidden_layers"),
        (model(hidden_size="1024"), "hidden_size"),
        (model(num_attention_heads=True), "num_attention_heads"),
        (model(q_lora_rank=-1), "q_lora_rank"),
        (model(q_lora_rank=None, index_topk=2048), "q_lora_rank"),
        (model(qk_head_dim=100), "qk_head_dim"),
        (wrapped(kv_lora_rank=None), "text_config.kv_lora_rank"),
        (
            model(**KIMI_LINEAR, linear_attn_config={"kda_layers": [1], "full_attn_layers": [1]}),
            "linear_attn_config",
        ),
        (model("fp8"), "quantization_config"),
        (model({"bits": 4}), "quantization_config.quant_method"),
        (model(fp8("static")), "quantization_config.activation_scheme"),
        (model(fp8(weight_block_size=[128])), "quantization_config.weight_block_size"),
        (model(fp8(block=-1)), "quantization_config.weight_block_size[0]"),
        (model(fp8(ignored_layers=["lm_head", 3])), "quantization_config.ignored_layers[1]"),
        (model(modelopt("MIXED_PRECISION")), "quantization_config.quantized_layers"),
        (model({"quant_method": "quark"}), "quantization_config.global_quant_config"),
    ],
)
def test_a_bad_field_is_named(run, tmp_path, config, field):
    status, _, error = run(write(tmp_path, config))
    assert status == 2
    assert f"config.json: {field}: " in error


def test_two_files_that_disagree(run, tmp_path):
    _, _, error = run(write(tmp_path, model(modelopt("FP8")), modelopt_file("NVFP4")))
    assert "hf_quant_config.json: quantization.quant_algo: expected FP8" in error


def test_an_unknown_gpu_or_setting(run, tmp_path, monkeypatch):
    write(tmp_path, model())
    assert run(tmp_path, gpu="H101")[0] == 2
    monkeypatch.setenv("MLAFUSE_DISABLE", "everything")
    assert "MLAFUSE_DISABLE: unknown value" in run(tmp_path)[2]


@pytest.mark.parametrize("flags", [(), ("--json",)])
@pytest.mark.parametrize(
    "config",
    [
        model(architectures=[f"Marker{ESCAPES}"]),
        model({"quant_method": f"marker{ESCAPES}"}),
        model(compressed("token", ignore=[f"re:(marker{ESCAPES}"])),
        model(compressed("token") | {"config_groups": {f"marker{ESCAPES}": 1}}),
    ],
)
def test_config_text_reaches_neither_the_terminal_nor_the_command(run, tmp_path, config, flags):
    _, out, error = run(write(tmp_path, config), *flags)
    lines = (out + error).split("\n")
    assert any("marker" in line.lower() for line in lines)
    assert all(line.isprintable() for line in lines)
    assert not any("marker" in line.lower() for line in lines if "vllm serve" in line)


def places(value):
    """Every container in `value` with each of its keys."""
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    return [place for key in keys for place in [(value, key), *places(value[key])]]


SAMPLES = [
    llama(fp8("static", None)),
    model(fp8(ignored_layers=["lm_head"], scale_fmt="ue8m0"), layer_types=[], moe_layer_freq=1),
    model(compressed("block", ("token", "re:.*attn"), kv_cache_scheme={"type": "float"})),
    wrapped(quark("block", ["re:lm"], {"*.1.*": "token"})),
    model(modelopt("MIXED_PRECISION", ["*mlp*"], dict.fromkeys(names(0, "q_b_proj"), "FP8"))),
    model(
        modelopt_file("NVFP4", cache="FP8"), **KIMI_LINEAR, linear_attn_config={"kda_layers": [1]}
    ),
]
scalars = st.none() | st.booleans() | st.integers(-2, 130) | st.floats() | st.text(max_size=4)
values = scalars | st.lists(scalars, max_size=2) | st.dictionaries(st.text(max_size=2), scalars)


@settings(derandomize=True, database=None, deadline=None, max_examples=600)
@given(st.sampled_from(SAMPLES), st.sampled_from(["vllm", "sglang"]), values, st.data())
def test_any_value_in_any_field_gives_a_plan_or_names_the_file(sample, host, value, data):
    config = copy.deepcopy(sample)
    found = places(config)
    container, key = found[data.draw(st.integers(0, len(found) - 1))]
    container[key] = value
    try:
        assert render(explained(config, host=host)).startswith(("Supported", "Not supported"))
    except InputError as error:
        assert "config.json: " in str(error)
