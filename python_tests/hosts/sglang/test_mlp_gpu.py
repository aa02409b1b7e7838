"""The MoE block of a real engine on a GPU, beside the host's kernels. -s shows the figures."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import moe_blocks
from models import write_config
from sglang_blocks import measure_at_start_up
from sglang_engines import SglangEngine

pytestmark = [pytest.mark.gpu, pytest.mark.sglang]

# A rank of eight. With 256 experts SGLang makes the shared one their last.
SIZES = {"moe_intermediate_size": 256, "n_routed_experts": 256, "num_experts_per_tok": 8}
R1 = moe_blocks.GROUPED | SIZES | {"n_group": 8, "topk_group": 4}
# Name: the engine's arguments, and how many shared experts it then fuses.
LAUNCHES = {"one more expert": ({}, 1), "separate": ({"disable_shared_experts_fusion": True}, 0)}
ENGINE = {"load_format": "dummy", "max_total_tokens": 4096, "attention_backend": "fa3"}
ENGINE |= dict.fromkeys(("cuda_graph_bs_decode", "cuda_graph_bs_prefill"))
ENGINE |= dict.fromkeys(("disable_decode_cuda_graph", "disable_prefill_cuda_graph"), True)


def measured(folder, arguments):
    model, report = write_config(folder, "deepseek", "block", 2, **R1), folder / "report.json"
    prepare = partial(measure_at_start_up, report)
    engine = SglangEngine(model, folder / "log", {}, prepare, **ENGINE | arguments)
    with contextlib.closing(engine):
        assert engine.call(bool)  # It has started.
    return json.loads(report.read_text())


@pytest.fixture(scope="module")
def found(request, tmp_path_factory):
    """The engines of the selected tests, started side by side."""
    items = [item for item in request.session.items if item.module is request.module]
    with ThreadPoolExecutor(len(LAUNCHES)) as pool:
        yield {
            launch: pool.submit(measured, tmp_path_factory.mktemp("block"), LAUNCHES[launch][0])
            for launch in dict.fromkeys(item.callspec.params["launch"] for item in items)
        }


@pytest.mark.parametrize("launch", LAUNCHES)
def test_it_is_no_further_from_float32_than_stock(found, launch):
    errors = found[launch].result()
    print(f"\n{launch}: {errors}")
    assert errors["fused shared experts"] == LAUNCHES[launch][1]
    assert errors["same experts"] > 0.7
    assert errors["ours"] <= 1.25 * errors["stock"]


@pytest.mark.parametrize("name", moe_blocks.FAULTS)
@pytest.mark.parametrize("launch", LAUNCHES)
def test_a_planted_fault_is_caught(found, launch, name):
    assert moe_blocks.FAULTS[name][1] in found[launch].result()["faults"][name]


@pytest.mark.parametrize("launch", LAUNCHES)
def test_the_quantising_norm_gives_stocks_results(found, launch):
    moe_blocks.assert_around_is_right(found[launch].result()["around"])
