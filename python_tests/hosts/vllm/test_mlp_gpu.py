"""The MoE block of a real engine on a GPU, beside the host's kernels. -s shows the figures."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import four_bit
import moe_blocks
from hosts.vllm.test_mlp import INT4, INT4_BACKENDS, MODELS, run
from mlafuse.fusions import AROUND_EXPERTS, Fusion
from mlafuse.settings import Settings
from posing import run_in_subprocess

pytestmark = [pytest.mark.gpu, pytest.mark.vllm]

# A rank of eight, with a quarter of the experts: transformers needs them all in float32.
SIZES = {"moe_intermediate_size": 256, "n_routed_experts": 64, "num_experts_per_tok": 8}


def _in_the_engine(model, config):
    from mlafuse.hosts.vllm import adapter
    from mlafuse.hosts.vllm.cases.mlp import Blocks

    device, block = torch.device("cuda", 0), model.model.layers[1].mlp
    block.gate.e_score_correction_bias.data.normal_(std=0.1)

    def fuse(fusions):
        settings = Settings(disable=frozenset(Fusion) - fusions)
        return adapter.fuse(adapter.prepare(model, None, config), config, device, settings)

    def verdict():
        return fuse({Fusion.MOE_BLOCK, Fusion.DENSE_MLP}).layers[1].fusions["moe_block"].reason

    around = moe_blocks.around_and_its_faults(
        Blocks(config), model.model.layers[1], lambda: fuse(AROUND_EXPERTS), AROUND_EXPERTS
    )
    reasons = {}
    for name in moe_blocks.FAULTS:
        with moe_blocks.planted(name):
            reasons[name] = verdict()
    found = moe_blocks.errors_against_transformers(
        run=lambda x: run(config, block, x),
        fuse=verdict,
        hidden=config.model_config.get_hidden_size(),
        tokens=32,
        device=device,
    )
    return found | {"faults": reasons, "around": around}


def _with_int4_experts(model, config):
    from mlafuse.hosts.vllm import adapter

    device, block = torch.device("cuda", 0), model.model.layers[1].mlp
    block.gate.e_score_correction_bias.data.normal_(std=0.1)
    settings = Settings(disable=frozenset(Fusion) - {INT4})

    def verdict():
        plan = adapter.fuse(adapter.prepare(model, None, config), config, device, settings)
        return four_bit.outcome(plan.layers[1], INT4)[0]

    faults = {}
    for name in four_bit.INT4_FAULTS:
        with moe_blocks.planted(name, INT4, four_bit.INT4_FAULTS):
            faults[name] = verdict()
    found = four_bit.against_stock(lambda x: run(config, block, x.to(device)), verdict, INT4)
    return found | {"faults": faults}


def _measure(path, fill, measure, **arguments):
    from vllm import LLM
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    from engines import LAZY

    DummyModelLoader.load_weights = lambda _, model, __: fill(model)
    sizes = {"max_model_len": 256, "max_num_batched_tokens": 320, "max_num_seqs": 4}
    memory = {"gpu_memory_utilization": 0.02, "kv_cache_memory_bytes": 1 << 24}
    plain = {"load_format": "dummy", "skip_tokenizer_init": True, "enforce_eager": True}
    llm = LLM(str(path), **LAZY | sizes | memory | plain | arguments)
    config = llm.llm_engine.vllm_config
    with set_current_vllm_config(config), torch.inference_mode():
        return llm.apply_model(lambda model: measure(model, config))[0]


def measured(folder, shape):
    from models import write_config
    from whole_step.weights import randomise

    path = write_config(Path(folder), shape, "block", 2, **MODELS[shape] | SIZES)
    return _measure(path, randomise, _in_the_engine)


def measured_int4(folder, backend):
    """With weights of -7 to 7, which Humming would recode."""
    from mlafuse.hosts import patching
    from mlafuse.hosts.vllm.blocks import int4_codes
    from models import write_config
    from whole_step.weights import randomise

    def fill(model):
        randomise(model)
        experts = model.model.layers[1].mlp.experts.routed_experts
        four_bit.fill_int4(experts.w13_weight_packed.data, experts.w13_weight_scale.data, least=-7)
        four_bit.fill_int4(experts.w2_weight_packed.data, experts.w2_weight_scale.data, least=-7)

    patching.install([int4_codes.PATCH])
    changes = {"hidden_size": four_bit.HIDDEN, "quantization_config": four_bit.int4()}
    path = write_config(Path(folder), "deepseek", "bf16", 2, **moe_blocks.FLAT | SIZES | changes)
    return _measure(path, fill, _with_int4_experts, moe_backend=backend)


def _environment():
    from engines import ENVIRONMENT

    return ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": "0", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    env = _environment()
    with ThreadPoolExecutor(len(MODELS)) as pool:
        yield {
            shape: pool.submit(
                run_in_subprocess, measured, tmp_path_factory.mktemp(shape), shape, env=env
            )
            for shape in MODELS
        }


@pytest.mark.parametrize("shape", MODELS)
def test_it_is_no_further_from_float32_than_stock(found, shape):
    errors = found[shape].result()
    print(f"\n{shape}: {errors}")
    assert errors["same experts"] > 0.7
    assert errors["ours"] <= 1.25 * errors["stock"]


@pytest.mark.parametrize("name", moe_blocks.FAULTS)
@pytest.mark.parametrize("shape", MODELS)
def test_a_planted_fault_is_caught(found, shape, name):
    assert moe_blocks.FAULTS[name][1] in found[shape].result()["faults"][name]


@pytest.mark.parametrize("shape", MODELS)
def test_the_fusions_around_the_experts_give_stocks_results(found, shape):
    moe_blocks.assert_around_is_right(found[shape].result()["around"])


@pytest.mark.parametrize("backend", INT4_BACKENDS)
def test_int4_experts_give_stocks_results_and_faults_are_caught(tmp_path, backend):
    found = run_in_subprocess(measured_int4, tmp_path, backend, env=_environment())
    assert found["fused"] is True and found["calls"] == [9] and found["same experts"] > 0.7
    assert max(found["errors"]) < 0.015
    for name, (_, said) in four_bit.INT4_FAULTS.items():
        assert said in found["faults"][name]
