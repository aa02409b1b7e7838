"""Launch lines through vLLM's own parser and config, beside what `explain` reads in them."""

import json
from pathlib import Path
from typing import get_args

import pytest

import posing
from launch_lines import VLLM, both_ways, misread_flags, written_out
from mlafuse.hosts.vllm.rules import line
from mlafuse.hosts.vllm.rules.launch import Feature
from mlafuse.hosts.vllm.rules.prediction import Vllm

pytestmark = pytest.mark.vllm

PARALLEL = (
    *("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"),
    *("decode_context_parallel_size", "enable_expert_parallel", "enable_dbo"),
)


def _ours(read):
    options, speculation = read.options, json.loads(read.options.speculative_config or "{}")
    return {name: getattr(options, name) for name in PARALLEL} | {
        "model": read.source.model,
        "layers": read.source.overrides.get("num_hidden_layers", 2),
        "half": options.dtype == "half",
        "cache": options.kv_cache_dtype,
        "back ends": [options.attention_backend, options.linear_backend, options.moe_backend],
        "eager": options.enforce_eager,
        "lora": options.enable_lora,
        "offload": [options.cpu_offload_gb, Feature.OFFLOAD in options.features],
        "draft": speculation.get("method"),
    }


def _theirs(config):
    model, kernels, offload = config.model_config, config.kernel_config, config.offload_config
    attention = getattr(config.attention_config.backend, "name", "auto").lower()
    sparse = hasattr(model.hf_config, "index_topk")  # These are never compiled.
    return {name: getattr(config.parallel_config, name) for name in PARALLEL} | {
        "model": model.model,
        "layers": model.hf_config.num_hidden_layers,
        "half": str(model.dtype) == "torch.float16",
        "cache": config.cache_config.cache_dtype,
        "back ends": [attention, kernels.linear_backend, kernels.moe_backend],
        "eager": config.compilation_config.mode == 0 and not sparse,
        "lora": config.lora_config is not None,
        "offload": [offload.uva.cpu_offload_gb, offload.prefetch.offload_group_size > 0],
        "draft": config.speculative_config and config.speculative_config.method,
    }


def resolve(folder):
    posing.pose_as_cuda(90)
    from vllm import envs
    from vllm.config.cache import CacheDType
    from vllm.config.kernel import InTreeMoEBackend
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser()
    serve = ServeSubcommand().subparser_init(parser.add_subparsers())
    found = []
    for words in written_out(VLLM, Path(folder)):
        read, printed = both_ways(words, "vllm")
        parsed = parser.parse_args(["serve", *printed, "--skip-tokenizer-init"])
        parsed.model = parsed.model_tag
        config = AsyncEngineArgs.from_cli_args(parsed).create_engine_config()
        found.append([_ours(read), _theirs(config), config.additional_config])
    return {
        "lines": found,
        "misread": misread_flags(serve, line.parser()),
        "variables": list(envs.environment_variables),
        "quantization": QUANTIZATION_METHODS,
        "kv_cache_dtype": get_args(CacheDType),
        "moe_backend": get_args(InTreeMoEBackend),
        "linear_backend": list(serve._option_string_actions["--linear-backend"].choices),
    }


@pytest.fixture(scope="module")
def resolved(tmp_path_factory):
    return posing.run_in_subprocess(resolve, tmp_path_factory.mktemp("lines"))


@pytest.mark.parametrize("index", range(len(VLLM)))
def test_vllm_takes_the_printed_command_and_resolves_what_we_read(resolved, index):
    ours, theirs, additional = resolved["lines"][index]
    assert ours == theirs
    assert additional == {"mlafuse": True} | ({"theirs": 1} if "theirs" in VLLM[index] else {})


def test_no_flag_or_variable_of_vllm_is_misread(resolved):
    assert resolved["misread"] == ["-O"]  # vLLM rewrites this one before its parser sees it.
    assert set(line.UNFOLLOWED_VARIABLES) <= set(resolved["variables"])


@pytest.mark.parametrize("option", Vllm.CHOICES)
def test_we_know_the_values_that_vllm_has_for_our_gpus(resolved, option):
    theirs = {name for name in resolved[option] if not name.startswith("xpu")}
    assert {*Vllm.CHOICES[option], "auto"} == {*theirs, "auto"}
