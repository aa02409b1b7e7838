"""`mlafuse bench`, as far as it goes without timing anything."""

import json
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch

from configs import llama, model, write
from mlafuse.bench import command, report
from mlafuse.bench.compiled import Compiled
from mlafuse.formats import CacheLayout, MlaShape, Quant
from mlafuse.fusions.projections import op as projections
from mlafuse.fusions.steps import Ours, ops_of
from mlafuse.hardware import GPUS
from mlafuse.model.layer import Mlp
from mlafuse.ops import Routing
from mlafuse.runtime.readback import read_cache, relative_error
from mlafuse.runtime.workload import Inputs, Workload
from mlafuse.settings import Settings
from mlafuse_entrypoints.cli import main

SHAPE = MlaShape(2, 128, 512, 128, 64, 128)


def times(ours, **peers):
    given = {"mlafuse": ours} | peers
    return {
        name: {"median": median, "spread": 0.1} if median else {"missing": "it has no such kernel"}
        for name, median in given.items()
    }


REPORT = {
    **{"version": "1", "backend": "native", "gpu": "H100", "layer": {"input": "none"}},
    **{"copy_gb_per_s": 3000.0, "missing": {"SGLang": "sglang is not installed"}},
    "results": [
        {"op": "store_kv", "tokens": 1, "times": times(2.0, vLLM=1.9, FlashInfer=None)},
        {"op": "store_kv", "tokens": 4, "times": times(2.0, vLLM=3.0, FlashInfer=1.0)},
        {"op": "indexer", "tokens": 4, "times": times(2.0, vLLM=None, FlashInfer=None)},
    ],
}


def test_the_table_shows_losses_and_what_is_missing():
    lines = report.table(REPORT).splitlines()
    level, lost, alone = (line for line in lines if line.startswith(("store_kv", "indexer")))
    assert level.endswith("0.95") and lost.endswith("0.50  LOSS") and alone.endswith("-")
    assert "missing: SGLang: sglang is not installed" in lines
    assert "missing: FlashInfer, store_kv: it has no such kernel" in lines


def test_the_chart_names_each_op_and_contender(tmp_path):
    more = [REPORT["results"][0] | {"op": f"step_{index}"} for index in range(9)]
    report.plot(REPORT | {"results": REPORT["results"] + more}, tmp_path / "chart.svg")
    chart = (tmp_path / "chart.svg").read_text()
    assert all(name in chart for name in ("store_kv", "step_8", "mlafuse", "FlashInfer"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tokens", "0"], "from 1 to 16384"),
        (["--tensor-parallel-size", "3"], "128 heads cannot be split by 3"),
        (["--plot", "chart.txt"], ".png"),
        (["--plot", "absent/chart.png"], "a folder that exists"),
        ([llama()], "no MLA layer"),
        ([model(kv_lora_rank=516)], "kv_lora_rank"),
    ],
)
def test_bad_input_is_refused(flags, message, tmp_path, capsys):
    flags = [flag if isinstance(flag, str) else str(write(tmp_path, flag)) for flag in flags]
    assert main(["bench", *flags]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("tokens", [3, 260])
@pytest.mark.parametrize("layout", CacheLayout)
def test_the_peer_in_pytorch_does_the_work_that_we_do(layout, tokens):
    work = Workload(
        256, SHAPE, Quant.FP8_GROUP128, layout, 2, torch.float8_e4m3fn, torch.device("cpu")
    )
    caches = []
    for steps in (Ours(work), Compiled(work)):
        torch.manual_seed(0)
        given = Inputs(work, tokens)
        assert given.latents.any() and given.norm_weights and given.rotary and given.slots.all()
        with torch.compiler.set_stance("force_eager"):
            steps.rope_store(given)
            caches.append(torch.cat(read_cache(given.cache, layout, 512), 1))
            for op in ops_of(work):
                getattr(steps, op)(given)
    # The 656-byte layout's scales are rounded differently, which moves most values by a step.
    assert relative_error(*caches) <= (0.05 if layout == CacheLayout.DS_MLA else 0)


def test_the_indexer_in_pytorch_gives_our_scores():
    sizes = 256, SHAPE, Quant.NONE, CacheLayout.FP8, 2, torch.float8_e4m3fn, torch.device("cpu")
    given = Inputs(work := Workload(*sizes), 70)
    with torch.compiler.set_stance("force_eager"):
        found = [steps(work).indexer(given) for steps in (Ours, Compiled)]
    # Our scales are powers of two, so only their products with the values compare.
    ours, theirs = (query.float().view(70, 2, -1) * scales[..., None] for query, scales in found)
    assert relative_error(ours, theirs) <= 0.05
    values, scales = given.index[-1].flatten(1).tensor_split([64 * 128], 1)
    ours = values.view(work.fp8).float().view(-1, 64, 128) * scales.view(torch.float32)[..., None]
    values, scales = given.index_parts
    assert ours.any() and relative_error(ours, values.float() * scales[..., None]) <= 0.05


@pytest.mark.parametrize("quant", [Quant.NONE, Quant.FP8_TOKEN, Quant.FP8_GROUP128])
def test_a_small_batch_takes_the_fused_projections(quant):
    sizes = 256, SHAPE, quant, CacheLayout.FP8, None, torch.float8_e4m3fn, torch.device("cpu")
    given = Inputs(work := Workload(*sizes, projects=True), 3)
    with patch.object(projections, "decode_prologue", wraps=projections.decode_prologue) as fused:
        query = Ours(work).prologue(given)["decode_query"].float()
    assert fused.call_count == 1 and query.isfinite().all() and query.any()
    assert given.cache.flatten(0, 1)[given.slots].float().any(1).all()


def test_each_batch_of_the_moe_block_chooses_its_own_experts():
    sizes = 256, SHAPE, Quant.NONE, CacheLayout.FP8, None, torch.float8_e4m3fn, torch.device("cpu")
    work = Workload(*sizes, mlp=Mlp(128, (), experts=16, routing=Routing(top_k=2)))
    first, second = (Ours(work).moe_block(Inputs(work, 3)) for _ in range(2))
    assert "moe_block" in ops_of(work) and first.isfinite().all()
    assert relative_error(first, second) > 1
    with pytest.raises(NotImplementedError):
        Ours(work).moe_block(Inputs(work, 33))


def test_the_peers_steps_around_the_experts_are_ours():
    sizes = 256, SHAPE, Quant.NONE, CacheLayout.FP8, None, torch.float8_e4m3fn, torch.device("cpu")
    work = Workload(*sizes, around=Mlp(128, (), experts=16, routing=Routing(top_k=2)))
    for op in "silu_quant", "moe_sum":
        given = Inputs(work, 40)
        with torch.compiler.set_stance("force_eager"):
            ours, theirs = (getattr(steps(work), op)(given).float() for steps in (Ours, Compiled))
        assert op in ops_of(work) and ours.any() and relative_error(ours, theirs) < 0.01


def test_attention_and_o_proj_are_timed_where_they_have_kernels():
    layer = command._layer(None, 8, "fp8", Settings())[0]
    for gpu, count in ("sm90", 2), ("sm100", 0):
        assert len(command._offered(layer, Quant.FP8_GROUP128, GPUS[gpu], Settings())) == count


def test_the_peers_o_proj_is_ours():
    sizes = 256, SHAPE, Quant.NONE, CacheLayout.FP8, None, torch.float8_e4m3fn, torch.device("cpu")
    given = Inputs(work := Workload(*sizes, context=70, outputs=True), 3)
    assert {"decode_attention", "o_proj"} <= set(ops_of(work))
    assert relative_error(Ours(work).o_proj(given), Compiled(work).o_proj(given)) < 0.005


@pytest.mark.gpu
def test_every_op_is_timed():
    command = [sys.executable, "-m", "mlafuse_entrypoints.cli", "bench", "--json", "--tokens", "2"]
    found = json.loads(subprocess.check_output(command))
    assert len(found["results"]) == 10
    peers = [row["times"]["torch.compile"] for row in found["results"] if row["op"] != "moe_block"]
    assert all(times.keys() == {"median", "spread"} for times in peers)
