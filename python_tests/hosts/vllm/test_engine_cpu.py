"""Real vLLM engines on the CPU, with the reference ops: the switch, the hooks and two ranks."""

import contextlib
import json
import re
from pathlib import Path

import pytest

import speculation
from cpu_engines import (
    ENGINE,
    ENVIRONMENT,
    MODEL,
    PHASES,
    SIZES,
    SPECULATION_SIZES,
    TWO_RANKS,
    WITH_A_DRAFT,
    CpuEngine,
)
from derived_models import lora_of
from engines import VARIANTS
from mlafuse.explain import explain
from mlafuse.hardware import GPUS
from models import MTP, write_checkpoint
from posing import run_in_subprocess
from speculation import eagle3, other_drafts, speculated
from teacher_forcing import distance, log_probabilities, with_fault, with_lora

pytestmark = pytest.mark.vllm

LAUNCHES = {name: VARIANTS[name] for name in ("stock", "stock-eager", "mlafuse", "mlafuse-eager")}
LAUNCHES["tensor parallel"] = TWO_RANKS | {"tensor_parallel_size": 2}
LAUNCHES["pipeline parallel"] = TWO_RANKS | {"pipeline_parallel_size": 2}


def _serve_all(folder):
    folder = Path(folder)
    model = write_checkpoint(folder / "model", "deepseek", "bf16", 3, **MODEL | MTP)
    results = {}
    for name, launch in LAUNCHES.items():
        log = folder / f"{name}.log"
        environment = {"MLAFUSE_PLAN_FILE": str(folder / f"plan {name}")}
        if name == "tensor parallel":  # A spawned rank must load the plugin for itself.
            environment["RANK_START_METHOD"] = "spawn"
        launch = launch | {"environment": environment}
        with contextlib.closing(CpuEngine(model, log, **ENGINE | launch)) as engine:
            results[name] = engine.call(log_probabilities, *SIZES) | {"log": log.read_text()}
            if name == "mlafuse-eager":
                results["broken"] = engine.call(with_fault, "rope", *SIZES)
    for name, draft in {"mtp": speculation.MTP, "eagle3": eagle3(model)}.items():
        arguments = ENGINE | draft | WITH_A_DRAFT
        for variant in ("stock-eager", "mlafuse"):
            log = folder / f"{name}-{variant}.log"
            with contextlib.closing(
                CpuEngine(model, log, **arguments | VARIANTS[variant])
            ) as engine:
                found = engine.call(speculated, *SPECULATION_SIZES)
                results[f"{name} {variant}"] = found | {"log": log.read_text()}
    for variant in ("stock-eager", "mlafuse-eager"):
        log, arguments = folder / f"lora-{variant}.log", ENGINE | {"enable_lora": True}
        with contextlib.closing(CpuEngine(model, log, **arguments | VARIANTS[variant])) as engine:
            found = engine.call(with_lora, lora_of(model), *SIZES)
            results[f"lora {variant}"] = found | {"log": log.read_text()}
    plans = {file.name: json.loads(file.read_text()) for file in folder.glob("plan *")}
    return results | {"plans": plans, "keys": list(explain(str(model), GPUS["sm90"]).as_json())}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("engines")
    caches = {"VLLM_CACHE_ROOT": str(folder / "cache")}
    return run_in_subprocess(_serve_all, folder, env=ENVIRONMENT | caches)


def _limit(results, phase):
    return 2 * distance(results["stock"], results["stock-eager"], phase)


@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize("name", [name for name in LAUNCHES if "stock" not in name])
def test_answers_agree_with_stock(results, name, phase):
    for fusion in ("rope_store", "projections"):
        assert re.search(rf"{fusion}: fused in (\d) of \1 layers", results[name]["log"])
    assert distance(results[name], results["stock"], phase) <= _limit(results, phase)


@pytest.mark.parametrize("phase", PHASES)
def test_a_broken_rope_is_noticed(results, phase):
    assert distance(results["broken"], results["stock"], phase) > _limit(results, phase)


@pytest.mark.parametrize("name", ["mtp", "eagle3"])
def test_target_verify_and_draft_layers_are_fused(results, name):
    got, want = results[f"{name} mlafuse"], results[f"{name} stock-eager"]
    assert "rope_store: fused in 4 of 4 layers" in got["log"]
    assert distance(got, want, "prefill") <= _limit(results, "prefill")
    assert got["verify"] <= _limit(results, "decode")
    assert other_drafts(got, want) <= 0.25  # a near tie may flip; a wrong draft flips nearly all


@pytest.mark.parametrize("phase", PHASES)
def test_lora_keeps_its_effect(results, phase):
    got, want = results["lora mlafuse-eager"], results["lora stock-eager"]
    assert re.findall(r"(\w+): fused in 3 of 3", got["log"]) == ["rope_store", "concat_k"]
    assert distance(want, results["stock"], phase) > 10 * _limit(results, phase)
    assert distance(got, want, phase) <= _limit(results, phase)


def test_the_running_plan_is_saved_as_explain_prints_it(results):
    plans = results["plans"]
    assert "plan stock" not in plans and list(plans["plan mlafuse"]) == results["keys"]
    stages = (plans[f"plan pipeline parallel{suffix}"]["layers"] for suffix in ("", ".1"))
    assert [[layer["index"] for layer in stage] for stage in stages] == [[0, 1], [2]]
    assert all(it["fusions"]["rope_store"]["enabled"] for it in plans["plan mlafuse"]["layers"])


def test_nothing_is_fused_unless_asked(results):
    assert "rope_store" not in results["stock"]["log"]
