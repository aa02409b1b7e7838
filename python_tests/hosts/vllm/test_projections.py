"""A batch too large for the fused projections reaches DeepGEMM as through vLLM's modules."""

from pathlib import Path
from unittest.mock import patch

import pytest
import torch

import posing
import vllm_on_cpu
from models import write_config
from tensors import assert_same_bytes

pytestmark = pytest.mark.vllm

TOKENS = 40


def deep_gemm(activation, weight, out, *, disable_ue8m0_cast):
    assert not disable_ue8m0_cast
    (values, scales), (rows, block_scales) = activation, weight
    blocks = block_scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(rows)]
    out.copy_((values.float() * scales.repeat_interleave(128, 1)) @ (rows.float() * blocks).T)


def build(folder, backend):
    from vllm.model_executor.model_loader.utils import initialize_model

    write_config(Path(folder), "deepseek", "block", 1, **vllm_on_cpu.NARROWEST)
    config = posing.engine_config(folder, max_model_len=64, linear_backend=backend)
    config.kernel_config.ir_op_priority.set_default()
    with posing.building(config, "cpu"):
        model = initialize_model(config)
    with vllm_on_cpu.serving(config):
        vllm_on_cpu.hook_unproven(model, config)
    return model.model.layers[0]


def compare(folder, backend):
    posing.pose_as_cuda(90)
    from vllm.model_executor.kernels.linear.fp8.deep_gemm import _fp8_gemm_nt_op

    from mlafuse.hosts.vllm.blocks.projections import Input

    on_the_cpu = torch.library.Library("vllm", "IMPL")
    on_the_cpu.impl("fp8_gemm_nt_op", _fp8_gemm_nt_op, "CPU")

    decoder = build(folder, backend)
    wrapper = decoder.self_attn.mla_attn
    projections = wrapper.mla_attn.mlafuse_projections
    for _ in "before", "after the host has replaced its weights":
        for module in decoder.modules():
            for name, old in module.named_parameters(recurse=False):
                new = (torch.rand(old.shape) - 0.4).to(old.dtype)
                setattr(module, name, torch.nn.Parameter(new, requires_grad=False))
        weight = decoder.input_layernorm.weight
        given = Input(torch.randn(TOKENS, len(weight)).bfloat16(), None, weight, 1e-6)
        with (
            patch("vllm.utils.deep_gemm._fp8_gemm_nt_impl", deep_gemm),
            patch("vllm.utils.deep_gemm._maybe_configure_pdl"),
        ):
            latents, _ = wrapper.fused_qkv_a_proj(projections.normed(given))
            query, _ = wrapper.q_b_proj(projections.q_normed(latents[:, : wrapper.q_lora_rank]))
            with patch.object(wrapper.q_b_proj, "forward", side_effect=AssertionError):
                got = projections.separate(given)
        assert query.isfinite().all() and query.any()
        assert_same_bytes(got[0], query)
        assert_same_bytes(got[1], latents)


@pytest.mark.parametrize("backend", ["auto", "deep_gemm"])
def test_the_direct_gemms_give_what_the_modules_do(tmp_path, backend):
    posing.run_in_subprocess(compare, tmp_path, backend)
