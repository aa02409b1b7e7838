"""The arguments of `sglang serve`."""

from collections.abc import Mapping, Sequence
from typing import Any

from mlafuse.hosts import line
from mlafuse.hosts.line import Line, dashed, flag_in, json_object
from mlafuse.hosts.options import Options, flag_of
from mlafuse.hosts.sglang.rules.launch import Feature
from mlafuse.hosts.sglang.rules.windowed import FP8_WO_A
from mlafuse.model.checkpoint import Source

PROGRAMS = (("sglang", "serve"), ("-m", "sglang.launch_server"))
SWITCH = ("--enable-mlafuse",)
UNFOLLOWED_VARIABLES = (
    *("SGLANG_DSV4_FP4_DEQUANT", "SGLANG_DSV4_FP4_EXPERTS"),
    *("SGLANG_ENABLE_JIT_DEEPGEMM", "SGLANG_PLUGINS", "SGLANG_ROCM_FUSED_DECODE_MLA"),
    *("SGLANG_USE_DEEPGEMM_BMM", "SGLANG_OPT_FUSE_WQA_WKV", "SGLANG_OPT_FUSE_MHC_POST_PRE"),
    *("SGLANG_OPT_USE_TILELANG_MHC_PRE", "SGLANG_OPT_USE_TILELANG_MHC_POST"),
)
_UNFOLLOWED = (
    *("--cuda-graph-config", "--dsa-decode-backend", "--dsa-prefill-backend", "--dwdp-size"),
    *("--enable-attn-tp-input-scattered", "--enable-layernorm-sp", "--fp4-gemm-backend"),
    *("--model-impl", "--moe-dense-tp-size", "--speculative-draft-attention-backend"),
    *("--disable-shared-experts-fusion", "--enforce-shared-experts-fusion"),
)
# By the field of Options: its type and flags, the usual one first.
OPTIONS: dict[str, tuple[Any, ...]] = {
    "tensor_parallel_size": (int, "--tp-size", "--tensor-parallel-size"),
    "pipeline_parallel_size": (int, "--pp-size", "--pipeline-parallel-size"),
    "data_parallel_size": (int, "--dp-size", "--data-parallel-size"),
    "attn_dp_size": (int, "--attn-dp-size", "--attention-data-parallel-size"),
    "decode_context_parallel_size": (int, "--dcp-size", "--decode-context-parallel-size"),
    "prefill_context_parallel_size": (int, "--attn-cp-size", "--attention-context-parallel-size"),
    "linear_backend": (str.lower, "--fp8-gemm-backend"),
    "moe_backend": (str.lower, "--moe-runner-backend"),
    "mxfp4_moe_precision": (str, "--flashinfer-mxfp4-moe-precision"),
    "enable_dbo": (bool, "--enable-two-batch-overlap"),
    "batch_invariant": (bool, "--enable-deterministic-inference"),
    **{name: (bool, flag_of(name)) for name in ("enable_lora", "enable_hisparse")},
    **{name: (int, flag_of(name)) for name in ("cpu_offload_gb", "speculative_eagle_topk")},
    **{
        name: (str.lower, flag_of(name))
        for name in (
            *("dtype", "kv_cache_dtype", "quantization", "moe_a2a_backend"),
            *("attention_backend", "prefill_attention_backend", "decode_attention_backend"),
            "speculative_algorithm",
        )
    },
}
# Switches that bring a feature with them.
_FEATURES = {
    "enable_prefill_cp": Feature.PREFILL_CONTEXT,
    "enable_unified_memory": Feature.POOL_MODE,
    "enable_page_major_kv_layout": Feature.POOL_MODE,
    "enable_kv_cache_sharding": Feature.POOL_MODE,
    "prefill_only_disable_kv_cache": Feature.POOL_MODE,
    "enable_torch_compile": Feature.COMPILE,
    "enable_nvidia_megakernel": Feature.COMPILE,
    "enable_amd_monokernel": Feature.COMPILE,
    "enable_eplb": Feature.SPREAD_EXPERTS,
}
NO_GRAPHS = ("--disable-decode-cuda-graph", "--disable-prefill-cuda-graph")
# SGLang 1.0 refuses these, which its older recipes are full of. Two have a plain replacement.
REMOVED = (
    *("--disable-cuda-graph", "--enable-dp-attention", "--monokernel-backend"),
    *("--enable-flashinfer-allreduce-fusion", "--disable-fast-image-processor"),
    *("--disable-outlines-disk-cache", "--show-time-cost", "--triton-attention-reduce-in-fp32"),
)
_TEXTS = (
    *("revision", "model_config_parser", "dllm_algorithm", "rl_on_policy_target", "kv_canary"),
    *("cuda_graph_backend_prefill", "cuda_graph_backend_decode", "init_expert_location"),
)
_OTHERS: dict[str, tuple[Any, ...]] = {
    "model": (str, "--model-path", "--model"),
    "ep_size": (int, "--ep-size", "--expert-parallel-size", "--ep"),
    "ep_num_redundant_experts": (int, "--ep-num-redundant-experts"),
    "offload_group_size": (int, "--offload-group-size"),
    "json_model_override_args": (json_object, "--json-model-override-args"),
    **{name: (str, flag_of(name)) for name in _TEXTS},
    **{
        name: (bool, flag_of(name))
        for name in (*_FEATURES, "enable_dp_attention", "enable_mlafuse")
    },
}


def parser() -> line.Parser:
    """The flags that change a plan, in each of SGLang's spellings."""
    made = line.Parser(unfollowed=_UNFOLLOWED)
    for name, (kind, *flags) in (OPTIONS | _OTHERS).items():
        how: dict[str, Any] = {"action": "store_true"} if kind is bool else {"type": kind}
        made.add_argument(*flags, dest=name, **how)
    made.add_argument("--lora-paths", nargs="*")
    return made


def read(words: Sequence[str], environ: Mapping[str, str]) -> Line:
    """What SGLang makes of `words` in this environment."""
    words = [dashed(word) for word in words]
    given, ignored = parser().read(line.with_config_file(words), model_flag="--model-path")
    values = {name: given[name] for name in OPTIONS if name in given}
    if "enable_dp_attention" in given:
        values["attn_dp_size"] = values.pop("data_parallel_size", values.get("attn_dp_size", 1))
    if "enable_prefill_cp" in given:  # It takes all the ranks of an attention group.
        ranks = values.get("tensor_parallel_size", 1) // max(values.get("attn_dp_size", 1), 1)
        values.setdefault("prefill_context_parallel_size", ranks)
    values |= {
        "enable_expert_parallel": given.get("ep_size", 1) > 1,
        "enable_lora": "enable_lora" in given or bool(given.get("lora_paths")),
        "batch_invariant": "batch_invariant" in given or "rl_on_policy_target" in given,
        "aiter": line.is_on(environ, "SGLANG_USE_AITER"),
        "fp8_wo_a": line.is_on(environ, FP8_WO_A),
    }
    options = Options(host="sglang", features=_features(given), **values)
    removed = [flag for flag in REMOVED if flag in ignored]
    removed += ["--enable-dp-attention"] * ("enable_dp_attention" in given)
    current = _modernised(words, removed, options.attn_dp_size)
    outcome = (
        "its error says what to use" if current is None else "a command printed here replaces it"
    )
    source = Source(
        model=given["model"],
        revision=given.get("revision"),
        format=given.get("model_config_parser", "auto"),
        overrides=given.get("json_model_override_args", {}),
    )
    return Line(
        source=source,
        options=options,
        switched_on=current and [*current, *SWITCH * ("enable_mlafuse" not in given)],
        ignored=[flag for flag in ignored if flag not in removed],
        unfollowed=[
            *given["unfollowed"],
            *(name for name in UNFOLLOWED_VARIABLES if name in environ),
        ],
        notes=[f"SGLang 1.0 refuses {' and '.join(removed)}; {outcome}"] if removed else [],
    )


def _features(given: Mapping[str, Any]) -> tuple[Feature, ...]:
    graphs = given.get("cuda_graph_backend_prefill"), given.get("cuda_graph_backend_decode")
    by_value = {
        Feature.DIFFUSION: "dllm_algorithm" in given,
        Feature.POOL_MODE: given.get("kv_canary", "none") != "none",
        Feature.GRAPH_MODE: graphs[0] == "full" or graphs[1] == "breakable",
        Feature.SPREAD_EXPERTS: given.get("ep_num_redundant_experts", 0) > 0
        or given.get("init_expert_location", "trivial") != "trivial",
        Feature.OFFLOAD: given.get("offload_group_size", 0) > 0,
    }
    switched = (feature for name, feature in _FEATURES.items() if name in given)
    return (*switched, *(feature for feature, on in by_value.items() if on))


def _modernised(words: list[str], removed: list[str], groups: int) -> list[str] | None:
    """`words` with the removed flags replaced, if they are all there and have a replacement."""
    replacements = {
        "--disable-cuda-graph": NO_GRAPHS,
        "--enable-dp-attention": ("--attn-dp-size", str(groups)),
    }
    if not all(flag in replacements and flag in words for flag in removed):
        return None
    replicas = OPTIONS["data_parallel_size"][1:] if "--enable-dp-attention" in removed else ()
    if replicas and "--config" in words:  # The file may hold the number of replicas.
        return None
    current: list[str] = []
    remaining = iter(words)
    for word in remaining:
        name = flag_in(word)
        if not (name and any(flag.startswith(name) for flag in replicas)):
            current += replacements.get(word, [word])
        elif "=" not in word:
            next(remaining)
    return current
