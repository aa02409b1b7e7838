"""The prediction from files agrees with the layers that vLLM builds."""

import json
import re

import pytest

from configs import (
    A_PARTS,
    SHARED,
    auto_round,
    compressed,
    fp8,
    llama,
    model,
    modelopt,
    modelopt_file,
    names,
    quark,
    rotated,
    windowed,
    write,
)
from hosts.vllm.prediction_support import compare
from posing import run_in_subprocess

pytestmark = pytest.mark.vllm

# vLLM settles at import whether the GPU has FP8, so each group gets a process of its own.
GROUPS = ((80,), (89, 90, 100, 120))
SMALL = {"num_hidden_layers": 2, "first_k_dense_replace": 2, "vocab_size": 256}
SPARSE = {"architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32"}
INDEXER = {"index_topk": 2048, "index_n_heads": 64, "index_head_dim": 128}
# Blackwell's default attention back end for these models asks the driver about the GPU.
NO_MLA = {"attention_backend": "triton_attn", "kv_cache_dtype": "bfloat16"}
LAYER_1 = names(1, *A_PARTS)
# Name: config, and options.
OWN = {
    "block": (model(fp8(ignored_layers=LAYER_1)), {}),
    "block-eager-fp8-cache": (model(fp8()), {"enforce_eager": True, "kv_cache_dtype": "fp8"}),
    "block-float16": (model(fp8()), {"dtype": "float16"}),
    "block-triton": (model(fp8()), {"linear_backend": "triton"}),
    "block-unaligned": (model(fp8(), q_lora_rank=None, kv_lora_rank=480), {}),
    "block-64": (model(fp8(block=64)), {}),
    "static": (model(fp8("static", None)), {}),
    "dynamic-eager": (model(fp8("dynamic", None)), {"enforce_eager": True}),
    "q-proj": (model(fp8(ignored_layers=LAYER_1), q_lora_rank=None), {}),
    "ct-token": (model(compressed("token", ignore=[r"re:.*\.1\.self_attn"])), {}),
    "ct-torch": (model(compressed("token")), {"linear_backend": "torch", "enforce_eager": True}),
    "ct-mixed": (
        model(compressed("block", ("tensor", *LAYER_1), ("channel-static", "re:.*0.*q_b"))),
        {},
    ),
    "ct-weight-only": (model(compressed("weight-only")), {}),
    "ct-int8": (model(compressed("int8")), {}),
    "quark": (model(quark("block", LAYER_1, {"*q_b_proj": "tensor"})), {}),
    "modelopt": (model(modelopt("FP8", ["model.layers.1.self_attn*"])), {}),
    "modelopt-parts": (model(modelopt("FP8", [f"*.1.*.{part}" for part in A_PARTS])), {}),
    "modelopt-weight-only": (model(modelopt("W8A16_FP8")), {}),
    "modelopt-block": (model(modelopt("FP8_PB_WO")), {}),
    "modelopt-nvfp4": (model(modelopt("NVFP4")), {}),
    "modelopt-mxfp8": (model(modelopt("MXFP8")), {}),
    "modelopt-mixed": (
        model(modelopt("MIXED_PRECISION", layers=dict.fromkeys(LAYER_1, "FP8"))),
        {},
    ),
    "modelopt-file": (model(), {}),
    "online": (model(), {"quantization": "fp8"}),
    "online-block": (model(), {"quantization": "fp8_per_block"}),
    "online-on-top": (model(fp8(ignored_layers=LAYER_1)), {"quantization": "fp8_per_channel"}),
    "sparse-fp8-cache": (model(fp8(), **SPARSE, **INDEXER), {"kv_cache_dtype": "fp8"}),
    "sparse-online": (model(**SPARSE, **INDEXER), {"quantization": "fp8_per_block"}),
    "sparse-online-on-top": (
        model(fp8(ignored_layers=names(1, "indexer.wq_b")), **SPARSE, **INDEXER),
        {"quantization": "fp8_per_channel"},
    ),
    "sparse-shared": (model(compressed("token"), **SPARSE, **INDEXER, index_topk_pattern="FS"), {}),
    "llama": (llama(compressed("token")), NO_MLA),
}
# These are built for Hopper alone.
LING = {"architectures": ["BailingMoeV3ForCausalLM"], "model_type": "bailing_hybrid"}
LING |= {"layer_group_size": 2, "head_dim": 128, "q_lora_rank": None, "no_kda_lora": True}
LING |= {"use_bias": False, "use_qkv_bias": False, "short_conv_kernel_size": 4}
LONGCAT = {"architectures": ["LongcatFlashForCausalLM"], "model_type": "longcat_flash"}
LONGCAT |= {"num_layers": 1, "expert_ffn_hidden_size": 256, "moe_topk": 2, "zero_expert_num": 4}
LONGCAT |= {"zero_expert_type": "identity", "mla_scale_q_lora": True, "mla_scale_kv_lora": True}
MTP = '{"method": "mtp", "num_speculative_tokens": 1}'
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}
ON_HOPPER = {
    "rotated-input": (model(compressed("token", transform_config=rotated("re:.*a_proj"))), {}),
    "rotated-output": (
        model(compressed("token", transform_config=rotated("re:.*q_b_proj", "output"))),
        {},
    ),
    "auto-round": (model(auto_round([*LAYER_1, r"1\.self_attn\.q_b"])), {}),
    "awq": (model(AWQ | {"modules_to_not_convert": ["ers.1.self"]}), {}),
    "v4": (windowed(4, 128), {}),
    "v4-mtp": (
        windowed(0, 4, num_nextn_predict_layers=1),
        {"speculative_config": MTP, "tensor_parallel_size": 2},
    ),
    "v4-default-layers": (windowed(0, 0, compress_ratios=None), {"linear_backend": "deep_gemm"}),
    "v4-lora": (windowed(4, 0), {"enable_lora": True}),
    "ling": (model(**LING), {}),
    "longcat-eager": (model(fp8(), **LONGCAT), {"enforce_eager": True}),
}
BESIDE = {"modelopt-file": modelopt_file("FP8_PER_CHANNEL_PER_TOKEN", LAYER_1, cache="FP8")}
PUBLISHED = [
    *("DeepSeek-R1", "DeepSeek-R1-0528-MXFP4-MTP-MoEFP4", "DeepSeek-V2-Lite"),
    *("DeepSeek-V3.1-NVFP4", "DeepSeek-V3.2", "GLM-4.7-Flash", "GLM-5.1-FP8", "Kimi-K2.5"),
    *("Kimi-K2.5-MXFP4", "Kimi-K2.5-NVFP4", "Llama-3.1-70B-Instruct-FP8"),
]


# Humming's kernels for microscaled weights ask the driver about the GPU.
_HUMMING = (f"Humming{scheme}LinearKernel" for scheme in ("NvFp4", "MxFp4", "Mxfp8"))
NO_DRIVER = {"VLLM_DISABLED_KERNELS": ",".join(_HUMMING)}

REFUSALS = "No valid attention|not supported (by|for) the|(find|requires) a kernel that"
# Without FP8, vLLM swaps these schemes for a weight-only one, which forgets the checkpoint's input.
SWAPPED = ("ct-token", "ct-torch", "ct-mixed", "llama")


def shrunk(config):
    """Two dense layers, and no reference to the checkpoint's own code."""
    config = {key: value for key, value in config.items() if key != "auto_map" and value != {}}
    if "text_config" in config:
        return config | {"text_config": shrunk(config["text_config"])}
    tokens = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0)
    # vLLM builds no GLM without experts.
    experts = {"first_k_dense_replace": 1} if config["model_type"] == "glm4_moe_lite" else {}
    return config | SMALL | tokens | experts


def accepted(facts):
    """The facts, with each projection reduced to the form that it accepts."""
    return {key: fact.split()[-1] if "proj" in key else fact for key, fact in facts.items()}


def read(path):
    return json.loads(path.read_text()) if path.exists() else None


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    cases = {
        name: (write(root / name, shrunk(config), BESIDE.get(name)), options)
        for name, (config, options) in (OWN | ON_HOPPER).items()
    }
    for name in PUBLISHED if SHARED.is_dir() else ():
        config, beside = (
            read(SHARED / name / file) for file in ("config.json", "hf_quant_config.json")
        )
        cases[name] = (
            write(root / name, shrunk(config), beside),
            NO_MLA if "Llama" in name else {},
        )
    parts = [
        run_in_subprocess(compare, group, cases, list(ON_HOPPER), env=NO_DRIVER) for group in GROUPS
    ]
    return {key: result for part in parts for key, result in part.items()}


@pytest.mark.parametrize("name", ON_HOPPER)
def test_the_prediction_agrees_on_hopper(results, name):
    predicted, built = results[f"{name} 90"]
    assert built == predicted


@pytest.mark.parametrize("capability", [capability for group in GROUPS for capability in group])
@pytest.mark.parametrize("name", [*OWN, *PUBLISHED])
def test_the_prediction_agrees_with_the_built_layers(results, name, capability):
    if name in PUBLISHED and not SHARED.is_dir():
        pytest.skip("no published configs here")
    predicted, built = results[f"{name} {capability}"]
    if predicted is None:
        assert re.search(REFUSALS, str(built))
    elif capability == 80 and name in SWAPPED:
        assert accepted(built) == accepted(predicted)
    else:
        assert built == predicted
