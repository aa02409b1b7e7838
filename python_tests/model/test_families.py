"""Families whose configs count or lay out their layers in ways of their own."""

import json

import pytest

from configs import cache_as, explained, fp8, model, write
from explain.test_command import in_fresh_python
from mlafuse.errors import InputError
from mlafuse.explain import Options, explain
from mlafuse.hardware import GPUS
from mlafuse.model.checkpoint import Source

WIDTHS = ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
PARAMS = {"dim": 1024, "n_layers": 3, "n_heads": 16, "llama_4_scaling": {"beta": 0.1}}
PARAMS |= {name: model()[name] for name in WIDTHS}
PARAMS |= {"moe": {"num_experts": 8, "num_shared_experts": 1, "first_k_dense_replace": 1}}
FP8 = {"qformat_weight": "fp8_e4m3"}
BLOCKS = {"qscheme_act": "BLOCK", "block_size_out": 128, "block_size_in": 128}
GLM = {"architectures": ["Glm5NextForCausalLM"], "qk_rope_head_dim": 0, "index_topk": 2048}
KINDS = ["linear_attention", "linear_attention", "deepseek_sparse_attention"] * 2


@pytest.mark.parametrize("host", ["vllm", "sglang"])
@pytest.mark.parametrize(
    ("changes", "latent"),
    [
        (GLM | {"layer_types": KINDS, "linear_attn_config": {"kda_layers": [0, 1, 3, 4]}}, [2, 5]),
        (GLM | {"linear_attn_config": {"kda_layers": [0, 1, 3, 4]}}, [2, 5]),
        ({"architectures": ["BailingMoeV3ForCausalLM"], "layer_group_size": 4}, [3, 4, 5]),
        ({"architectures": ["BailingMoeV2_5ForCausalLM"], "layer_group_size": 4}, [3]),
        (
            {
                "architectures": ["LongcatFlashForCausalLM"],
                "num_hidden_layers": None,
                "num_layers": 2,
            },
            [0, 0, 1, 1],
        ),
    ],
)
def test_which_layers_have_mla(changes, latent, host):
    layers = explained(model(fp8(), **changes), host=host).as_json()["layers"]
    assert [layer["index"] for layer in layers if layer["mla"]] == latent


@pytest.mark.parametrize("host", ["vllm", "sglang"])
@pytest.mark.parametrize(
    ("quantization", "quant"),
    [
        (None, "none"),
        (FP8, "fp8-static"),
        (FP8 | {"qscheme_act": "NO_SCALES"}, "fp8-token"),
        (FP8 | BLOCKS, "fp8-group128"),
    ],
)
def test_mistral_s_params(tmp_path, quantization, quant, host):
    (tmp_path / "params.json").write_text(json.dumps(PARAMS | {"quantization": quantization}))
    for name in (tmp_path, tmp_path / "params.json"):
        found = explain(str(name), GPUS["sm90"], Options(host))
        assert [layer["input_quant"] for layer in found.as_json()["layers"]] == [quant] * 3
        assert f" {tmp_path} " in found.command


def test_vllm_takes_the_ends_of_names_in_ling_s_ignore_list_but_not_in_deepseek_s():
    quantization = fp8(ignored_layers=["q_b_proj"])
    assert "does not apply" in explained(model(quantization)).notes[0]
    assert explained(model(quantization, architectures=["BailingMoeV3ForCausalLM"])).notes == ()


def test_params_come_before_mistral_s_config_unless_the_launch_says_otherwise(tmp_path):
    write(
        tmp_path, {"architectures": ["Mistral3ForConditionalGeneration"], "model_type": "mistral3"}
    )
    (tmp_path / "params.json").write_text(json.dumps(PARAMS))
    assert explain(str(tmp_path), GPUS["sm90"]).verdict.supported
    assert not explain(Source(str(tmp_path), format="hf"), GPUS["sm90"]).verdict.supported
    (tmp_path / "params.json").write_text(json.dumps(PARAMS | {"n_layers": "3"}))
    with pytest.raises(InputError, match=r"params\.json: n_layers: expected a whole number"):
        explain(str(tmp_path), GPUS["sm90"])


def test_a_hub_repository_may_have_params_alone(tmp_path):
    cache_as("someone/large", tmp_path, PARAMS)
    [config] = tmp_path.glob("*/snapshots/*/config.json")
    config.rename(config.with_name("params.json"))
    absent = config.parents[2] / ".no_exist" / config.parent.name
    absent.mkdir(parents=True)
    (absent / "config.json").touch()
    found = in_fresh_python("someone/large", HF_HUB_CACHE=str(tmp_path))
    assert "MistralLarge3ForCausalLM" in found.stdout, found.stderr
