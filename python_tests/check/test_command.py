import re
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch

from distorting import distorted
from mlafuse import ops
from mlafuse.check import command
from mlafuse.fusions import Fusion
from mlafuse.fusions.norm_quant import trial as norm_trial
from mlafuse.hardware import GPUS
from mlafuse.plan import Kernels
from mlafuse.prove import trials
from mlafuse.runtime import backends, library, registry
from mlafuse.runtime.library import Library
from mlafuse.settings import Backend
from mlafuse_entrypoints.cli import main


def without(packages, subcommand):
    script = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({packages}));"
        "runpy.run_module('mlafuse_entrypoints.cli', run_name='__main__')"
    )
    return subprocess.run(
        [sys.executable, "-c", script, subcommand], capture_output=True, text=True
    )


@pytest.mark.parametrize("subcommand", ["check", "bench"])
def test_without_torch_the_message_says_how_to_get_it(subcommand):
    done = without(["torch"], subcommand)
    assert (done.returncode, "mlafuse[alone]" in done.stderr) == (2, True)


def test_check_needs_no_host():
    done = without(["vllm", "sglang"], "check")
    assert done.returncode == 0, done.stderr
    assert done.stdout.endswith("Fused and unfused agree.\n")


def test_the_report_shows_settings_but_not_the_api_key(monkeypatch):
    monkeypatch.setenv("MLAFUSE_API_KEY", "sk-secret")
    monkeypatch.setenv("MLAFUSE_STRICT", "1")
    assert list(command._machine(torch.device("cpu")))[-1] == "Settings: MLAFUSE_STRICT=1"


@pytest.fixture
def on_an_amd_gpu(wave64):
    """Its native kernels run on the CPU, and Triton is absent."""
    loaded = {Backend.NATIVE: wave64, Backend.REFERENCE: backends.REFERENCE}
    registry.forget()
    with (
        patch.object(library, "gpu_of", return_value=GPUS["gfx942"]),
        patch.object(backends, "installed_kernels", lambda *_: Kernels(triton_failure="no Triton")),
        patch.object(backends, "load", lambda backend, _: loaded[backend]),
        patch("torch.cuda.is_available", return_value=False),
        patch.object(norm_trial, "_BRIEF_BATCHES", (3,)),
    ):
        yield


def test_every_kernel_is_reported(on_an_amd_gpu, capsys):
    assert command.run() == 0
    report = capsys.readouterr().out
    assert report.splitlines()[0].endswith("gfx942")
    assert "The triton back end cannot run: no Triton." in report
    passed = set(re.findall(r"^(\w+)\(.*\) +\w+ +ok$", report, re.MULTILINE))
    hoppers = {"decode_prologue", "moe_block", "mlp", "decode_attention", "sparse_attention"}
    hoppers |= {"linear", "hyper_connection", "input_projections", "window_query"}
    hoppers |= {"window_attention", "grouped_output", "int4_moe_block", "mxfp4_moe_block"}
    functions = {name for name in ops.__all__ if name.islower()}
    assert passed >= {*functions, "every_fp8", "every_fp4"} - hoppers


def test_a_kernel_that_the_layer_does_not_use_fails_the_report(on_an_amd_gpu, capsys):
    every = [
        trial
        for trial in trials.every_kernel(GPUS["gfx942"], Backend.NATIVE)
        if "gather" in str(trial)
    ]
    with (
        distorted(Library, "gather_kv", lambda call: None),
        patch.object(trials, "every_kernel", lambda *_: every),
        patch.object(command, "_CASES", command._CASES[:1]),
    ):
        assert command.run() == 1
    assert re.search(r"gather_kv.* bfloat16 +FAILED, is off by", capsys.readouterr().out)


@pytest.mark.gpu
def test_this_gpu_passes(capsys):
    assert command.run() == 0
    report = capsys.readouterr().out
    assert ("decode_prologue(" in report) == report.splitlines()[0].endswith("sm90")


def test_a_wrong_rope_fails(capsys):
    right = ops.rope_store
    with patch.object(
        ops, "rope_store", lambda *args, **options: right(*args, neox=True, **options)
    ):
        assert main(["check"]) == 1
    assert "FAILED: 6 of 6 cases" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("variable", "valid"),
    [
        ("MLAFUSE_BACKEND", "auto, native, triton, reference"),
        ("MLAFUSE_DISABLE", ", ".join(Fusion)),
        ("MLAFUSE_STRICT", "1, true, 0, false"),
    ],
)
def test_an_unknown_setting_exits_2(monkeypatch, capsys, variable, valid):
    monkeypatch.setenv(variable, "fast")
    assert main(["check"]) == 2
    assert f"{variable}: unknown value 'fast'; valid values are {valid}" in capsys.readouterr().err


def test_a_back_end_that_cannot_run_fails(monkeypatch, capsys):
    monkeypatch.setenv("MLAFUSE_BACKEND", "triton")
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    assert main(["check"]) == 1
    assert "the triton back end cannot run" in capsys.readouterr().out
