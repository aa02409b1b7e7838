"""Published checkpoints' configs, where a folder of them lies beside the repository."""

import pytest

from configs import SHARED
from mlafuse.explain import Options, explain
from mlafuse.hardware import GPUS

pytestmark = pytest.mark.skipif(not SHARED.is_dir(), reason="no published configs here")

FUSED = "fused_qkv_a_proj"
# Folder: layers with drafts, MLA layers, the last one's projection, every input, vLLM hooks it.
EXPECTED = {
    "DeepSeek-R1": (62, 62, FUSED, "fp8-group128", True),
    "DeepSeek-R1-0528-MXFP4-MTP-MoEFP4": (62, 62, FUSED, "fp8-token", True),
    "DeepSeek-V2-Lite": (27, 27, "q_proj", "none", True),
    "DeepSeek-V3.1-NVFP4": (62, 62, FUSED, "none", True),
    "DeepSeek-V3.2": (62, 62, FUSED, "fp8-group128", True),
    "DeepSeek-V4-Flash": (44, 44, "fused_wqa_wkv", "fp8-group128", True),
    "DeepSeek-V4-Flash-NVFP4": (44, 44, "fused_wqa_wkv", "fp8-group128", True),
    "DeepSeek-V4.1-Flash-NVFP4": (43, 43, "fused_wqa_wkv", "mxfp8", False),
    "GLM-4.7-Flash": (47, 47, FUSED, "none", True),
    "GLM-5.1-FP8": (79, 79, FUSED, "fp8-group128", True),
    "Kimi-K2.5": (61, 61, FUSED, "none", True),
    "Kimi-K2.5-MXFP4": (61, 61, FUSED, "none", True),
    "Kimi-K2.5-NVFP4": (61, 61, FUSED, "none", True),
    "Kimi-K3": (93, 24, FUSED, "none", False),
    "Kimi-Linear-48B-A3B-Instruct": (27, 7, "q_proj", "none", False),
    "Llama-3.1-70B-Instruct-FP8": (80, 0, "qkv_proj", "fp8-static", True),
    "MiniCPM3-4B": (62, 62, FUSED, "none", False),
}


@pytest.mark.parametrize("folder", EXPECTED)
def test_a_published_config_resolves_on_every_gpu_in_both_hosts(folder):
    count, mla, projection, quant, _ = EXPECTED[folder]
    for gpu in GPUS.values():
        for host in ("vllm", "sglang"):
            layers = explain(str(SHARED / folder), gpu, Options(host)).as_json()["layers"]
            assert (len(layers), sum(each["mla"] for each in layers)) == (count, mla)
            assert layers[-1]["input_projection"] == projection
            assert {each["input_quant"] for each in layers} == {quant}


@pytest.mark.parametrize("folder", EXPECTED)
def test_a_model_that_is_not_hooked_says_so(folder):
    plan = explain(str(SHARED / folder), GPUS["sm90"]).plan
    reasons = " ".join(each.reason for layer in plan.layers for each in layer.fusions.values())
    assert (plan.fuses_anything, "not hooked" not in reasons) == (EXPECTED[folder][-1],) * 2
