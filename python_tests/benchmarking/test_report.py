"""Ratios, tables and the chart follow from the raw results."""

from itertools import accumulate, repeat
from pathlib import Path
from xml.etree import ElementTree

import pytest

from whole_step import chart, pages, ratios, results, tables
from whole_step.results import Row, Run, Workload
from whole_step.traces import Kernel

ROOT = Path(__file__).parents[2]


def row(launch, one, four, prefill):
    return Row(
        model="model",
        launch=launch,
        title=launch,
        plugin=launch.startswith("mlafuse"),
        decode_ms={"1": [one, one, 99.0], "4": [four]},
        prefill_busy_ms={"32": [prefill]},
    )


@pytest.fixture
def run():
    workload = Workload(
        title="Model",
        layers=3,
        sparse=False,
        world_size=8,
        context_tokens=16,
        batch_sizes=[1, 4],
        prefill_tokens=32,
    )
    rows = [
        row("default", 12.0, 9.0, 100.0),
        row("opt-in", 10.0, 20.0, 110.0),
        row("mlafuse", 8.0, 10.0, 50.0),
        row("mlafuse-opt-in", 5.0, 5.0, 40.0),
    ]
    return Run(host="Host", date="2000-01-01", models={"model": workload}, rows=rows, gpu="GPU")


def test_the_headline_is_default_flags_against_the_best_stock_of_each_case(run):
    [headline] = ratios.headlines([run])
    assert headline.ratios == {"Decode, 1": 1.25, "Decode, 4": 0.9, "Prefill, 32": 2.0}


def test_the_table_and_the_chart_show_a_loss_and_the_missing_all_reduces(run):
    table = tables.headline([run], chart="chart.svg")
    assert "| 1.25x | 0.90x | 2.00x |" in table
    assert "no all-reduce" in " ".join(table.split())
    labels = list(ElementTree.fromstring(chart.draw([run])).itertext())
    assert {"1.25x", "0.90x", "2.00x"} <= set(labels)
    assert any("without its all-reduces" in label for label in labels)


def test_a_stock_launch_that_failed_is_named_beside_the_headline(run):
    run.rows[1].decode_ms = {}
    assert "missing figures: opt-in" in tables.headline([run], chart="chart.svg")


def test_an_engine_that_left_no_plan_gives_no_headline(run):
    run.rows[2].errors["plan"] = "no file"
    assert ratios.headlines([run])[0].ratios == {}


def test_the_details_give_the_fusions_and_the_time_of_the_checks(run):
    run.rows[2].fused_layers = {"rope_store": 3, "projections": 2, "indexer": 0}
    run.rows[2].checks_s = 1.5
    note = "fused `rope_store`, `projections` (2 layers). Its start-up checks took 1.5 s."
    assert note in tables.details([run])


def test_long_contexts_caches_and_memory_are_in_the_details_alone(run):
    run.models["model"].long_contexts = [8192]
    run.rows.append(row("mlafuse-fp8", 4.0, 20.0, 50.0))
    for engine, time_ms in zip(run.rows, (9.0, 12.0, 6.0, 6.0, 3.0), strict=True):
        engine.decode_ms["1@8192"] = [time_ms]
    run.rows[2].memory_gib = {"allocated": 7.0, "reserved": 7.5}
    details = tables.details([run])
    assert "| Decode, 1 at 8,192 |" in details
    assert "| 1.50x, 6.00 ms | 2.00x, 50.00 ms | 7.00 (7.50) |" in details
    assert "FP8 against 16-bit cache | 2.00x | 0.50x | 2.00x | 1.00x |" in details
    assert list(ratios.headlines([run])[0].ratios) == ["Decode, 1", "Decode, 4", "Prefill, 32"]


def test_prefills_are_compared_with_the_best_stock_of_either_cache_and_with_the_same_flags(run):
    run.models["model"].short_prefill_tokens, run.models["model"].prefix_tokens = 8, 64
    run.rows += [row("fp8", 1.0, 1.0, 160.0), row("mlafuse-fp8", 1.0, 1.0, 80.0)]
    walls = {"default": 120.0, "opt-in": 110.0, "mlafuse": 100.0, "fp8": 165.0, "mlafuse-fp8": 55.0}
    for engine in run.rows:
        if wall := walls.get(engine.launch):
            engine.prefill_wall_ms = {"32": [wall, 999.0, wall]}
    run.rows[4].prefill_busy_ms["32@64"], run.rows[2].prefill_busy_ms["32@64"] = [300.0], [200.0]
    assert tables.prefill_headline([run]).splitlines()[:4] == [
        "| Host | Model | GPU | Cache | Prefill, 32 | Prefill, 8 | Prefill, 32 after 64 |",
        "|---|---|---|---|---|---|---|",
        "| Host  | Model | GPU | 16-bit | 2.00x / 1.10x / 1.20x |  | 1.50x / - / - |",
        "| Host  | Model | GPU | FP8 | 1.25x / 2.00x / 3.00x |  |  |",
    ]
    assert "| mlafuse | 2.00x, 50.00 ms | 1.10x, 100.00 ms |  |  | 1.50x," in tables.details([run])


def test_the_moe_block_is_compared_with_the_best_stock_one(run):
    def step(*, attention_us, experts_us):
        names = "rms_norm", "flash_fwd", "gemm", "add_rms_norm", "fused_moe"
        durations = [1, attention_us, 1, 1, experts_us] * 8
        starts = accumulate([0, *durations])
        return {"4": list(map(Kernel, names * 8, starts, durations, repeat(0)))}

    run.kernels = {
        "model/default": step(attention_us=9, experts_us=5),
        "model/opt-in": step(attention_us=1, experts_us=7),
        "model/mlafuse": step(attention_us=1, experts_us=2),
    }
    assert tables.layer(run, "model").splitlines()[2:] == [
        "| 4 | opt-in | 1.0 (1) | 1.0 (1) | 1.0 (1) | 8.0 (2) | 11.0 (5) | 0.75x |",
        "| 4 | mlafuse | 1.0 (1) | 1.0 (1) | 1.0 (1) | 3.0 (2) | 6.0 (5) | 2.00x |",
    ]


def test_only_the_marked_regions_are_rewritten(run, tmp_path):
    def region(name):
        return f"<!-- whole-step {name}: begin -->\nstale\n<!-- whole-step {name}: end -->\n"

    for folder in ("docs", "benchmarks/results"):
        (tmp_path / folder).mkdir(parents=True)
    results.save_timings(run, tmp_path / "benchmarks/results/run.json")
    (tmp_path / "docs/benchmarks.md").write_text(
        "".join(map(region, ("headline", "prefill", "details")))
    )
    readme = tmp_path / "README.md"
    readme.write_text(f"before\n{region('headline')}after\n")
    text = pages.render(tmp_path)[readme]
    assert text.startswith("before\n") and text.endswith("after\n")
    assert "1.25x" in text and "stale" not in text

    readme.write_text("no markers\n")
    with pytest.raises(ValueError, match=r"README\.md needs a line"):
        pages.render(tmp_path)


def test_the_manual_shows_the_recorded_results():
    stale = [file.name for file, text in pages.render(ROOT).items() if file.read_text() != text]
    assert not stale, "run benchmarks/report.py"
