"""Each host, posing as Hopper, takes every launch, and the weights fit the models it builds."""

import json
from dataclasses import replace
from pathlib import Path
from unittest.mock import DEFAULT, patch

import pytest
import torch

import measure
import posing
from mlafuse.hosts.sglang.rules.windowed import FP8_WO_A
from whole_step import (
    four_bit_experts,
    sglang_driver,
    sglang_scheduler,
    vllm_driver,
    vllm_norms,
    weights,
)
from whole_step.ranks import RANKS, Trait

# The widths of attention are the real ones. Three MoE layers are the fewest that share experts.
SHALLOW = {
    "num_hidden_layers": 4,
    "first_k_dense_replace": 1,
    "hidden_size": 1024,
    "n_routed_experts": 16,
    "vocab_size": 8 * 256,
}
CACHES = "default", "fp8"
BUILT = [f"{model}/{launch}" for launch in CACHES for model in ("r1", "glm-5.1", "v3.2")]
FOUR_BIT = ["kimi-k2.5/default", "v4-flash/default"]
# In SGLang, these and the default have every form of DeepSeek-V4's experts and of its wo_a.
OTHER_FORMS = ["v4-flash/marlin", "v4-flash/wo-a"]


def jobs(host, folder):
    """Every launch of every model, with a shallow config.json in `folder`."""
    for job in measure.choose_jobs(host, models=list(RANKS), launches=[]):
        rank = replace(job.rank, published={**job.rank.published, **SHALLOW})
        model = Path(folder, job.model_name)
        model.mkdir(exist_ok=True)
        (model / "config.json").write_text(json.dumps(rank.config()))
        yield replace(job, rank=rank), model


def check_weights(model, load=weights.randomise):
    kept = ("_zero_point", "_weight_shape", "attn_sink", "q_scale", "k_scale", "v_scale")
    parameters = {name: it for name, it in model.named_parameters() if not name.endswith(kept)}
    for parameter in parameters.values():
        if parameter.dim() and parameter.is_floating_point():
            parameter.data.view(torch.uint8).fill_(255)  # NaN in every format
    load(model)
    for layer in model.modules():
        if four_bit_experts.are_in(layer):
            check_four_bit_experts(layer)
        if hasattr(layer, "_local_attn_sink"):
            check_sglang_s_heads(layer)
        elif hasattr(layer, "attn_sink"):
            assert layer.attn_sink.isfinite().tolist() == [True] * 16 + [False] * 48
        if getattr(layer, "tid2eid", None) is not None:
            assert layer.tid2eid.unique().tolist() == list(range(SHALLOW["n_routed_experts"]))
    for name, parameter in parameters.items():
        assert parameter.float().isfinite().all(), name
        if parameter.dtype == torch.float8_e4m3fn:
            assert 0 < parameters[f"{name}_scale_inv"].float().min() < 1e-3, name
    downs = "w2_weight", "w2_weight_packed"
    experts = [value.data_ptr() for name, value in parameters.items() if name.endswith(downs)]
    assert experts[0] == experts[2] != experts[1]
    layers = filter(four_bit_experts.are_in, model.modules())
    if scales := [four_bit_experts.scales_of(layer)[0].data_ptr() for layer in layers]:
        assert scales[0] == scales[2] != scales[1]


def check_sglang_s_heads(attention):
    """A rank's 16 are padded to FlashMLA's 64."""
    assert attention._kernel_num_heads(1) == 64
    assert (attention._local_attn_sink(64) != 0).tolist() == [True] * 16 + [False] * 48


def check_four_bit_experts(layer):
    """The scales suit the inputs of each matrix, whichever way round the host holds it."""
    with patch.object(type(layer.quant_method), "process_weights_after_loading") as repack:
        layer.quant_method.process_weights_after_loading(layer)
    repack.assert_called_once_with(layer)
    up, down = four_bit_experts.scales_of(layer)
    is_fp4 = down.element_size() == 1
    width, spread = (512, 2.93) if is_fp4 else (256, 4.32)
    for scales, wanted in (up, 1024**-0.5), (down, 0.1 * width**-0.5):
        values = (scales.view(torch.float8_e8m0fnu) if is_fp4 else scales).float()
        assert spread * values.mean() == pytest.approx(wanted, rel=0.1)


def is_built(job):
    """Both caches of a model with FP8 experts, and one of the others."""
    four_bit = Trait.FOUR_BIT_EXPERTS in job.rank.traits
    return job.launch_name in CACHES[: 2 - four_bit] and not job.rank.draft_tokens


def check_sparse_norms():
    """The host's own norm takes a batch that its fused all-reduce would, and the hook any other."""
    from vllm.models.deepseek_v32.nvidia import model

    class Norm(torch.nn.Module):
        def forward(self, x, residual):
            return "host"

    norm = Norm()
    norm.forward = lambda x, residual: "hook"
    vllm_norms.leave_to_the_host(RANKS["glm-5.1"])
    batches = torch.empty(42, 0), torch.empty(43, 0)
    assert [model.fused_allreduce_rms_norm(x, x, norm) for x in batches] == ["host", "hook"]


def check_compiled_norms(config, rank):
    """The plugin's pass runs only in the range that the fused all-reduce would leave."""
    from mlafuse.hosts.vllm.passes.compilation import NormQuantPass

    vllm_norms.leave_to_the_host(rank)
    ours = NormQuantPass(digest="", allowed=[], q_lora_rank=None)
    ranges = config.compilation_config.get_compile_ranges()
    taken = {span.end: ours.is_applicable_for_range(span) for span in ranges}
    assert taken == {vllm_norms.most_tokens(rank): False, rank.prefill_tokens: True}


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
        if not job.rank.draft_tokens:
            assert 256 in config.compilation_config.prefill_cudagraph_capture_token_sizes
        if job.name == "r1/mlafuse":
            check_compiled_norms(config, job.rank)
        if job.rank.windowed:
            assert len(config.compilation_config.get_compile_ranges()) <= 1
        if is_built(job):
            with (
                patch.multiple(torch.cuda, Stream=DEFAULT, Event=DEFAULT),
                posing.building(config, "cpu"),
                patch("torch.cuda.current_device", return_value="cpu"),
                patch("torch.accelerator.current_device_index", return_value=0),
                weights.share_experts(),
            ):
                check_weights(initialize_model(config))
                is_fp8 = config.cache_config.cache_dtype.startswith("fp8")
                assert is_fp8 == (job.launch_name == "fp8" or job.rank.windowed)
                if job.name == "glm-5.1/default":
                    check_sparse_norms()
            built.append(job.name)
    return built


@pytest.mark.vllm
def test_vllm(tmp_path):
    assert set(posing.run_in_subprocess(build_in_vllm, tmp_path)) == {*BUILT, *FOUR_BIT}


def check_v4_in_sglang(job, folder):
    """The settings that SGLang resolves as a server starts are given here as they are on Hopper."""
    from sglang.srt.models import deepseek_v4

    import sglang_posing

    arguments = {"moe_runner_backend": "flashinfer_mxfp4"} | sglang_driver.engine_arguments(job)
    sglang_posing.start(attention_backend="dsv4", **arguments)
    fp8_wo_a = FP8_WO_A in job.launch.environment
    with (
        weights.share_experts(),
        patch.object(deepseek_v4, "_FP8_WO_A_GEMM", fp8_wo_a),
        patch("torch.get_device_module"),
    ):
        _, model = sglang_posing.build(folder, deepseek_v4.DeepseekV4ForCausalLM)
    check_weights(model, load=sglang_scheduler.load_weights)
    assert model.model.layers[0].self_attn.wo_a.weight.element_size() == (1 if fp8_wo_a else 2)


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
        if is_built(job) or job.name in OTHER_FORMS:
            if job.rank.windowed:
                check_v4_in_sglang(job, model)
            else:
                with weights.share_experts():
                    check_weights(sglang_posing.build(model)[1])
            built.append(job.name)
    return built


@pytest.mark.sglang
def test_sglang(tmp_path):
    built = posing.run_in_subprocess(build_in_sglang, tmp_path)
    assert set(built) == {*BUILT, *FOUR_BIT, *OTHER_FORMS}
