"""The arguments of `vllm serve`."""

import argparse
import json
from collections.abc import Mapping, Sequence
from typing import Any

from mlafuse.errors import InputError
from mlafuse.hosts import line
from mlafuse.hosts.line import Line, dashed, flag_in, json_object
from mlafuse.hosts.options import Options, flag_of
from mlafuse.hosts.vllm.rules.launch import Feature
from mlafuse.model.checkpoint import Source

PROGRAMS = (
    ("vllm", "serve"),
    ("-m", "vllm.entrypoints.cli.main", "serve"),
    ("-m", "vllm.entrypoints.openai.api_server"),
)
SWITCH = ("--additional-config", '{"mlafuse": true}')
UNFOLLOWED_VARIABLES = (
    *("VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER", "VLLM_DISABLED_KERNELS", "VLLM_MLA_DISABLE"),
    *("VLLM_PLUGINS", "VLLM_ROCM_USE_AITER_LINEAR", "VLLM_ROCM_USE_AITER_MLA"),
    *("VLLM_ROCM_USE_AITER_MOE", "VLLM_USE_DEEP_GEMM", "VLLM_USE_DEEP_GEMM_E8M0"),
)
_UNFOLLOWED = (
    *("--diffusion-config", "-dc", "--hf-config-path", "--kv-cache-dtype-skip-layers"),
    *("--model-class-overrides", "--model-impl", "--monokernel"),
)
_UNFOLLOWED_KEYS = {
    "compilation_config": ("backend", "custom_ops", "ir_enable_torch_wrap"),
    "attention_config": ("sparse_mla_shard_q_mode",),
}
_SHORT = {
    "tensor_parallel_size": "-tp",
    "pipeline_parallel_size": "-pp",
    "data_parallel_size": "-dp",
    "decode_context_parallel_size": "-dcp",
    "prefill_context_parallel_size": "-pcp",
    "enable_expert_parallel": "-ep",
    "quantization": "-q",
    "speculative_config": "-sc",
    "compilation_config": "-cc",
    "attention_config": "-ac",
    "optimization_level": "-O",
}


def _name(text: str) -> str:
    return text.lower().replace("-", "_")


# These are fields of Options too.
_OPTIONS: dict[str, Any] = {
    **{name: int for name in _SHORT if name.endswith("_size")},
    **dict.fromkeys(("dtype", "kv_cache_dtype", "quantization"), str.lower),
    **dict.fromkeys(("attention_backend", "linear_backend", "moe_backend"), _name),
    **dict.fromkeys(("enforce_eager", "enable_expert_parallel", "enable_dbo", "enable_lora"), bool),
    "cpu_offload_gb": float,
}
_JSON_OPTIONS = ("speculative_config", "kv_transfer_config", "quantization_config")
_JSON = (*_JSON_OPTIONS, *_UNFOLLOWED_KEYS, "kernel_config", "additional_config", "hf_overrides")
_TYPES = {
    **_OPTIONS,
    **dict.fromkeys(_JSON, json_object),
    **dict.fromkeys(("model", "revision", "config_format"), str),
    **dict.fromkeys(("optimization_level", "offload_group_size"), int),
}


def parser() -> line.Parser:
    """The flags that change a plan, in each of vLLM's spellings."""
    made = line.Parser(unfollowed=_UNFOLLOWED)
    for name, kind in _TYPES.items():
        flags = [flag_of(name), *filter(None, [_SHORT.get(name)])]
        if kind is not bool:
            made.add_argument(*flags, type=kind)
            continue
        made.add_argument(*flags, action=argparse.BooleanOptionalAction)
        if name.startswith("enable_"):
            made.add_argument(
                flags[0].replace("enable", "disable"), dest=name, action="store_false"
            )
    return made


def read(words: Sequence[str], environ: Mapping[str, str]) -> Line:
    """What vLLM makes of `words` in this environment."""
    joined = _with_keys_joined(line.with_config_file([dashed(word) for word in words]))
    given, ignored = parser().read(joined, model_flag="--model")
    attention, kernels = given.get("attention_config", {}), given.get("kernel_config", {})
    inside = {name: kernels.get(name) for name in ("linear_backend", "moe_backend")}
    inside["attention_backend"] = attention.get("backend")
    values: dict[str, Any] = {name: _name(str(value)) for name, value in inside.items() if value}
    values |= {name: given[name] for name in _OPTIONS if given.get(name, "auto") != "auto"}
    values |= {name: json.dumps(given[name]) for name in _JSON_OPTIONS if given.get(name)}
    unoptimised = "0" if given.get("optimization_level") == 0 else "3"
    mode = str(given.get("compilation_config", {}).get("mode", unoptimised)).upper()
    derived: dict[str, Any] = {
        "enforce_eager": given.get("enforce_eager", False) or mode in ("0", "NONE"),
        "enable_hisparse": attention.get("hisparse_config") is not None,
        "aiter": line.is_on(environ, "VLLM_ROCM_USE_AITER"),
        "batch_invariant": line.is_on(environ, "VLLM_BATCH_INVARIANT"),
        "features": (Feature.OFFLOAD,) if given.get("offload_group_size") else (),
    }
    unfollowed = [*given["unfollowed"], *(name for name in UNFOLLOWED_VARIABLES if name in environ)]
    for name, keys in _UNFOLLOWED_KEYS.items():
        unfollowed += [f"{flag_of(name)}.{key}" for key in keys if key in given.get(name, {})]
    if mode not in ("0", "NONE", "3", "VLLM_COMPILE"):
        unfollowed.append("--compilation-config.mode")
    source = Source(
        model=given["model"],
        revision=given.get("revision"),
        format=given.get("config_format", "auto"),
        overrides=given.get("hf_overrides", {}),
    )
    return Line(
        source=source,
        options=Options(host="vllm", **values | derived),
        switched_on=_switched_on(words, given.get("additional_config", {})),
        ignored=ignored,
        unfollowed=unfollowed,
    )


def _with_keys_joined(words: list[str]) -> list[str]:
    """Turn `--flag.key value` into JSON. As in vLLM, that goes last and replaces a whole flag."""
    plain, objects = [], dict[str, Any]()
    remaining = iter(words)
    for word in remaining:
        name = flag_in(word)
        if not name or not word[len(name) :].startswith("."):
            plain.append(word)
            continue
        path, equals, text = word.partition("=")
        if not equals and not (text := next(remaining, "")):
            raise InputError(f"in the launch, {path} has no value")
        *parents, key = path.split(".")
        inner = objects
        for parent in parents:
            if not isinstance(inner.get(parent), dict):
                inner[parent] = {}
            inner = inner[parent]
        inner[key.removesuffix("+")] = text.split(",") if key.endswith("+") else _value(text)
    return plain + [word for name, value in objects.items() for word in (name, json.dumps(value))]


def _value(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _switched_on(words: Sequence[str], additional: dict[str, Any]) -> list[str]:
    """vLLM keeps only one --additional-config, so the switch has to join the user's."""
    flag, kept = SWITCH[0], []
    remaining = iter(words)
    for word in remaining:
        if flag_in(dashed(word)) != flag:
            kept.append(word)
        elif "=" not in word:
            next(remaining)
    return [*kept, flag, json.dumps(additional | json.loads(SWITCH[1]))]
