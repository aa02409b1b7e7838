"""The plan for launches that people run, and for the GPUs that we lack: as `explain` predicts it,
and as the adapter finds it in the layers that a posing vLLM builds for the first rank."""

import json

import pytest

from configs import explained, fp8, quark, write
from hosts.vllm.prediction_support import compare
from models import MOE, MTP, SHAPES
from posing import run_in_subprocess

pytestmark = pytest.mark.vllm


def whole(shape, heads, quantization=None, **changes):
    """A dense layer and an MoE layer of a model that is not split."""
    config = SHAPES[shape] | MOE | {"num_hidden_layers": 2, "dtype": "bfloat16", "vocab_size": 256}
    config |= {"num_attention_heads": heads, "num_key_value_heads": heads}
    config |= {"intermediate_size": 18432, "moe_intermediate_size": 2048, "n_routed_experts": 16}
    config |= {"num_nextn_predict_layers": 0} | changes
    return config | ({"quantization_config": quantization} if quantization else {})


def kimi_k25(quantization=None):
    outer = {"architectures": ["KimiK25ForConditionalGeneration"], "model_type": "kimi_k25"}
    text = whole("deepseek", 64, **DENSE)
    config = outer | {"text_config": text, "dtype": "bfloat16"}
    return config | ({"quantization_config": quantization} if quantization else {})


R1, GLM = whole("deepseek", 128, fp8(), **MTP), whole("glm", 64, fp8(), **MTP)
DENSE = {"first_k_dense_replace": 3}  # for kernels of experts that are not installed here
PLAIN_PARTS = ["lm_head", "re:.*mlp.*", "re:vision_tower.*", "re:mm_projector.*"]
MXFP4 = kimi_k25(quark("mxfp4", [*PLAIN_PARTS, "re:.*self_attn.*"]))
MXFP4_TOKEN = kimi_k25(quark("mxfp4", PLAIN_PARTS, {"*self_attn*": "token"}))
TP4, TP8 = {"tensor_parallel_size": 4}, {"tensor_parallel_size": 8}
FP8 = {"kv_cache_dtype": "fp8"}
DP8 = {"data_parallel_size": 8, "enable_expert_parallel": True}
MTP3 = {"speculative_config": '{"method": "mtp", "num_speculative_tokens": 3}'}
CONNECTOR = {"kv_transfer_config": '{"kv_connector": "ExampleConnector", "kv_role": "kv_both"}'}
AITER = {"aiter": True}

NORMS = "input_norm_quant q_norm_quant"
REST = "rope_store decode_query concat_k"
ALL, PLAIN = f"{NORMS} {REST}", f"input_norm {REST}"
ATTENDS = "decode_attention o_proj"
# With all of R1's heads on a rank, attention and o_proj stay the host's.
HOPPER, SELECTS = (
    f"{ALL} projections",
    "indexer projections index_projections decode_attention sparse_attention o_proj",
)
AROUND = "moe_norm_quant moe_silu_quant moe_sum"
MLP, EXPERTS = f"{HOPPER} dense_mlp", f"moe_block {AROUND}"
SPARSE = [f"q_norm_quant {REST} {SELECTS} dense_mlp", *[f"{ALL} {SELECTS} {EXPERTS}"] * 2]
# Name: GPU, config, options, and what is ours in each layer, a draft's last.
LAUNCHES = {
    "GLM-5, MTP": (90, GLM, TP8 | MTP3, SPARSE),
    "GLM-5, MTP, FP8 cache": (90, GLM, TP8 | MTP3 | FP8, SPARSE),
    "Kimi-K2.5, EAGLE3": (90, kimi_k25(), TP8, [f"{PLAIN} projections {ATTENDS}"] * 2),
    "Kimi-K2, DCP": (
        *(90, whole("deepseek", 64, fp8()), TP8 | {"decode_context_parallel_size": 8}),
        [f"{NORMS} rope_store concat_k o_proj {block}" for block in ("dense_mlp", EXPERTS)],
    ),
    "R1, DP": (90, R1, DP8, [MLP, HOPPER]),
    "R1, DP, MTP, micro-batches": (90, R1 | DENSE, DP8 | MTP3 | {"enable_dbo": True}, [MLP] * 3),
    "R1, DP with TP": (
        90,
        R1,
        DP8 | TP4,
        [f"{ALL} projections {ATTENDS} dense_mlp", f"q_norm_quant {REST} projections {ATTENDS}"],
    ),
    "R1, disaggregated": (90, R1, DP8 | CONNECTOR, [MLP, HOPPER]),
    "R1, disaggregated, B200": (100, R1, DP8 | CONNECTOR, [ALL] * 2),
    "R1, FP8 cache, B200": (100, R1, TP8 | FP8, [ALL] * 2),
    "R1, FP8 cache, SM120": (120, R1, TP8 | FP8, [ALL] * 2),
    "GLM-5, B200": (100, GLM, TP8, ["concat_k", "input_norm_quant concat_k"]),
    "R1, LoRA": (90, R1, {"enable_lora": True}, ["rope_store concat_k"] * 2),
    "Kimi-K2.5-MXFP4": ("gfx950", MXFP4, TP4 | FP8, [PLAIN] * 2),
    "Kimi-K2.5-MXFP4, per token": ("gfx950", MXFP4_TOKEN, TP4 | FP8, [ALL] * 2),
    "Kimi-K2.5-MXFP4, AITER": ("gfx950", MXFP4, TP4 | FP8 | AITER, ["rope_store"] * 2),
    "Kimi-K2.5-MXFP4, per token, AITER": (
        *("gfx950", MXFP4_TOKEN, TP4 | FP8 | AITER),
        ["rope_store"] * 2,
    ),
    "R1, MI300X": ("gfx942", R1, TP8 | FP8, [ALL, f"{ALL} {AROUND}"]),
    "R1, MI300X, AITER": ("gfx942", R1, TP8 | FP8 | AITER, ["rope_store"] * 2),
    # vLLM's own kernel casts and stores here.
    "GLM-5, MI300X, AITER": ("gfx942", GLM, TP8 | FP8 | AITER, [""] * 2),
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    root, processes = tmp_path_factory.mktemp("models"), {}
    for number, (name, (gpu, config, options, _)) in enumerate(LAUNCHES.items()):
        folder = write(root / str(number), config)
        if "EAGLE3" in name:
            draft = config["text_config"] | {"architectures": ["Eagle3DeepseekV3ForCausalLM"]}
            draft = write(root / "eagle3", draft | {"model_type": "deepseek_v2"})
            speculation = {"method": "eagle3", "model": str(draft), "num_speculative_tokens": 3}
            options = options | {"speculative_config": json.dumps(speculation)}
        processes.setdefault((gpu, "aiter" in options), {})[name] = folder, options
    parts = [run_in_subprocess(compare, [gpu], cases) for (gpu, _), cases in processes.items()]
    return {key: result for part in parts for key, result in part.items()}


@pytest.mark.parametrize("name", LAUNCHES)
def test_the_adapter_decides_what_explain_predicts(results, name):
    gpu, *_, fused = LAUNCHES[name]
    predicted, built = results[f"{name} {gpu}"]
    assert built == predicted
    assert [built[key] for key in built if key.endswith(" fused")] == fused


def test_deterministic_mode_keeps_only_the_op_that_copies():
    for config in (R1, GLM):
        for layer in explained(config, batch_invariant=True).plan.layers:
            assert [name for name, decision in layer.fusions.items() if decision.enabled] == [
                "concat_k"
            ]
