"""Layers that mlafuse has no name for are fused as far as they allow, or declined truthfully."""

from pathlib import Path

import pytest

import configs
import posing

pytestmark = pytest.mark.vllm

LONGCAT = {"architectures": ["LongcatFlashForCausalLM"], "model_type": "longcat_flash"}
LONGCAT |= {"num_layers": 1, "ffn_hidden_size": 128, "expert_ffn_hidden_size": 128, "moe_topk": 2}
LONGCAT |= {"n_routed_experts": 4, "zero_expert_num": 2, "zero_expert_type": "identity"}
LONGCAT |= {"mla_scale_q_lora": True, "mla_scale_kv_lora": True}


def _survey(root):
    posing.pose_as_cuda(90)
    import vllm_on_cpu
    from mlafuse.hosts.vllm.blocks.linears import kernel_of

    results = {}
    config, model = vllm_on_cpu.load(Path(root, "longcat"), layers=2, changes=LONGCAT)
    with vllm_on_cpu.serving(config):
        plan = vllm_on_cpu.fuse(model, config)
        results["longcat"] = [vllm_on_cpu.fused(plan, it) for it in range(len(plan.layers))]
    block = {"changes": {"quantization_config": configs.fp8()}, "linear_backend": "cutlass"}
    for name, members in {"asks": {}, "silent": {"input_quant_key": lambda _: None}}.items():
        config, model = vllm_on_cpu.load(Path(root, name), **block)
        kernel = kernel_of(model.model.layers[0].self_attn.q_b_proj)
        kernel.__class__ = type("RenamedKernel", (type(kernel),), members)
        with vllm_on_cpu.serving(config):
            results[name] = vllm_on_cpu.fused(vllm_on_cpu.fuse(model, config))
    return results


@pytest.fixture(scope="module")
def survey(tmp_path_factory):
    return posing.run_in_subprocess(_survey, tmp_path_factory.mktemp("models"))


def test_both_attentions_of_a_longcat_layer_are_fused(survey):
    assert [(it["rope_store"], it["concat_k"]) for it in survey["longcat"]] == [(True, True)] * 2


def test_a_renamed_gemm_that_says_what_it_takes_is_fed(survey):
    assert survey["asks"]["q_norm_quant"] is True


def test_one_that_does_not_is_called_unknown(survey):
    reason = "q_b_proj runs on RenamedKernel, which is unknown to mlafuse"
    assert survey["silent"]["q_norm_quant"] == reason
    assert survey["silent"]["input_norm_quant"] is True
