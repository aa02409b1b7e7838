"""What `mlafuse explain` prints."""

import json
import os
import shlex
import subprocess
import sys

import pytest

from configs import A_PARTS, cache_as, fp8, model, modelopt_file, names, write


def test_json_holds_the_documented_keys(run, tmp_path):
    status, out, _ = run(write(tmp_path, model(fp8())), "--kv-cache-dtype", "FP8", "--json")
    plan = json.loads(out)
    layer = plan["layers"][0]
    assert (status, plan["fp8_dtype"], plan["kv_cache"]["layout"]) == (0, "float8_e4m3fn", "fp8")
    assert (layer["index"], layer["mla"], layer["input_quant"]) == (0, True, "fp8-group128")
    assert layer["input_projection"] == "fused_qkv_a_proj"
    assert layer["fusions"]["input_norm_quant"]["enabled"] is True
    assert plan["moe"] == {"selected": "triton", "rejected": {}}


def test_the_table_groups_equal_layers(run, tmp_path):
    config = model(fp8(ignored_layers=names(3, *A_PARTS)), num_nextn_predict_layers=1)
    _, out, _ = run(write(tmp_path, config))
    titles = [line.partition(":")[0] for line in out.splitlines() if "fused_qkv_a_proj (" in line]
    assert titles == ["Layers 0-2, 4-5", "Layer 3", "Draft layer 6"]
    assert "input_norm_quant  off  fused_qkv_a_proj takes 16-bit input" in out
    assert "1,152 bytes per token in a layer, 6,912 in all 6" in out


def test_a_config_file_stands_for_its_folder(run, tmp_path):
    write(tmp_path, model(), modelopt_file("FP8"))
    assert run(tmp_path / "config.json") == run(tmp_path)
    assert "fp8-static" in run(tmp_path)[1]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (
            "--aiter --tensor-parallel-size 8 --kv-cache-dtype fp8",
            """MLAFUSE_DISABLE=concat_k VLLM_ROCM_USE_AITER=1 vllm serve MODEL --additional-config
            '{"mlafuse": true}' --kv-cache-dtype fp8 --tensor-parallel-size 8""",
        ),
        (
            "--host SGLang --tensor-parallel-size 8 --kv-cache-dtype fp8",
            """MLAFUSE_DISABLE=concat_k sglang serve --model-path MODEL --enable-mlafuse
            --kv-cache-dtype fp8_e4m3 --tp-size 8""",
        ),
    ],
)
def test_the_command_carries_settings_and_quotes_the_path(
    run, tmp_path, monkeypatch, flags, expected
):
    monkeypatch.setenv("MLAFUSE_DISABLE", "concat_k")
    folder = write(tmp_path / "it's $(a); model", model(fp8()))
    _, out, _ = run(folder, *flags.split(), gpu="mi300x")
    words = [folder if word == "MODEL" else word for word in shlex.split(expected)]
    assert shlex.split(out.splitlines()[-1]) == words


def test_without_gpu_the_driver_is_asked(run, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    write(tmp_path, model())
    status, _, error = run(tmp_path, gpu=None)
    assert (status, "--gpu" in error) == (2, True)
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 10.3\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    assert "on sm103" in run(tmp_path, gpu=None)[1]


def in_fresh_python(*arguments, **environment):
    """The finished process; its last line of errors lists the packages that it imported."""
    script = (
        "import sys; from mlafuse_entrypoints.cli import main; status = main(sys.argv[1:]);"
        "print(*{name.partition('.')[0] for name in sys.modules}, file=sys.stderr);"
        "sys.exit(status)"
    )
    command = [sys.executable, "-c", script, "explain", *arguments, "--gpu", "H100"]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"} | environment
    return subprocess.run(command, capture_output=True, text=True, env=environment)


@pytest.mark.parametrize("host", ["vllm", "sglang"])
def test_nothing_heavy_is_imported_and_no_checkpoint_code_runs(tmp_path, host):
    write(tmp_path, model(fp8(), auto_map={"AutoConfig": "custom.Config"}))
    (tmp_path / "custom.py").write_text("raise SystemExit(9)")
    done = in_fresh_python(str(tmp_path), "--host", host)
    imported = set(done.stderr.split())
    assert (done.returncode, "mlafuse" in imported) == (0, True)
    assert not imported & {"torch", "vllm", "sglang", "transformers", "huggingface_hub"}


def test_a_hub_id_is_read_through_the_hub_s_cache(tmp_path):
    cache_as("someone/tiny", tmp_path, model(), modelopt_file("FP8"))
    found = in_fresh_python("someone/tiny", HF_HUB_CACHE=str(tmp_path))
    assert "fp8-static" in found.stdout
    assert "vllm serve someone/tiny " in found.stdout
    missing = in_fresh_python("someone/absent", HF_HUB_CACHE=str(tmp_path))
    assert (missing.returncode, "someone/absent: no such file" in missing.stderr) == (2, True)
