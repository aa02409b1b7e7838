"""The fusions around vLLM's real Triton experts, on the CPU posing as a Hopper GPU."""

import contextlib
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

import moe_blocks
import posing
import vllm_experts
import vllm_on_cpu
from hosts.vllm.test_mlp import MODELS, TWO_RANKS, load, step
from hosts.vllm.test_pass import _after_passes
from mlafuse import ops
from mlafuse.fusions import AROUND_EXPERTS, Fusion
from mlafuse.runtime.readback import relative_error
from mlafuse.runtime.reference import rms_norm
from mlafuse.settings import Backend, Settings
from moe_blocks import ROUNDING

pytestmark = pytest.mark.vllm

HIDDEN, TOKENS = 256, 70
NORM, SILU, SUM = "moe_norm_quant", "moe_silu_quant", "moe_sum"
HOPPER = {"linear_backend": "auto", "compilation_config": {"custom_ops": ["all", "-rms_norm"]}}
# The kernels between the GEMMs of a layer, from its post-attention norm on.
STOCK = {"quantise": 4, "silu": 2, "sum": 1}
ALL_OURS = {"norm_quant": 1, "silu_quant": 2, "moe_sum": 1}
ALONE = {
    NORM: {"norm_quant": 1, "quantise": 2, "silu": 2, "sum": 1},
    SILU: {"quantise": 2, "silu_quant": 2, "sum": 1},
    SUM: {"quantise": 4, "silu": 2, "moe_sum": 1},
}

BATCHES = {
    "large": {},
    "small": {"tokens": 20},  # for which the shared expert's GEMM quantises by another rule
    "unsorted": {"tokens": 2},
    "normed by the all-reduce": {"hooked_norm": False},
    "padded": {"is_padding": torch.arange(TOKENS) >= TOKENS - 3},
}


def only(*fusions):
    disabled = frozenset(Fusion) - set(fusions)
    return Settings(backend=Backend.REFERENCE, disable=disabled)


def build(folder, shape="deepseek", changes=None, **arguments):
    changes = {"hidden_size": HIDDEN} | (changes or {})
    return load(folder, shape, changes, **HOPPER | arguments)


@contextlib.contextmanager
def spying():
    vllm_experts.LAUNCHES.clear()
    spies = {name: vllm_experts.counted(name, getattr(ops, name)) for name in ALL_OURS}
    with patch.multiple(ops, **spies):
        yield vllm_experts.LAUNCHES


def run(config, model, tokens=TOKENS, hooked_norm=True, is_padding=None):
    """The norm and the experts: their output and chosen experts, and the kernels launched.

    The host's norm rounds twice, which moves FP8 codes. So all sides get the same 16 bits.
    """
    decoder, generator = model.model.layers[1], torch.Generator().manual_seed(tokens)
    x, residual = torch.randn(2, tokens, HIDDEN, generator=generator).bfloat16()
    captured = []
    decoder.mlp.experts.router.set_capture_fn(captured.append)
    with step(config, is_padding), spying() as launches:
        norm = decoder.post_attention_layernorm
        normed = rms_norm(x.float() + residual, norm.weight, norm.variance_epsilon, x.dtype)
        if hooked_norm and "forward" in vars(norm):
            normed, _ = norm(x, residual)
        output = decoder.mlp(normed)
    assert launches.pop("experts") == 2
    return output, captured[0], dict(launches)


def compared(config, model, settings, batches):
    """For each batch: the error against stock, and the launches."""
    with vllm_on_cpu.serving(config):
        stock = {name: run(config, model, **batch) for name, batch in batches.items()}
        plan = vllm_on_cpu.fuse(model, config, settings)
        found = {"on": sorted(plan.enabled), "norm": plan.layers[1].fusions[NORM].reason}
        for name, batch in batches.items():
            output, ids, launches = run(config, model, **batch)
            want, stock_ids, before = stock[name]
            assert torch.equal(ids, stock_ids)
            real = ~batch.get("is_padding", torch.zeros(len(ids), dtype=torch.bool))
            error = float(relative_error(output[real], want[real]))
            found[name] = {"error": error, "launches": launches, "stock": before}
    return found


def beside_moe_block(folder):
    """The ops that a small and a large batch call."""
    config, model = load(folder, **HOPPER)
    block, found = model.model.layers[1].mlp, []
    with vllm_on_cpu.serving(config):
        plan = vllm_on_cpu.fuse(model, config, only("moe_block", *AROUND_EXPERTS))
        for tokens in 32, 33:
            with step(config), moe_blocks.watching() as small, spying() as launches:
                block(torch.randn(tokens, block.gate.weight.shape[1]).bfloat16())
            found.append([len(small), launches["moe_sum"]])
    return {"on": sorted(plan.enabled), "calls": found}


def tuned(folder):
    from vllm.model_executor.layers.fused_moe.experts import triton_moe

    sizes = {40: {"USE_TMA": False}, 64: {"USE_TMA": True}}
    with patch.object(triton_moe, "get_moe_configs", return_value=sizes):
        return compared(*build(folder), only(*AROUND_EXPERTS), {"in": {}, "out": {"tokens": 45}})


def beside_another_plugin(folder):
    config, model = build(folder)
    kernel = model.model.layers[1].mlp.experts.routed_experts.quant_method.moe_kernel.fused_experts
    with vllm_on_cpu.serving(config), patch.object(kernel, "moe_sum", lambda *_: None):
        return vllm_on_cpu.fused(vllm_on_cpu.fuse(model, config, only(SUM)), layer=1)[SUM]


def compiled(folder, fusions):
    """The ops of Inductor's graph of the norm and the experts, and its error against eager."""
    config, model = build(folder, enforce_eager=False)
    decoder = model.model.layers[1]

    def layer(x, residual):
        normed, residual = decoder.post_attention_layernorm(2 * x, 2 * residual)
        return decoder.mlp(normed), residual

    with vllm_on_cpu.serving(config):
        assert vllm_on_cpu.fuse(model, config, only(*fusions)).enabled == set(fusions)
        given, results = torch.randn(2, TOKENS, HIDDEN).bfloat16(), []
        with torch.compiler.set_stance("default"):  # for both, as vLLM compiles its top-k
            with step(config):
                want = layer(*given)
            vllm_experts.LAUNCHES.clear()
            graph, _ = _after_passes(config, layer, *map(torch.clone, given), results=results)
    errors = [float(relative_error(*pair)) for pair in zip(results, want, strict=True)]
    quantisers = vllm_experts.LAUNCHES["quantise"]
    return {"graph": str(graph), "errors": errors, "quantisers": quantisers}


def all_reduces(folder, shape):
    from vllm.distributed import GroupCoordinator

    config, model = build(folder, shape, TWO_RANKS, tensor_parallel_size=2)
    with (
        patch.object(GroupCoordinator, "all_reduce", side_effect=lambda x: x) as reduce,
        vllm_on_cpu.serving(config),
    ):
        assert vllm_on_cpu.fuse(model, config, only(*AROUND_EXPERTS)).enabled == AROUND_EXPERTS
        in_the_proof = reduce.call_count
        run(config, model)
    return [in_the_proof, reduce.call_count]


def proved(folder):
    from mlafuse.hosts.vllm.cases.mlp import Blocks

    config, model = build(folder)
    with vllm_on_cpu.serving(config):
        return moe_blocks.around_and_its_faults(
            Blocks(config),
            model.model.layers[1],
            fuse=lambda: vllm_on_cpu.fuse(model, config, only(*AROUND_EXPERTS)),
            fusions=AROUND_EXPERTS,
        )


def everything(folder):
    posing.pose_as_cuda(90)
    kernels = vllm_experts.stand_in()
    folders = (Path(folder, str(index)) for index in range(100))
    large = {"large": {}}
    found = {
        "served": {
            shape: compared(*build(next(folders), shape), only(*AROUND_EXPERTS), BATCHES)
            for shape in MODELS
        },
        "beside": beside_moe_block(next(folders)),
        "alone": {name: compared(*build(next(folders)), only(name), large) for name in ALONE},
        "cutlass": compared(
            *build(next(folders), linear_backend="cutlass"), only(*AROUND_EXPERTS), large
        ),
        "tuned": tuned(next(folders)),
        "proved": proved(next(folders)),
        "hooked": beside_another_plugin(next(folders)),
        "reduces": {shape: all_reduces(next(folders), shape) for shape in MODELS},
        "compiled": compiled(next(folders), AROUND_EXPERTS),
        "compiled, norm off": compiled(next(folders), [SILU, SUM]),
    }
    del kernels
    return found


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    env = {"VLLM_USE_FUSED_MOE_GROUPED_TOPK": "0"}  # vLLM's own top-k, in PyTorch
    return posing.run_in_subprocess(everything, tmp_path_factory.mktemp("experts"), env=env)


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("shape", MODELS)
def test_the_gemms_get_what_they_get_in_stock(found, shape, batch):
    assert found["served"][shape]["on"] == [NORM, SILU, SUM]
    assert found["served"][shape][batch]["error"] < ROUNDING


@pytest.mark.parametrize("shape", MODELS)
def test_no_pass_of_the_hosts_is_left(found, shape):
    large = found["served"][shape]["large"]
    assert (large["stock"], large["launches"]) == (STOCK, ALL_OURS)


@pytest.mark.parametrize("shape", MODELS)
def test_after_the_all_reduces_norm_the_input_is_quantised_once(found, shape):
    launches = found["served"][shape]["normed by the all-reduce"]["launches"]
    assert launches == {"quantise": 1, "silu_quant": 2, "moe_sum": 1}


@pytest.mark.parametrize("name", ALONE)
def test_each_fusion_works_alone(found, name):
    alone = found["alone"][name]
    assert (alone["on"], alone["large"]["launches"]) == ([name], ALONE[name])
    assert alone["large"]["error"] < ROUNDING


def test_small_batches_stay_with_moe_block(found):
    assert found["beside"] == {"on": ["moe_block", NORM, SILU, SUM], "calls": [[1, 0], [0, 1]]}


def test_a_shared_expert_with_other_scales_quantises_for_itself(found):
    cutlass = found["cutlass"]
    assert cutlass["norm"].endswith("the shared expert gets a 16-bit copy")
    assert cutlass["large"]["launches"] == ALL_OURS | {"quantise": 1}
    assert cutlass["large"]["error"] < ROUNDING


def test_a_batch_tuned_for_sorted_rows_keeps_the_hosts_silu(found):
    tuned = found["tuned"]
    assert tuned["out"]["launches"] == ALL_OURS
    assert tuned["in"]["launches"] == ALL_OURS | {"silu_quant": 1, "silu": 1, "quantise": 1}
    assert tuned["in"]["error"] < ROUNDING


def test_the_fx_pass_gives_the_norm_the_quantiser(found):
    on, off = found["compiled"], found["compiled, norm off"]
    assert on["graph"].count("mlafuse.add_norm_quant") == 1 and on["quantisers"] == 0
    assert on["errors"] == [0, 0]
    assert "norm_quant" not in off["graph"] and off["quantisers"] == 2


def test_the_all_reduce_stays_the_hosts_and_the_proof_makes_none(found):
    # A sparse model's next norm does the all-reduce.
    assert found["reduces"] == {"deepseek": [0, 1], "glm": [0, 0]}


def test_a_planted_fault_stands_only_its_own_fusion_down(found):
    moe_blocks.assert_around_is_right(found["proved"])
    assert list(found["proved"]["faults"]) == list(moe_blocks.AROUND_FAULTS)


def test_experts_that_another_plugin_has_changed_are_left_alone(found):
    assert "has hooked TritonExperts" in found["hooked"]
