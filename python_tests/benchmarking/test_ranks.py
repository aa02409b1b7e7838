"""The ranks are shares of the published models, and get the launches that can matter to them."""

import json

import pytest

import measure
from configs import SHARED
from whole_step.ranks import RANKS

# A rank's folder, and the keys that it leaves out or changes. Of Kimi's, these are the ones that
# transformers does not write for every model.
PUBLISHED = {
    "kimi-k2.5": (
        "Kimi-K2.5",
        {"model_type", "auto_map", "aux_loss_alpha", "seq_aux", "bos_token_id", "pad_token_id"},
    ),
    "v4-flash": ("DeepSeek-V4-Flash", set()),
    "v4-flash-mtp": ("DeepSeek-V4-Flash", set()),
}
OF_GENERATION = {"max_length", "num_beams", "num_beam_groups", "num_return_sequences", "top_k"}
OF_GENERATION |= {"top_p", "typical_p", "temperature", "length_penalty", "repetition_penalty"}
OF_EVERY_MODEL = OF_GENERATION | {"id2label", "label2id", "return_dict", "pretraining_tp"}


@pytest.mark.skipif(not SHARED.exists(), reason="the published configs are not here")
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_rank_has_the_published_config(name):
    folder, differing = PUBLISHED[name]
    config = json.loads((SHARED / folder / "config.json").read_text())
    config, ours = config.get("text_config", config), RANKS[name].published
    left_out = differing | OF_EVERY_MODEL | {"eos_token_id"}
    keys = {*ours, *(key for key, value in config.items() if value)} - left_out
    assert {key: ours.get(key) for key in keys} == {key: config.get(key) for key in keys}


def test_a_rank_of_v4_has_a_quarter_of_the_heads_and_groups_and_the_one_key_head():
    config = RANKS["v4-flash"].config()
    keys = "num_attention_heads", "o_groups", "num_key_value_heads", "moe_intermediate_size"
    assert [config[key] for key in keys] == [16, 2, 1, 512]


@pytest.mark.parametrize(
    ("host", "model", "stock"),
    [
        ("vllm", "kimi-k2.5", ["default", "opt-in", "fp8", "marlin"]),
        ("vllm", "v4-flash", ["default", "deep-gemm", "marlin"]),
        ("vllm", "r1", ["default", "opt-in", "fp8", "deep-gemm"]),
        ("sglang", "kimi-k2.5", ["default", "fp8"]),
        ("sglang", "v4-flash", ["default", "wo-a", "marlin"]),
        ("sglang", "r1", ["default", "gemv", "fp8", "flashinfer-gemm", "triton-gemm"]),
    ],
)
def test_stock_launches(host, model, stock):
    jobs = measure.choose_jobs(host, models=[model], launches=[])
    assert [job.launch_name for job in jobs if not job.launch.plugin] == stock


def test_in_sglang_each_launch_of_v4_has_a_twin_with_the_plugin():
    jobs = measure.choose_jobs("sglang", models=["v4-flash"], launches=[])
    flags = {False: [], True: []}
    for job in jobs:
        flags[job.launch.plugin].append((job.launch.arguments, job.launch.environment))
    assert flags[True] == flags[False]


def test_v4_with_mtp_is_left_out_in_sglang_and_refused_by_name():
    jobs = measure.choose_jobs("sglang", models=["r1", "v4-flash-mtp"], launches=["default"])
    assert [job.name for job in jobs] == ["r1/default"]
    with pytest.raises(ValueError, match="v4-flash-mtp is timed only in vllm"):
        measure.choose_jobs("sglang", models=["v4-flash-mtp"], launches=["v4-flash-mtp/default"])
