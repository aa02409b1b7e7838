"""Whatever one engine does, the others are measured and saved."""

import json
import tarfile
from pathlib import Path

import pytest

import measure
from benchmarking.scripted_driver import Scripted
from whole_step import results
from whole_step.cases import Case, Prefill
from whole_step.driver import Job
from whole_step.launches import HOSTS, Host, Launch
from whole_step.ranks import RANKS
from whole_step.schedule import Schedule
from whole_step.traces import Kernel

STEP_MS = {"1": 1.0, "4": 4.0, "16": 16.0, "64": 64.0, "1@8192": 1.0, "1@32768": 1.0}
DECODE = {case: [time_ms] * 5 for case, time_ms in STEP_MS.items()}
BUSY = {"4096": [4.096] * 2, "256": [0.256] * 2}
LATE = "not done before the deadline"


def driver(folder, *, model="r1", **script):
    launch = Launch(title="Default", arguments=script)
    job = Job(host="vllm", model_name=model, launch_name="", rank=RANKS[model], launch=launch)
    return Scripted(job, folder)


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
    for row in rows.values():
        assert (row.decode_ms, row.prefill_busy_ms) == (DECODE, BUSY)
        assert {key: len(samples) for key, samples in row.prefill_wall_ms.items()} == {
            "4096": 3,
            "256": 15,
        }
    assert rows["mlafuse"].fused_layers == {"rope_store": 2}
    assert rows["mlafuse"].checks_s == 1.5
    assert "mlafuse is strict: 1" in rows["mlafuse"].plugin_log
    assert rows["mlafuse"].memory_gib == {"allocated": 1.0, "reserved": 2.0}
    traced = {key: [Kernel("gemm", 0.0, 1.0, 0)] for key in ("1", "4", "16")}
    assert results.load(tmp_path / "run.json").kernels == {
        "r1/default": traced,
        "r1/mlafuse": traced,
    }
    with tarfile.open(tmp_path / "run.logs.tar.xz") as logs:
        assert "r1/mlafuse.plan.json" in logs.getnames()


def test_a_failure_costs_only_its_own_figure(run):
    status, rows = run(
        *("--hang-after", "3"),
        never={"start": "raise"},
        raises={"decode 4": "raise"},
        exits={"prompt 32768": "exit"},
        breaks={"decode 1@8192": "break"},
        short={"prompt 256": "exit"},
        hangs={"busy time": "hang"},
        mlafuse={"no_plan": True},
    )
    assert status == 1
    assert rows.pop("never").errors == {"start": "RuntimeError: a fault in config.json"}
    assert {launch: list(row.errors) for launch, row in rows.items()} == {
        "raises": ["decode 4"],
        "exits": ["long prompt 1@32768"],
        "breaks": ["long decode 1@8192"],
        "short": ["rehearsal 256"],
        "hangs": ["busy time"],
        "mlafuse": ["plan"],
    }
    lost = {launch: DECODE.keys() - row.decode_ms.keys() for launch, row in rows.items()}
    assert list(lost.values()) == [{"4"}, {"1@32768"}, {"1@8192"}, set(), set(), set()]
    busy = {launch: list(row.prefill_busy_ms) for launch, row in rows.items()}
    assert busy == {launch: list(BUSY) for launch in rows} | {"short": ["4096"], "hangs": []}


def test_a_sparse_model_prefills_one_long_prompt_for_all_its_long_cases(run, tmp_path):
    status, rows = run("--models", "glm-5.1", default={})
    assert status == 0
    assert rows["default"].prefill_busy_ms == BUSY | {"4096@28672": [32.768] * 2}
    assert list(rows["default"].prefill_wall_ms) == ["4096", "256", "4096@28672"]
    with tarfile.open(tmp_path / "run.logs.tar.xz") as logs:
        log = logs.extractfile("glm-5.1/default.log").read()
    assert log.count(b"of 28672 tokens") == 1
    assert b"of 8192 tokens" not in log


def test_a_prefix_that_the_host_has_evicted_is_refused(tmp_path):
    with pytest.raises(RuntimeError, match="had 64 of 28672 tokens"):
        driver(tmp_path, model="v3.2", cached=64).time_prefill(Prefill(4096, cached=28672))


def test_dispensable_cases_can_be_left_out(run, tmp_path):
    status, rows = run("--without", "long-decode", "kernels", default={})
    assert status == 0
    assert list(rows["default"].decode_ms) == ["1", "4", "16", "64"]
    assert rows["default"].prefill_busy_ms == BUSY
    assert not results.load(tmp_path / "run.json").kernels


def test_an_engine_gives_up_long_contexts_and_kernels_for_one_that_waits(run, monkeypatch):
    monkeypatch.setattr(Schedule, "_left_s", lambda _: 20.0)
    _, rows = run("--at-once", "1", first={}, second={})
    assert rows["first"].errors == {"long decode": LATE, "kernels": LATE}
    assert [row.prefill_busy_ms for row in rows.values()] == [BUSY, BUSY]
    assert rows["second"].errors == {}


def test_an_engine_that_never_starts_is_left_behind(run):
    _, rows = run("--start-within", "1", hangs={"start": "hang"})
    assert "no answer" in rows["hangs"].errors["start"]


def test_a_slow_start_is_stopped_while_the_others_are_measured(run, monkeypatch):
    measure_alone, states = Schedule._measure, set()

    def watched(schedule, engines):
        measure_alone(schedule, engines)
        slow, other = schedule._engines
        states.add(Path(f"/proc/{slow.running._process.pid}/stat").read_text().split()[2])
        # The deadline is now near, and it comes as soon as the other engine has finished.
        monkeypatch.setattr(Schedule, "_left_s", lambda _: 2.0 if other.tasks[3:] else 0.0)

    monkeypatch.setattr(Schedule, "_measure", watched)
    _, rows = run(slow={"start": "hang"}, default={})
    assert "T" in states
    assert rows["slow"].errors == {"start": "not done before the deadline"}
    assert list(rows["default"].decode_ms) == ["1", "4", "16", "64"]
    assert rows["default"].prefill_busy_ms == BUSY
    assert rows["default"].errors == {"long decode": LATE, "kernels": LATE}


def test_nothing_is_measured_until_the_awaited_file_exists(run, tmp_path, monkeypatch):
    prepare, file, seen = Schedule._prepare, tmp_path / "go", []

    def watched(schedule):
        prepare(schedule)
        [row] = results.load(tmp_path / "run.json").rows
        if row.ready_s is not None and not file.exists():
            seen.append(row.decode_ms)
            file.touch()

    monkeypatch.setattr(Schedule, "_prepare", watched)
    status, _ = run("--wait-for", str(file), "--keep", str(tmp_path / "kept"), default={})
    assert (status, seen) == (0, [{}])
    assert (tmp_path / "kept/scripted/r1/default/config.json").exists()


def test_what_the_deadline_cuts_off_is_recorded_as_missing(run):
    status, rows = run("--deadline", "0", default={})
    assert status == 1
    assert rows["default"].errors == {"start": "not done before the deadline"}


def test_a_figure_is_saved_before_the_next_is_measured(run, tmp_path):
    run(default={"decode 4": "peek", "out": tmp_path / "run.json"})
    with tarfile.open(tmp_path / "run.logs.tar.xz") as logs:
        saved = logs.extractfile("r1/default.log").read().partition(b"saved so far: ")[2]
    assert json.loads(saved.splitlines()[0])["rows"][0]["decode_ms"] == {"1": DECODE["1"]}


def test_a_model_whose_output_has_collapsed_is_refused(tmp_path):
    with pytest.raises(RuntimeError, match="only one token"):
        driver(tmp_path, tokens=[0, 0, 0]).rehearse(Case(1))


def test_launches_start_in_the_order_given_and_only_where_they_apply():
    launches = ["glm-5.1/deep-gemm", "opt-in", "deep-gemm"]
    jobs = measure.choose_jobs("vllm", models=["r1", "glm-5.1"], launches=launches)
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
