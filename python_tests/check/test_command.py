import subprocess
import sys
from unittest.mock import patch

import pytest

from mlafuse import ops
from mlafuse.check import command
from mlafuse_entrypoints.cli import main


def test_check_needs_no_host():
    script = (
        "import runpy, sys; sys.modules.update(vllm=None, sglang=None);"
        "runpy.run_module('mlafuse_entrypoints.cli', run_name='__main__')"
    )
    done = subprocess.run([sys.executable, "-c", script, "check"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.endswith("Fused and unfused agree.\n")


def test_the_kernels_pass(device):
    assert command.run() == 0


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
        ("MLAFUSE_DISABLE", "input_norm_quant, input_norm, q_norm_quant"),
        ("MLAFUSE_STRICT", "1, true, 0, false"),
    ],
)
def test_an_unknown_setting_exits_2(monkeypatch, capsys, variable, valid):
    monkeypatch.setenv(variable, "fast")
    assert main(["check"]) == 2
    assert f"{variable}: unknown value 'fast'; valid values are {valid}" in capsys.readouterr().err


def test_a_back_end_that_cannot_run_fails(monkeypatch, capsys):
    monkeypatch.setenv("MLAFUSE_BACKEND", "triton")
    assert main(["check"]) == 1
    assert "the triton back end cannot run" in capsys.readouterr().out
