"""Other tests trust that a posing vLLM chooses as it would on the real GPU."""

import pytest

from moe_models import write_models
from posing import building, engine_config, pose_as_cuda, run_in_subprocess

pytestmark = pytest.mark.vllm


def kernels(root, capabilities):
    """The GEMM and attention back end of a block and a per-channel layer, on each GPU in turn."""
    chosen = {}
    for capability in capabilities:
        pose_as_cuda(capability)
        from vllm.model_executor.models.deepseek_v2 import DeepseekV2DecoderLayer

        for name in ("block", "compressed-channel"):
            config = engine_config(f"{root}/{name}")
            with building(config):
                attention = DeepseekV2DecoderLayer(config, "model.layers.0").self_attn
            projection = attention.fused_qkv_a_proj
            method = getattr(projection, "scheme", None) or projection.quant_method
            # Weight-only schemes keep their kernel under another name.
            gemm = getattr(method, "fp8_linear", method)
            backend = attention.mla_attn.mla_attn.attn_backend.get_name()
            chosen[f"{capability} {name}"] = [type(gemm).__name__, backend]
    return chosen


def test_choices_are_those_of_the_gpu_whichever_came_before(tmp_path):
    root = write_models(tmp_path)
    forwards = run_in_subprocess(kernels, root, [80, 90, 100, 120])
    assert forwards == run_in_subprocess(kernels, root, [120, 100, 90, 80])
    assert forwards["90 block"][0] == "FlashInferFp8DeepGemmDynamicBlockLinearKernel"
    assert "Cutlass" in forwards["90 compressed-channel"][0]
    assert "Marlin" in forwards["80 block"][0]
