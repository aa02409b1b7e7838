"""Each host, posing as Hopper, takes every launch, and the weights fit the models it builds."""

import json
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

import measure
import posing
from whole_step import sglang_driver, vllm_driver, weights
from whole_step.ranks import RANKS

# The widths of attention are the real ones. Three MoE layers are the fewest that share experts.
SHALLOW = {
    "num_hidden_layers": 4,
    "first_k_dense_replace": 1,
    "hidden_size": 1024,
    "n_routed_experts": 16,
    "vocab_size": 8 * 256,
}


def jobs(host, folder):
    """Every engine of a default run, with its shallow config.json in `folder`."""
    for job in measure.choose_jobs(host, models=list(RANKS), launches=[]):
        rank = replace(job.rank, published={**job.rank.published, **SHALLOW})
        model = Path(folder, job.model_name)
        model.mkdir(exist_ok=True)
        (model / "config.json").write_text(json.dumps(rank.config()))
        yield replace(job, rank=rank), model


def check_weights(model):
    parameters = dict(model.named_parameters())
    with torch.no_grad():
        for parameter in parameters.values():
            if parameter.dim() and parameter.is_floating_point():
                parameter.fill_(torch.nan)
    weights.randomise(model)
    for name, parameter in parameters.items():
        assert parameter.float().isfinite().all(), name
        if parameter.dtype == torch.float8_e4m3fn:
            assert 0 < parameters[f"{name}_scale_inv"].min() < 1e-3, name
    experts = [value.data_ptr() for name, value in parameters.items() if name.endswith("w2_weight")]
    assert experts[0] == experts[2] != experts[1]


def build_in_vllm(folder):
    posing.pose_as_cuda(90)
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.v1.worker.workspace import init_workspace_manager

    init_workspace_manager(torch.device("cpu"))
    built = []
    for job, model in jobs("vllm", folder):
        arguments = vllm_driver.engine_arguments(job)
        del arguments["skip_tokenizer_init"]
        config = posing.engine_config(model, **arguments)
        if job.launch_name == "default":
            with (
                posing.building(config, "cpu"),
                patch("torch.cuda.current_device", return_value="cpu"),
                patch("torch.accelerator.current_device_index", return_value=0),
                weights.share_experts(),
            ):
                check_weights(initialize_model(config))
            built.append(job.model_name)
    return built


@pytest.mark.vllm
def test_vllm(tmp_path):
    assert posing.run_in_subprocess(build_in_vllm, tmp_path) == list(RANKS)


def build_in_sglang(folder):
    import sglang_posing

    sglang_posing.pose_as("sm90")
    from sglang.srt.layers.rotary_embedding import factory

    yarn_only = factory.get_rope_cpu

    def get_rope_cpu(*args):
        *shared, _device = args
        rope_scaling = shared[5]
        return yarn_only(*args) if rope_scaling else factory.get_rope(*shared)

    factory.get_rope_cpu = get_rope_cpu
    built = []
    for job, model in jobs("sglang", folder):
        sglang_posing.start(**sglang_driver.engine_arguments(job))
        if job.launch_name == "default":
            with weights.share_experts():
                check_weights(sglang_posing.build(model)[1])
            built.append(job.model_name)
    return built


@pytest.mark.sglang
def test_sglang(tmp_path):
    assert posing.run_in_subprocess(build_in_sglang, tmp_path) == list(RANKS)
