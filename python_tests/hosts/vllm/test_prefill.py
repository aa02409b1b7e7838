"""Prefill steps through vLLM's real sparse layers, back ends and builders, posing as an H100.

PyTorch stands in for the back ends' kernels, and ours run on the CPU.
"""

from pathlib import Path
from unittest.mock import patch

import pytest
import torch

import attention_kernels
import posing
import vllm_on_cpu
from hosts.vllm.test_decode import SETTINGS, attention_layers, load, stand_in, step
from mlafuse.fusions import Fusion
from mlafuse.fusions.prefill import launch
from mlafuse.runtime.readback import relative_error

pytestmark = pytest.mark.vllm

LAUNCHES = ("sparse", "sparse FP8")
SIZES = {"max_model_len": 384, "max_num_batched_tokens": 384}
PAGES = [[5, 0, 0, 0, 0, 0], [7, 9, 0, 0, 0, 0], [1, 4, 8, 2, 6, 3]]
# Name: each request's new tokens, its length, and whether the batch is ours. To vLLM, a request
# with up to 256 new tokens decodes.
STEPS = {
    "a chunk beside decodes": ([1, 1, 270], [40, 70, 350], True),
    "short prompts": ([44, 44, 44], [44, 100, 200], True),
    "too few tokens": ([40, 40, 40], [44, 100, 200], False),
}


def reason(config, model):
    """Other tests prove the prologue and decode, which are slow here."""
    others = "mlafuse.hosts.vllm.cases.layers.cases", "mlafuse.prove.attention.cases"
    with patch(others[0], return_value=[]), patch(others[1], return_value=[]):
        return vllm_on_cpu.fused(vllm_on_cpu.fuse(model, config, SETTINGS))[Fusion.SPARSE_ATTENTION]


def served(folder, name):
    (config, model), found = load(folder, name, **SIZES), {}
    with vllm_on_cpu.serving(config):
        stock = {kind: step(config, model, *STEPS[kind][:2], PAGES) for kind in STEPS}
        found["reason"] = reason(config, model)
        with attention_kernels.our_kernels() as launched:
            for kind, (want, stock_calls) in stock.items():
                launched.clear()
                got, calls = step(config, model, *STEPS[kind][:2], PAGES)
                found[kind] = {
                    "error": relative_error(got, want),
                    "connector": calls == stock_calls and len(calls),
                    "launches": launched.count("sparse_attention"),
                }
        return found | {"claimed": claimed_in_profiling(config, model)}


def claimed_in_profiling(config, model):
    from vllm.forward_context import set_forward_context

    decoder, tokens = model.model.layers[1], SIZES["max_num_batched_tokens"]
    with (
        patch.object(launch, "new_scratch", wraps=launch.new_scratch) as claim,
        set_forward_context(None, config),
    ):
        hidden = decoder.input_layernorm(torch.randn(tokens, 2048).bfloat16())
        decoder.self_attn(torch.arange(tokens), hidden)
    return [[call.kwargs["tokens"], call.kwargs["width"]] for call in claim.call_args_list]


def with_faults(folder):
    (config, model), found = load(folder, "sparse", **SIZES), {}
    for fault in attention_kernels.PREFILL_FAULTS:
        with attention_kernels.planted_in_prefill(fault), vllm_on_cpu.serving(config):
            found[fault] = reason(config, model)
    hooked = ["forward_mqa" in vars(layer.impl) for layer in attention_layers(model)]
    return found | {"hooked": any(hooked)}


def everything(folder):
    posing.pose_as_cuda(90)
    stand_in()
    found = {name: served(Path(folder, str(i)), name) for i, name in enumerate(LAUNCHES)}
    return found | {"faults": with_faults(Path(folder, "faults"))}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prefill")
    return posing.run_in_subprocess(everything, folder, env={"TRITON_INTERPRET": "1"})


@pytest.mark.parametrize("kind", STEPS)
@pytest.mark.parametrize("name", LAUNCHES)
def test_a_step_gives_the_hosts_output_between_the_same_waits_and_saves(found, name, kind):
    assert found[name]["reason"] is True
    step = found[name][kind]
    assert (step["launches"], step["connector"]) == (2 * STEPS[kind][2], 4)
    assert step["error"] < 0.02


@pytest.mark.parametrize("name", LAUNCHES)
def test_memory_profiling_sees_the_scratch_of_the_largest_batch(found, name):
    assert found[name]["claimed"] == [[SIZES["max_num_batched_tokens"], 128]]


@pytest.mark.parametrize("fault", attention_kernels.PREFILL_FAULTS)
def test_a_planted_fault_is_caught_and_the_hook_withdrawn(found, fault):
    assert found["faults"][fault].startswith("in the prefill of layer 0")
    assert not found["faults"]["hooked"]
