"""The verdict that opens `explain` and the host's log."""

import json
import logging
import re
from pathlib import Path

import pytest

from configs import explained, fp8, llama, model
from mlafuse.explain.table import render
from mlafuse.fusions import Fusion
from mlafuse.hardware import GPUS
from mlafuse.plan import Kernels, measured
from mlafuse.plan.report import level, summary
from mlafuse.settings import Backend, Settings
from whole_step import gains, pages
from whole_step.results import Row, Run, Workload

ROOT = Path(__file__).parents[2]
SPARSE = model(fp8(), architectures=["DeepseekV32ForCausalLM"], index_topk=2048)
NONE_RECORDED = "No whole-step gain is recorded for such a launch."
NO_LIBRARY = {"kernels": Kernels(failure="there is no library")}


def measured_run(**milliseconds):
    """For each model, a step that takes stock 10 ms."""
    run = Run(host="vLLM", date="", models={}, rows=[], host_version="9", gpu="NVIDIA H100 PCIe")
    for name, time in milliseconds.items():
        run.models[name] = Workload(name, 6, name == "sparse", 8, 16, [1], 32)
        run.rows += [
            Row(name, "default", "", plugin=False, decode_ms={"1": [10.0]}),
            Row(name, "mlafuse", "", plugin=True, decode_ms={"1": [time]}),
        ]
        run.rows[-1].fused_layers = {"rope_store": 6, "decode_query": 6, "input_norm": 0}
    return run


@pytest.fixture
def record(tmp_path, monkeypatch):
    monkeypatch.setattr(measured, "FILE", tmp_path / "steps.json")
    return lambda *runs: measured.FILE.write_text(gains.render(list(runs)))


def test_explain_the_json_and_the_log_open_with_the_same_verdict(record):
    record()
    found = explained(model(fp8()))
    on = [name for name, it in found.plan.layers[0].fusions.items() if it.enabled]
    text = (
        f"Supported: {len(on)} of 18 fusions are on. "
        f"Their native kernels have run on sm90 (H100, H200). {NONE_RECORDED}"
    )
    verdict = json.loads(json.dumps(found.as_json()))["verdict"]
    assert (verdict["supported"], verdict["summary"], verdict["fusions"]) == (True, text, on)
    assert render(found).splitlines()[0] == text
    assert summary(found.plan).splitlines()[0].endswith(f" native kernels. {text}")
    assert level(found.plan) == logging.INFO


def test_a_preview_is_not_said_to_have_run(monkeypatch):
    monkeypatch.setitem(vars(Fusion.O_PROJ.spec), "has_run", False)
    found = explained(model(fp8()), given={"settings": Settings(preview=frozenset({"o_proj"}))})
    text = found.as_json()["verdict"]["summary"]
    assert "(H100, H200), except those of o_proj, which have never run on a GPU." in text
    assert found.command.startswith("MLAFUSE_PREVIEW=o_proj vllm serve")


def test_the_nearest_benchmark_is_named_with_its_losses(record):
    record(measured_run(dense=8.0, sparse=12.5))
    dense, sparse = (explained(config).verdict.summary for config in (model(fp8()), SPARSE))
    assert "nearest benchmarked launch is dense in vLLM 9 on NVIDIA H100 PCIe" in dense
    assert dense.endswith("Decode, 1: 1.25x.") and sparse.endswith("Decode, 1: 0.80x.")
    lora = explained(model(fp8()), enable_lora=True).verdict.summary
    assert lora.endswith("It had decode_query on, and this launch does not.")


@pytest.mark.parametrize(
    ("config", "options", "said"),
    [
        (model(fp8()), {"gpu": "B200"}, "have never run on sm100"),
        (model(fp8()), {"gpu": "MI300X"}, "have never run on gfx942"),
        (model(fp8()), {"host": "sglang"}, "native kernels have run"),
        (llama(fp8("static", None)), {}, "fusions is on"),
        (
            model(fp8()),
            {"given": NO_LIBRARY},
            "triton kernels have run on sm90 (H100, H200), but in no",
        ),
        (model(fp8()), {"given": {"settings": Settings(backend=Backend.REFERENCE)}}, "are slow"),
    ],
)
def test_no_figure_is_lent_to_another_gpu_host_model_or_back_end(record, config, options, said):
    record(measured_run(dense=8.0))
    verdict = explained(config, **options).verdict
    assert said in verdict.summary and verdict.summary.endswith(NONE_RECORDED)
    assert verdict.supported and verdict.nearest_benchmark is None


@pytest.mark.parametrize(
    ("config", "options", "said"),
    [
        (model(architectures=["KimiLinearForCausalLM"]), {}, "are not hooked"),
        (llama(), {}, "the layer has no MLA; qkv_proj takes 16-bit input"),
        (model(fp8()), {"dtype": "float32"}, "the model is float32"),
        (model(), {"gpu": "A100", "kv_cache_dtype": "fp8"}, "vLLM will not start"),
        ({"architectures": ["NewForCausalLM"]}, {}, "NewForCausalLM is of no model family"),
    ],
)
def test_a_launch_that_gets_nothing_says_so_and_gets_no_command(config, options, said):
    found = explained(config, **options)
    first, *rest = render(found).splitlines()
    assert first.startswith("Not supported: ") and said in first
    assert (found.verdict.supported, found.command, found.switch) == (False, "", "")
    assert not any("serve " in line for line in rest)
    assert level(found.plan) == logging.WARNING


@pytest.mark.parametrize("host", ["vllm", "sglang"])
def test_a_family_outside_the_list_gets_no_guess(host):
    found = explained(model(fp8(), architectures=["NewForCausalLM"]), host=host)
    assert found.as_json()["layers"] == [] and "Layer" not in render(found)


def test_equal_reasons_are_given_once():
    config = model(architectures=["KimiLinearForCausalLM"], num_nextn_predict_layers=1)
    lines = render(explained(config)).splitlines()[1:]
    assert [line.split()[:2] for line in lines if "not hooked" in line] == [["all", "off"]]


@pytest.mark.parametrize(
    ("gpu", "targets"),
    [("B200", "TORCH_CUDA_ARCH_LIST=10.0"), ("MI300X", "PYTORCH_ROCM_ARCH=gfx942")],
)
def test_the_log_says_what_triton_loses_and_how_to_build_for_this_gpu(gpu, targets):
    second = summary(explained(model(fp8()), gpu, given=NO_LIBRARY).plan).splitlines()[1]
    assert "slower" in second and f" {targets} pip install --force-reinstall" in second


def test_the_package_holds_the_recorded_results_and_the_gpus_that_the_manual_names():
    assert measured.FILE.read_text() == gains.render(pages.recorded_runs(ROOT)), "run report.py"
    manual = (ROOT / "docs/tested.md").read_text()
    run = re.findall(r"^\| (\w+) \| ([^|]+) \| \*\*Run\*\*", manual, re.M)
    assert dict(run) == measured.RUN_ON
    for architecture, names in run:
        assert set(names.split(", ")) <= set(GPUS[architecture].products)
