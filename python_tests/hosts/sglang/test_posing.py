"""SGLang's own Python, posing as GPUs that we do not have: the adapter decides what `explain`
predicts, the start-up proof passes, each GEMM reads our norm's output rightly, and each token is
rotated and stored once."""

import functools
from dataclasses import replace
from typing import NamedTuple

import pytest

from configs import compressed, fp8, model, modelopt, quark, write
from posing import run_in_subprocess

pytestmark = pytest.mark.sglang

SMALL = {"num_hidden_layers": 1, "hidden_size": 512, "q_lora_rank": 512, "vocab_size": 256}
SMALL |= {"intermediate_size": 256, "moe_layer_freq": 1, "max_position_embeddings": 256}
SMALL |= {"rope_scaling": {"type": "yarn", "factor": 2, "original_max_position_embeddings": 128}}
INDEXER = {"index_topk": 2048, "index_n_heads": 32, "index_head_dim": 128}
V32 = INDEXER | {"architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32"}
GLM = V32 | {"architectures": ["GlmMoeDsaForCausalLM"], "indexer_rope_interleave": True}
GLM |= {"qk_nope_head_dim": 192, "v_head_dim": 256}
MODELS = {
    "r1": model(fp8(), **SMALL),
    "v3.2": model(fp8(), **SMALL | V32),
    "glm-5": model(fp8(), **SMALL | GLM),
    "bf16": model(**SMALL),
    "per-token": model(compressed("token"), **SMALL),
    "kimi-mxfp4": model(quark("mxfp4", ["re:.*self_attn.*"]), **SMALL),
    "kimi-mxfp4-per-token": model(quark("mxfp4", overrides={"*self_attn*": "token"}), **SMALL),
    "mxfp4": model(quark("mxfp4", ["re:.*kv_b_proj"]), **SMALL),
    "nvfp4": model(modelopt("NVFP4", ["*kv_b_proj"], group_size=16), **SMALL),
    "mxfp8": model(fp8(block=None, quant_method="mxfp8", ignored_layers=["kv_b_proj"]), **SMALL),
}
# A Rig has no attention kernel, and no GEMM for o_proj. test_decode.py adds them.
UNPROVABLE = frozenset({"decode_attention", "sparse_attention", "o_proj"})
NORMS = "input_norm_quant q_norm_quant"
ROPE = "rope_store concat_k store_kv"
PLAIN = "rope_store concat_k decode_query"
EAGLE = {"speculative_algorithm": "EAGLE", "speculative_eagle_topk": 1}
ALL_REDUCE = {"flashinfer_allreduce_fusion_backend": "trtllm"}
OFFLOADING = {"enable_hierarchical_cache": True, "cpu_offload_gb": 1}


class Case(NamedTuple):
    model: str
    backend: str  # and for a sparse model, its kernel
    fused: str
    over_aiter: bool = False
    cache: str = "fp8_e4m3"
    flags: dict | None = None


# By the GPU, and whether AITER is on. All but flashinfer and flashmla are the GPU's defaults.
CASES = {
    ("sm90", False): [
        Case("v3.2", "dsa fa3", f"{NORMS} {PLAIN} indexer", cache="bfloat16", flags=EAGLE),
        Case("glm-5", "dsa flashmla_kv", f"{NORMS} {ROPE} decode_query", flags=OFFLOADING),
        Case("glm-5", "dsa fa3", f"{NORMS} {PLAIN}", cache="bfloat16"),
        Case("r1", "flashmla", f"{NORMS} {ROPE} decode_query gather_kv"),
    ],
    ("sm100", False): [
        Case("r1", "trtllm_mla", f"{NORMS} {ROPE} decode_query", flags=EAGLE | ALL_REDUCE),
        Case("r1", "trtllm_mla", f"{NORMS} {PLAIN}", cache="bfloat16"),
        Case("r1", "flashinfer", f"{NORMS} {ROPE} decode_query gather_kv"),
        Case("v3.2", "dsa trtllm", f"{NORMS} {ROPE} decode_query indexer", flags=EAGLE),
        Case("nvfp4", "trtllm_mla", f"{NORMS} {ROPE} decode_query"),
        Case("mxfp8", "trtllm_mla", f"{NORMS} {ROPE} decode_query"),
    ],
    ("sm120", False): [
        Case("r1", "triton", f"{ROPE} decode_query"),
        Case("nvfp4", "flashinfer", f"{NORMS} {ROPE} decode_query gather_kv"),
        Case("glm-5", "dsa flashinfer_sparse_mla", f"{ROPE} decode_query"),
    ],
    ("gfx942", False): [
        Case("r1", "triton", f"{NORMS} {ROPE}"),
        Case("bf16", "triton", f"{ROPE} decode_query"),
        Case("glm-5", "dsa triton", f"{NORMS} {ROPE}"),
    ],
    ("gfx942", True): [
        Case("r1", "aiter", "input_norm_quant concat_k store_kv"),
        Case("r1", "aiter", f"{NORMS} {ROPE}", over_aiter=True),
        Case("glm-5", "dsa triton", "input_norm_quant concat_k store_kv"),
        Case("per-token", "aiter", "concat_k store_kv"),
    ],
    ("gfx950", False): [Case("r1", "triton", f"{NORMS} {ROPE}")],
    ("gfx950", True): [
        Case("r1", "aiter", "input_norm_quant concat_k store_kv"),
        Case("r1", "aiter", f"{NORMS} {ROPE}", over_aiter=True),
        Case("glm-5", "dsa triton", f"{NORMS} {ROPE}", over_aiter=True),
        Case("kimi-mxfp4", "aiter", "concat_k store_kv"),
        Case("kimi-mxfp4-per-token", "aiter", "input_norm_quant concat_k store_kv"),
        Case("kimi-mxfp4-per-token", "aiter", f"{NORMS} {ROPE}", over_aiter=True),
        Case("mxfp4", "aiter", "concat_k store_kv"),
        Case("mxfp4", "aiter", f"{NORMS} {ROPE}", over_aiter=True),
    ],
}
EVERY = [
    pytest.param(pose, index, id=f"{pose[0]}{'-aiter' * pose[1]}-{index}-{case.model}")
    for pose, cases in CASES.items()
    for index, case in enumerate(cases)
]


def verdicts(plan):
    (layer,) = plan.layers
    found = {name: str(it.emits) for name, it in layer.fusions.items() if it.enabled}
    return found | {"layout": plan.kv_cache()["layout"]}


def run_case(gpu, aiter, case, folder):
    import torch

    import sglang_posing
    from mlafuse.explain import Options, explain
    from mlafuse.hosts.sglang.describe import describe_runner
    from mlafuse.plan import Kernels, decide
    from mlafuse.settings import Backend, Settings
    from sglang_layer import Rig

    backend, _, kernel = case.backend.partition(" ")
    kernels = dict.fromkeys(("dsa_prefill_backend", "dsa_decode_backend"), kernel or None)
    flags = kernels | (case.flags or {})
    sglang_posing.start(attention_backend=backend, kv_cache_dtype=case.cache, **flags)
    dtype = getattr(torch, gpu.fp8_dtype if case.cache == "fp8_e4m3" else case.cache)
    rig = Rig(*sglang_posing.build(folder), backend, dtype)
    settings = Settings(backend=Backend.REFERENCE, over_aiter=case.over_aiter, strict=True)
    built = describe_runner(rig.runner)
    unproven = decide([*built.layers.values()], gpu, built.launch, settings, Kernels())
    plan = rig.fuse(replace(settings, disable=UNPROVABLE))
    options = Options("sglang", kv_cache_dtype=case.cache, attention_backend=backend, aiter=aiter)
    options = replace(options, cpu_offload_gb=flags.get("cpu_offload_gb", 0))
    found = {"predicted": verdicts(explain(folder, gpu, options, settings).plan)}
    found |= {"decided": verdicts(unproven), "proven": verdicts(plan)}
    # On gfx950, what is left to AITER is most of the layer, and none of ours follows it.
    aiters = aiter and gpu.architecture == "gfx950" and not case.over_aiter
    modes = ["DECODE", "EXTEND"] + ["TARGET_VERIFY"] * (backend in ("trtllm_mla", "dsa"))
    if aiters and rig.decoder._resolve_gfx95_quant_format():
        modes = []
    found["runs"] = {mode: rig.errors(mode, only_latents=aiters) for mode in modes}
    return found | {"quantised": sorted(rig.quantised_by_us)}


def run_pose(architecture, aiter, folders):
    import traceback

    import sglang_posing
    from mlafuse.hardware import GPUS

    sglang_posing.pose_as(architecture, aiter)
    results = []
    for case in CASES[architecture, aiter]:
        try:
            results.append(run_case(GPUS[architecture], aiter, case, folders[case.model]))
        except Exception:
            results.append(traceback.format_exc())
    return results


@pytest.fixture(scope="module")
def posed(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    folders = {name: write(root / name, config) for name, config in MODELS.items()}
    return functools.cache(lambda pose: run_in_subprocess(run_pose, *pose, folders))


@pytest.mark.parametrize(("pose", "index"), EVERY)
def test_a_layer_under_another_gpu(posed, pose, index):
    case, found = CASES[pose][index], posed(pose)[index]
    assert not isinstance(found, str), found
    fused = set(case.fused.split())
    assert found["proven"].keys() == found["decided"].keys() - UNPROVABLE == fused | {"layout"}
    assert found["decided"] == found["predicted"]
    readers = {"input_norm_quant": "fused_qkv_a_proj_with_mqa", "q_norm_quant": "q_b_proj"}
    assert set(found["quantised"]) == {readers[fusion] for fusion in fused & readers.keys()}
    # FP4 has one bit of mantissa, FP8 three. A second rotation would be off by about 1.
    limit = 0.25 if case.model.endswith("fp4") else 0.08
    for mode, (errors, writes) in found["runs"].items():
        assert all(error < limit for error in errors.values()), (mode, errors)
        assert sum(writes.values()) == ("rope" in errors), (mode, writes)
