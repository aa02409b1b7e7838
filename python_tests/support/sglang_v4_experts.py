"""A small DeepSeek-V4 in SGLang, whose MoE blocks compute on the CPU.

The first routes by token id, and the second by score. SGLang's own code orders their scales for
Marlin, and FlashInfer's for CUTLASS. Call `sglang_v4_on_cpu.pose` first. The stand-ins stay for the
rest of the process.
"""

from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.nn.functional import silu

import four_bit
import sglang_v4_on_cpu as v4

_CHANGES = {
    **{"hidden_size": four_bit.HIDDEN, "num_experts_per_tok": 2, "n_shared_experts": 1},
    **{"num_hash_layers": 1, "routed_scaling_factor": 1.5, "swiglu_limit": 10.0},
}
_CHECKPOINTS = {}  # both matrices in float32, by the address of the first one's codes


def _marlin(hidden_states, w1, topk_weights, topk_ids, clamp_limit, **_):
    """With MXFP4 the top-k has applied the routed scale."""
    weights = _CHECKPOINTS[w1.data_ptr()]
    total = four_bit.routed_experts(
        hidden_states, weights, topk_weights, topk_ids, limit=clamp_limit
    )
    return total.bfloat16()


def _cutlass(*, fc1_expert_weights, token_final_scales, token_selected_experts, **given):
    """It takes the up projection's rows first."""
    up_gate, down = _CHECKPOINTS[fc1_expert_weights.data_ptr()]
    weights = up_gate.roll(down.shape[2], 1), down
    choices = token_final_scales, token_selected_experts
    limit = given["swiglu_limit"][0].item()
    given["output"].copy_(four_bit.routed_experts(given["input"], weights, *choices, limit=limit))


def _clamped_activation(gate_up, out, limit):
    gate, up = gate_up.float().chunk(2, 1)
    out.copy_(silu(gate.clamp(max=limit)) * up.clamp(-limit, limit))


def _install():
    import flashinfer.fused_moe
    from sglang.srt.environ import envs
    from sglang.srt.layers.moe import topk
    from sglang.srt.layers.moe.fused_moe_triton import fused_marlin_moe
    from sglang.srt.layers.moe.moe_runner import flashinfer_cutlass
    from sglang.srt.layers.quantization import marlin_utils
    from sglang.srt.models import deepseek_v2

    def top_k(dp_real_rows=None, **given):
        return topk.biased_topk_impl(**given)

    torch.compiler.set_stance("force_eager")
    envs.SGLANG_OPT_USE_FUSED_HASH_TOPK.set(False)
    topk.biased_topk_jit_kernel_impl = top_k
    fused_marlin_moe.fused_marlin_moe = _marlin
    marlin_utils.marlin_make_workspace = lambda *_, **__: None
    kinds = SimpleNamespace(Swiglu=None)
    flashinfer_cutlass._flashinfer_cutlass_fused_moe = lambda: (_cutlass, kinds)
    flashinfer.fused_moe.interleave_moe_weights_for_sm90_mixed_gemm = lambda codes, _: (
        four_bit.interleaved(codes)
    )
    deepseek_v2.silu_and_mul_clamp = _clamped_activation
    deepseek_v2.tiny_gemm_bf16 = lambda x, weight, **_: x.float() @ weight.float().T


def _fill(block, generator):
    from sglang.srt.layers.quantization import marlin_utils_fp4

    block.gate.tiny_router_gemm_max_tokens = 1000
    for name, parameter in block.named_parameters():
        if name.startswith(("gate.weight", "shared_experts")):
            v4.fill(name, parameter.data, generator)
    if block.is_hash:
        block.topk.tid2eid.data.random_(len(block.gate.weight), generator=generator)
    else:
        block.gate.e_score_correction_bias.data.normal_(std=0.2, generator=generator)
        block.topk._forward_method = block.topk.forward_cuda
    layer = block.experts
    weights = [
        four_bit.fill_mxfp4(*(getattr(layer, name).data.view(torch.uint8) for name in names))
        for names in (("w13_weight", "w13_weight_scale_inv"), ("w2_weight", "w2_weight_scale_inv"))
    ]
    with patch.multiple(
        marlin_utils_fp4,
        gptq_marlin_repack=lambda b_q_weight, **_: four_bit.marlin_tiles(b_q_weight.T[None])[0],
        marlin_make_workspace=lambda *_: None,
        create=True,
    ):
        for module in layer, block.shared_experts.gate_up_proj, block.shared_experts.down_proj:
            module.quant_method.process_weights_after_loading(module)
    _CHECKPOINTS[layer.w13_weight.data_ptr()] = weights


def load(folder, backend):
    """A model runner with all of its weights."""
    _install()
    runner = v4.load(v4.build(folder, 0, 0, most_tokens=70, experts=backend, **_CHANGES))
    generator = torch.manual_seed(0)
    for layer in runner.model.model.layers:
        _fill(layer.mlp, generator)
    return runner


def run(runner, block, x):
    """A block's output and its experts."""
    from mlafuse.hosts.sglang.cases.mlp import Blocks

    with torch.no_grad():
        return Blocks(runner).run(block, x)
