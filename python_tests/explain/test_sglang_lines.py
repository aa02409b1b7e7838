"""Launch lines through SGLang's own parser, beside what `explain` reads in them."""

import argparse
import shlex
from pathlib import Path

import pytest

from launch_lines import SGLANG, both_ways, misread_flags, written_out
from mlafuse.explain import Options, explain
from mlafuse.hardware import GPUS
from mlafuse.hosts.sglang.rules import line
from mlafuse.hosts.sglang.rules.prediction import Sglang
from posing import run_in_subprocess

pytestmark = pytest.mark.sglang

# Every option that `explain MODEL` writes a command for.
WRITTEN = {"tensor_parallel_size": 4, "attn_dp_size": 2, "pipeline_parallel_size": 2}
WRITTEN |= dict.fromkeys(("linear_backend", "attention_backend", "moe_backend"), "triton")
WRITTEN |= {"kv_cache_dtype": "fp8_e4m3", "quantization": "fp8", "dtype": "bfloat16"}
WRITTEN |= {"enforce_eager": True, "enable_expert_parallel": True, "cpu_offload_gb": 2}
# Values for other vendors' hardware, and for models outside our list.
FOREIGN = {
    *("ascend", "ascend_fuseep", "ascend_ops", "ernie55", "halops", "intel_amx", "intel_xpu"),
    *("llada2_cfg_flashinfer", "minicpm_flashattn", "minicpm_flashinfer", "mlu", "mlx_q4"),
    *("mlx_q8", "modelslim", "mxfp_w4a8", "qsa", "unlimited_ocr_v2", "xpu_scaled_mm"),
}


def resolve(folder):
    from sglang.cli.serve import _normalize_positional_model_path
    from sglang.srt.environ import envs
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import REMOVED_FLAGS, ServerArgs, prepare_server_args

    load_plugins()
    ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
    actions = {name: parser._option_string_actions[it[1]] for name, it in line.OPTIONS.items()}

    def both(options, model, arguments):
        resolved = prepare_server_args(_normalize_positional_model_path(arguments)[0])
        theirs = {name: getattr(resolved, action.dest) for name, action in actions.items()}
        theirs["enable_lora"] = bool(resolved.lora_paths)
        given = {name: it for name, it in theirs.items() if it is not None}
        given = {name: it.lower() if isinstance(it, str) else it for name, it in given.items()}
        theirs = Options("sglang", **given, enable_expert_parallel=resolved.ep_size > 1)
        switches = arguments.count("--enable-mlafuse")
        return [
            vars(options) | {"model": model},
            vars(theirs) | {"model": resolved.model_path},
            switches,
        ]

    found = []
    for words in written_out(SGLANG, Path(folder)):
        read, printed = both_ways(words, "sglang")
        found.append(both(read.options, read.source.model, printed))
    model, options = f"{folder}/dense", Options("sglang", **WRITTEN)
    found.append(
        both(options, model, shlex.split(explain(model, GPUS["sm90"], options).command)[2:])
    )
    return {
        "lines": found,
        "misread": misread_flags(parser, line.parser()),
        "removed": list(REMOVED_FLAGS),
        "variables": dir(envs),
        "choices": {name: list(action.choices or ()) for name, action in actions.items()},
    }


@pytest.fixture(scope="module")
def resolved(tmp_path_factory):
    return run_in_subprocess(resolve, tmp_path_factory.mktemp("lines"))


@pytest.mark.parametrize("index", range(len(SGLANG)))
def test_sglang_takes_the_printed_command_and_reads_what_we_do(resolved, index):
    ours, theirs, switches = resolved["lines"][index]
    assert (ours, switches) == (theirs, 1)


def test_sglang_takes_a_command_that_is_written_from_flags(resolved):
    ours, theirs, switches = resolved["lines"][-1]
    assert (ours, switches) == (theirs | {"enforce_eager": True}, 1)


def test_no_flag_or_variable_of_sglang_is_misread(resolved):
    assert resolved["misread"] == []
    assert sorted(line.REMOVED) == sorted(resolved["removed"])
    assert set(line.UNFOLLOWED_VARIABLES) <= set(resolved["variables"])


@pytest.mark.parametrize("option", sorted(Sglang.CHOICES.keys() - {"speculative_algorithm"}))
def test_we_know_the_values_that_sglang_has_for_our_gpus(resolved, option):
    theirs = set(resolved["choices"][option]) - FOREIGN - {"auto", "none"}
    assert theirs <= set(Sglang.CHOICES[option]) and theirs
