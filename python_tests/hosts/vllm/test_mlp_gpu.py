"""The MoE block of a real engine on a GPU, beside the host's kernels. -s shows the figures."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import moe_blocks
from hosts.vllm.test_mlp import MODELS, run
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


def measured(folder, shape):
    from vllm import LLM
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    from engines import LAZY
    from models import write_config
    from whole_step.weights import randomise

    DummyModelLoader.load_weights = lambda _, model, __: randomise(model)
    path = write_config(Path(folder), shape, "block", 2, **MODELS[shape] | SIZES)
    sizes = {"max_model_len": 256, "max_num_batched_tokens": 320, "max_num_seqs": 4}
    memory = {"gpu_memory_utilization": 0.02, "kv_cache_memory_bytes": 1 << 24}
    plain = {"load_format": "dummy", "skip_tokenizer_init": True, "enforce_eager": True}
    llm = LLM(str(path), **LAZY | sizes | memory | plain)
    config = llm.llm_engine.vllm_config
    with set_current_vllm_config(config), torch.inference_mode():
        return llm.apply_model(lambda model: _in_the_engine(model, config))[0]


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    from engines import ENVIRONMENT

    env = ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": "0", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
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
