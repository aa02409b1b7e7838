"""`mlafuse explain -- LAUNCH`. The hosts' own parsers are in test_*_lines.py."""

import json
import shlex

import pytest

from configs import A_PARTS, cache_as, fp8, model, names, write
from explain.test_command import in_fresh_python
from mlafuse_entrypoints.cli import main

MOE = {"moe_intermediate_size": 256, "num_experts_per_tok": 2, "n_shared_experts": 1}
MOE |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "hidden_size": 7168}


@pytest.fixture
def launch(capsys, tmp_path, monkeypatch):
    """Explains a line, in a folder that holds the model `m`. It gives the JSON, or the error."""
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "m", model(fp8(), **MOE))

    def explain(line, gpu="H200", quoted=False):
        words = [line] if quoted else shlex.split(line)
        status = main(["explain", "--gpu", gpu, "--json", "--", *words])
        out, error = capsys.readouterr()
        assert status == (2 if error else 0)
        return error or json.loads(out)

    return explain


def plan(found):
    return {
        key: found[key] for key in ("verdict", "layers", "kv_cache", "attention_backend", "moe")
    }


@pytest.mark.parametrize(
    ("line", "gpu", "flags"),
    [
        (
            "vllm serve m -tp 8 --kv_cache_dtype=fp8",
            "H200",
            "--tensor-parallel-size 8 --kv-cache-dtype fp8",
        ),
        ("VLLM_ROCM_USE_AITER=1 vllm serve m", "MI300X", "--aiter"),
        ("VLLM_ROCM_USE_AITER=1 vllm serve m", "H200", ""),
        ("env VLLM_BATCH_INVARIANT=1 uv run /opt/bin/vllm serve m", "H200", "--batch-invariant"),
        ("vllm serve m -O 0", "H200", "--enforce-eager"),
        ("""vllm serve m -ac '{"hisparse_config": {}}'""", "H200", "--enable-hisparse"),
        ("vllm serve m --offload-group-size 4", "H200", "--cpu-offload-gb 1"),
        ("sglang serve m --enable-eplb", "H200", "--host sglang --enable-expert-parallel"),
        ("SGLANG_USE_AITER=true sglang serve m", "MI355X", "--host sglang --aiter"),
        (
            "python -u -m sglang.launch_server --model m --tp 8 --dp 8 --enable-dp-attention",
            "H200",
            "--host sglang --tensor-parallel-size 8 --attn-dp-size 8",
        ),
        (
            "sglang serve m --tp 8 --enable-prefill-cp --cp-strategy zigzag",
            "H200",
            "--host sglang --tensor-parallel-size 8 --prefill-context-parallel-size 8",
        ),
    ],
)
def test_a_launch_gets_the_plan_of_the_flags_that_mean_the_same(launch, run, line, gpu, flags):
    assert plan(launch(line, gpu)) == plan(
        json.loads(run("m", *flags.split(), "--json", gpu=gpu)[1])
    )


@pytest.mark.parametrize(
    ("gpu", "flags"),
    [
        ("H200", "--quantization fp8_per_channel --enable-lora --cpu-offload-gb 4.5"),
        (
            "H200",
            "--quantization fp8_per_block --tensor-parallel-size 2 --attention-backend flashmla",
        ),
        ("MI300X", "--aiter"),
        ("H200", "--host sglang --enforce-eager --enable-expert-parallel --linear-backend triton"),
    ],
)
def test_a_printed_command_explains_to_the_same_plan(launch, run, monkeypatch, gpu, flags):
    write("m", model(fp8(ignored_layers=names(1, *A_PARTS, "q_b_proj"))))
    monkeypatch.setenv("MLAFUSE_DISABLE", "indexer")
    first = json.loads(run("m", *flags.split(), "--json", gpu=gpu)[1])
    monkeypatch.delenv("MLAFUSE_DISABLE")
    again = launch(first["command"], gpu)
    assert plan(again) == plan(first)
    assert sorted(shlex.split(again["command"])) == sorted(shlex.split(first["command"]))


def test_other_flags_are_listed_once_without_their_values(launch):
    found = launch("vllm serve m --port 1 --api-key=secret -asc 2 --port 2 --eplb-config.a 1")
    assert found["ignored_flags"] == ["--port", "--api-key", "-asc", "--eplb-config"]


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("VLLM_USE_DEEP_GEMM=0 vllm serve m", "VLLM_USE_DEEP_GEMM"),
        ("vllm serve m -cc.custom_ops+ +quant_fp8", "--compilation-config.custom_ops"),
        ("vllm serve m -cc.mode 1", "--compilation-config.mode"),
        ("sglang serve m --dsa-decode-backend fa3", "--dsa-decode-backend"),
    ],
)
def test_what_may_change_the_plan_is_not_called_harmless(launch, line, named):
    found = launch(line)
    assert found["ignored_flags"] == [] and f"leaves out {named}," in found["notes"][-1]


@pytest.mark.parametrize(
    ("line", "command"),
    [
        ("A='b c' sglang serve m --tp 2", "A='b c' sglang serve m --tp 2 --enable-mlafuse"),
        (
            "sglang serve m --tp 8 --dp=8 --enable-dp-attention",
            "sglang serve m --tp 8 --attn-dp-size 8 --enable-mlafuse",
        ),
        ("sglang serve m --show-time-cost", ""),
        ("sglang serve \\\r\n  m \\\n  --tp 2", "sglang serve m --tp 2 --enable-mlafuse"),
        ("export A=1 && sglang serve m --port $PORT > log 2>&1 &", ""),
    ],
)
def test_the_command_is_the_users_own_or_else_there_is_only_the_switch(launch, line, command):
    found = launch(line, quoted=True)
    assert (found["command"], found["switch"]) == (command, "--enable-mlafuse")


@pytest.mark.parametrize(
    "flags",
    [
        "--enable-lora",
        "--enable-hisparse",
        "--enable-dbo",
        "--tensor-parallel-size 2 --prefill-context-parallel-size 2",
        "--speculative-algorithm eagle --speculative-eagle-topk 4",
    ],
)
def test_no_command_is_made_up_for_a_feature_that_needs_more_flags(launch, run, flags):
    out = run("m", "--host", "sglang", *flags.split())[1]
    assert out.endswith("Add to your launch\n  --enable-mlafuse\n") and "serve" not in out


def test_the_launch_may_change_the_config_and_our_settings(launch):
    found = launch("MLAFUSE_DISABLE=concat_k vllm serve m --hf-overrides.num_hidden_layers 2")
    assert len(found["layers"]) == 2 and "concat_k" not in found["verdict"]["fusions"]
    assert not launch("sglang serve m --enable-torch-compile")["verdict"]["supported"]
    split = launch("sglang serve m --decode-attention-backend flashmla")
    assert split["attention_backend"] == "fa3 and flashmla"
    assert "rope_store" not in split["verdict"]["fusions"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_counts_and_the_line_wins(launch, tmp_path, encoding):
    text = "model: m\r\nkv_cache_dtype: fp8\r\nenforce-eager: false\r\nport: 1\r\n"
    (tmp_path / "c.yaml").write_bytes(text.encode(encoding))
    assert plan(launch("vllm serve --config c.yaml")) == plan(
        launch("vllm serve m --kv-cache-dtype fp8")
    )
    assert (
        launch("vllm serve m --config c.yaml --kv-cache-dtype auto")["kv_cache"]["layout"]
        == "16-bit"
    )


def test_the_launch_s_revision_is_the_one_that_is_read(tmp_path):
    cache_as("someone/tiny", tmp_path, model(fp8()))
    (tmp_path / "models--someone--tiny/refs/main").rename(
        tmp_path / "models--someone--tiny/refs/v2"
    )
    found = in_fresh_python("vllm serve someone/tiny --revision v2", HF_HUB_CACHE=str(tmp_path))
    assert found.stdout.startswith("Supported"), found.stderr


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("tgi serve m", "or after -- a launch with `vllm serve`"),
        ("vllm serve", "no model was found"),
        ("vllm serve --port 8000 m", "put it before the flags, or after --model"),
        ("vllm serve m -tp eight", "-tp: invalid int value: 'eight'"),
        ("vllm serve m -tp", "expected one argument"),
        ("vllm serve m --speculative-config {method:mtp}", "not valid JSON; is it quoted?"),
        ("vllm serve m --speculative-config.method", "has no value"),
        ("vllm serve m --additional-config []", "expected a JSON object"),
        (
            "vllm serve m --quantization-config.targets 1",
            "--quantization-config: targets: expected",
        ),
        ("vllm serve m --config absent.yaml", "--config absent.yaml: [Errno 2]"),
        ("vllm serve m --config m/config.json --moe-backend nope", "--moe-backend: unknown value"),
        ("MLAFUSE_BACKEND=fast vllm serve m", "MLAFUSE_BACKEND: unknown value"),
        ("sglang serve m --attention-backend trtllm_mla", "it needs sm100"),
        ("sglang serve m --decode-attention-backend aiter", "it needs gfx"),
        ("sglang serve m --tp 8 --dp 3 --enable-dp-attention", "must be a multiple"),
        ("sglang serve m --dp 0 --enable-dp-attention --enable-prefill-cp", "at least 1"),
    ],
)
def test_a_launch_that_cannot_be_read_exits_2(launch, line, said):
    assert said in launch(line)


def test_host_settings_do_not_go_beside_a_launch(launch, capsys):
    assert main(["explain", "--gpu", "H200", "--enable-lora", "--", "vllm", "serve", "m"]) == 2
    assert "--enable-lora: with a launch, the host's flags go inside it" in capsys.readouterr().err
