"""`explain` and the saved plan, among files, hubs and terminals as operators have them."""

import json
import logging
import subprocess
import sys
from unittest.mock import patch

import pytest

from configs import cache_as, explained, fp8, model, write
from explain.test_command import in_fresh_python
from mlafuse.errors import InputError
from mlafuse.explain import command, explain
from mlafuse.hardware import GPUS
from mlafuse.plan.report import save
from mlafuse_entrypoints.cli import main


def test_a_hub_that_cannot_be_asked_is_no_proof_of_an_unquantised_checkpoint(tmp_path):
    cache_as("someone/plain", tmp_path, model())
    done = in_fresh_python("someone/plain", HF_HUB_CACHE=str(tmp_path))
    assert (done.returncode, "cannot be had from the hub" in done.stderr) == (2, True)
    absent = tmp_path / "models--someone--plain/.no_exist" / ("1" * 40)
    absent.mkdir(parents=True)
    (absent / "hf_quant_config.json").touch()
    assert "an unquantised" in in_fresh_python("someone/plain", HF_HUB_CACHE=str(tmp_path)).stdout


def test_a_config_under_another_name_gets_no_command(tmp_path):
    write(tmp_path, model(fp8()))
    assert f"serve {tmp_path} " in explain(str(tmp_path / "config.json"), GPUS["sm90"]).command
    other = (tmp_path / "config.json").rename(tmp_path / "other.json")
    found = explain(str(other), GPUS["sm90"])
    assert found.command == "" and "config.json" in found.notes[-1]


def test_only_vllm_offloads_a_part_of_a_gib():
    assert explained(model(), cpu_offload_gb=4.5).command.endswith("--cpu-offload-gb 4.5")
    assert explained(model(), host="sglang", cpu_offload_gb=4.0).command.endswith("-gb 4")
    with pytest.raises(InputError, match="whole GiB"):
        explained(model(), host="sglang", cpu_offload_gb=4.5)
    with pytest.raises(InputError, match="expected at least 0, got nan"):
        explained(model(), cpu_offload_gb=float("nan"))


def test_an_interruption_is_a_message(capsys):
    with patch.object(command, "explain", side_effect=KeyboardInterrupt):
        assert main(["explain", "anything", "--gpu", "H100"]) == 130
    assert capsys.readouterr().err == "mlafuse: interrupted\n"


def test_a_full_disk_is_a_message(tmp_path):
    words = [sys.executable, "-m", "mlafuse_entrypoints.cli", "explain", write(tmp_path, model())]
    with open("/dev/full", "w") as full:
        done = subprocess.run([*words, "--gpu", "H100"], stdout=full, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (2, b"mlafuse: [Errno 28] No space left on device\n")


def test_the_plan_file_may_be_under_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    save(explained(model()), "~/plan.json", stage=1, log=logging.getLogger(__name__))
    assert json.loads((tmp_path / "plan.json.1").read_text())["host"] == "vllm"
