"""What must hold on any release of SGLang, as `scripts/try-host` asks: stock's results, always, and
every fusion on, unless a function that it bypasses has changed."""

import pytest

import sglang_faults as faults
from changed_hosts import with_changed_method
from configs import write
from hosts.sglang import test_cpu_engine as on_cpu
from hosts.sglang.test_posing import MODELS
from posing import run_in_subprocess
from sglang_forcing import distances
from startup_log import fused_layers

pytestmark = pytest.mark.sglang

PROLOGUE = {"rope_store", "decode_query"}
OTHERS = {"input_norm_quant", "q_norm_quant", "concat_k", "store_kv"}
# A model's back end, and its fusions on Hopper with an FP8 cache.
LAUNCHES = {
    "r1": ("flashmla", PROLOGUE | OTHERS | {"gather_kv"}),
    "v3.2": ("dsa flashmla_kv", PROLOGUE | OTHERS | {"indexer"}),
    "glm-5": ("dsa flashmla_kv", PROLOGUE | OTHERS),
}
BYPASSED = f"{faults.METHODS}.forward_mla:DeepseekMLAForwardMixin.prepare_mla_qkv"
# Rounding twice to FP8 and twice before a GEMM. A step that is left out would be off by about 1.
LIMIT = 0.08


def beside_stock(folders):
    """By model: how far each result of a posed layer lies from stock's, and the plan's verdicts."""
    import sglang_posing

    sglang_posing.pose_as("sm90")
    from hosts.sglang.test_posed_faults import LENIENT, reasons_against, rig_of
    from mlafuse.runtime.readback import relative_error

    found = {}
    for name, (backend, _) in LAUNCHES.items():
        rig = rig_of(folders[name], backend)
        stock = {mode: rig.results(mode) for mode in ("DECODE", "EXTEND")}
        plan = rig.fuse(LENIENT)
        errors = {
            f"{mode} {part}": relative_error(got, want[part])
            for mode, want in stock.items()
            for part, got in rig.results(mode).items()
        }
        found[name] = {"errors": errors, "on": list(plan.enabled), "off": reasons_against(plan)}
    return found


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return {name: write(root / name, MODELS[name]) for name in LAUNCHES}


@pytest.fixture(scope="module")
def installed(folders):
    return run_in_subprocess(beside_stock, folders)


@pytest.fixture(scope="module")
def changed(folders, tmp_path_factory):
    root = tmp_path_factory.mktemp("host")
    environment = with_changed_method(root, BYPASSED, "q_pe, k_pe = -q_pe, -k_pe")
    return run_in_subprocess(beside_stock, folders, env=environment)


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    """Whole engines on the CPU. Only a dense model runs there."""
    folder = on_cpu.checkpoint(tmp_path_factory.mktemp("engine"), on_cpu.SMALL)
    return on_cpu.run_variants(folder, MLAFUSE_STRICT="0")


@pytest.mark.parametrize("name", LAUNCHES)
def test_a_layer_gives_stocks_query_and_cache(installed, name):
    errors = installed[name]["errors"]
    assert all(error < LIMIT for error in errors.values()), errors


@pytest.mark.parametrize("name", LAUNCHES)
def test_a_layer_has_all_its_fusions(installed, name):
    assert set(installed[name]["on"]) == LAUNCHES[name][1], installed[name]["off"]


@pytest.mark.parametrize("name", LAUNCHES)
def test_a_changed_function_runs_and_costs_only_the_fusions_that_bypass_it(changed, name):
    found = changed[name]
    assert all(error < LIMIT for error in found["errors"].values()), found["errors"]
    assert set(found["on"]) == LAUNCHES[name][1] - PROLOGUE, found["off"]
    assert "DeepseekMLAForwardMixin.prepare_mla_qkv" in found["off"]["rope_store"]


def test_an_engine_answers_as_stock_does(engines):
    stock, wider, ours = (engines[name][0] for name in ("stock", "16-bit", "mlafuse"))
    noise, found = distances(stock, wider), distances(stock, ours)
    assert all(found[key] < noise[key] for key in noise), (found, noise)


def test_an_engine_has_all_its_fusions(engines):
    log = engines["mlafuse"][1]
    assert fused_layers(log) == dict.fromkeys(on_cpu.FUSED, on_cpu.LAYERS), faults.stood_down(log)
