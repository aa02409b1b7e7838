"""Whatever one engine does, the others are measured and saved."""

import json
import tarfile

import pytest

import measure
from benchmarking.scripted_driver import Scripted
from whole_step import results
from whole_step.driver import Driver, Job
from whole_step.launches import HOSTS, Host, Launch
from whole_step.ranks import RANKS

DECODE = {"1": [1.0], "4": [4.0], "16": [16.0], "64": [64.0]}


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Measures a launch for each script, and returns the exit status and the rows by launch."""

    def measured(*options, **scripts):
        launches = {
            name: Launch(title=name, plugin=name.startswith("mlafuse"), arguments=script)
            for name, script in scripts.items()
        }
        host = Host(title="Host", driver="benchmarking.scripted_driver:Scripted", launches=launches)
        monkeypatch.setitem(HOSTS, "scripted", host)
        out = tmp_path / "run.json"
        status = measure.main(["scripted", "--models", "r1", "--out", str(out), *options])
        return status, {row.launch: row for row in results.load(out).rows}

    return measured


def test_a_run_keeps_the_figures_and_the_evidence(run, tmp_path):
    status, rows = run("--at-once", "1", default={}, mlafuse={})
    assert status == 0
    assert all(row.decode_ms == DECODE and row.prefill_busy_ms == 1 for row in rows.values())
    assert rows["mlafuse"].fused_layers == {"rope_store": 2}
    assert rows["mlafuse"].checks_s == 1.5
    assert "mlafuse is strict: 1" in rows["mlafuse"].plugin_log
    assert list(results.load(tmp_path / "run.json").kernels) == ["r1/default", "r1/mlafuse"]
    with tarfile.open(tmp_path / "run.logs.tar.xz") as logs:
        assert "r1/mlafuse.plan.json" in logs.getnames()


def test_a_failing_engine_costs_only_its_own_figures(run):
    status, rows = run(
        *("--hang-after", "5"),
        raises={"start": "raise"},
        exits={"decode": "exit"},
        hangs={"prefill": "hang"},
        mlafuse={"no_plan": True},
        default={},
    )
    assert status == 1
    assert rows["raises"].errors == {"start": "RuntimeError: a fault in config.json"}
    assert list(rows["exits"].errors) == ["decode"]
    assert rows["hangs"].errors == {"prefill": "no answer within 5 s"}
    assert list(rows["mlafuse"].errors) == ["plan"]
    assert rows["hangs"].decode_ms == rows["default"].decode_ms == DECODE
    assert not rows["default"].errors


def test_an_engine_that_never_starts_is_left_behind(run):
    _, rows = run("--patience", "1", hangs={"start": "hang"}, default={})
    assert "not ready" in rows["hangs"].errors["start"]
    assert rows["default"].decode_ms == DECODE


def test_what_the_deadline_cuts_off_is_recorded_as_missing(run):
    status, rows = run("--deadline", "0", default={})
    assert status == 1
    assert rows["default"].errors == {"start": "not started before the deadline"}


def test_a_figure_is_saved_before_the_next_is_measured(run, tmp_path):
    run(first={}, second={"decode": "peek", "out": tmp_path / "run.json"})
    with tarfile.open(tmp_path / "run.logs.tar.xz") as logs:
        saved = logs.extractfile("r1/second.log").read().partition(b"saved so far: ")[2]
    assert [row["decode_ms"] for row in json.loads(saved)["rows"]] == [DECODE, {}]


def test_a_model_whose_output_has_collapsed_is_refused(tmp_path):
    launch = Launch(title="Default", arguments={"tokens": [0, 0, 0]})
    job = Job(host="vllm", model_name="r1", launch_name="default", rank=RANKS["r1"], launch=launch)
    with pytest.raises(RuntimeError, match="only one token"):
        Driver.start(Scripted(job, tmp_path))


def test_launches_start_in_the_order_given_and_only_where_they_apply():
    launches = ["glm-5.1/deep-gemm", "opt-in", "deep-gemm"]
    jobs = measure.choose_jobs("vllm", models=list(RANKS), launches=launches)
    assert [job.name for job in jobs] == ["glm-5.1/deep-gemm", "r1/opt-in", "r1/deep-gemm"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--launches", "gemv"], "has no launch 'gemv'"),
        (["--launches", "v9/default"], "not for one of the models"),
        (["--models", "glm-5.1", "--launches", "opt-in"], "none of these launches"),
        (["--at-once", "0"], "at least 1"),
        (["--out", "run.txt"], "must end in .json"),
    ],
)
def test_bad_options(options, message, tmp_path, capsys):
    with pytest.raises(SystemExit):
        measure.main(["vllm", "--out", str(tmp_path / "run.json"), *options])
    assert message in capsys.readouterr().err
