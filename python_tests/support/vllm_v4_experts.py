"""A small DeepSeek-V4 in vLLM, whose MoE blocks compute on the CPU.

The first routes by token id, and the second by score. Humming's own code packs their experts.
"""

import json
from unittest.mock import patch

import torch
from torch.nn.functional import softplus

import four_bit
import posing
import vllm_four_bit
import vllm_on_cpu
from configs import windowed

CONFIG = windowed(0, 0) | {
    "hidden_size": four_bit.HIDDEN,
    "num_experts_per_tok": 2,
    "n_shared_experts": 1,
    "num_hash_layers": 1,
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 10.0,
}


def _top_k(gains, ids, _, logits, renormalise, scale, bias, tokens, table, is_padding, **__):
    scores = softplus(logits).sqrt()
    ids.copy_((scores + bias).topk(ids.shape[1]).indices if table is None else table[tokens])
    chosen = scores.gather(1, ids.long())
    gains.copy_(scale * (chosen / chosen.sum(1, keepdim=True) if renormalise else chosen))
    if is_padding is not None:
        ids[is_padding] = -1


def _fill(block, config, widens_scales):
    gate, experts = block.gate, block.experts.routed_experts
    gate.allow_ll_bf16_gemm = False
    gate.weight.normal_(std=four_bit.HIDDEN**-0.5)
    if gate.e_score_correction_bias is not None:
        gate.e_score_correction_bias.normal_(std=0.2)
    for linear in block.shared_experts.gate_up_proj, block.shared_experts.down_proj:
        linear.weight.copy_(torch.randn(linear.weight.shape))
        scales = torch.full(linear.weight_scale_inv.shape, 1.5 * linear.input_size**-0.5).log2()
        dtype = torch.float32 if widens_scales else torch.float8_e8m0fnu  # DeepGEMM's step does.
        linear.weight_scale_inv.data = scales.round().exp2().to(dtype)
    method = experts.quant_method
    if method.experts_cls.__name__.startswith("Humming") and method.activation_key:
        weights = [
            four_bit.fill_mxfp4(experts.w13_weight.data, experts.w13_weight_scale.data),
            four_bit.fill_mxfp4(experts.w2_weight.data, experts.w2_weight_scale.data),
        ]
        vllm_four_bit.finish_loading(experts, config, weights)


def load(folder, changes=None, *, widens_scales=True, **arguments):
    """A config and a model. Experts that are not for Humming with FP8 input are only built."""
    from vllm import _custom_ops
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.models.deepseek_v4.nvidia.model import DeepseekV4ForCausalLM
    from vllm.v1.worker.workspace import init_workspace_manager

    _custom_ops.topk_hash_softplus_sqrt = _top_k
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG | (changes or {})))
    plain = {"enforce_eager": True, "compilation_config": {"custom_ops": ["none", "-quant_fp8"]}}
    sizes = {"max_model_len": 32, "max_num_batched_tokens": 80, "max_num_seqs": 4}
    config = posing.engine_config(folder, linear_backend="cutlass", **plain | sizes | arguments)
    init_workspace_manager(vllm_on_cpu.CPU)
    torch.manual_seed(0)
    with (
        posing.building(config, "cpu"),
        patch.multiple(torch.cuda, Stream=object, Event=object, current_device=lambda: "cpu"),
        patch("torch.accelerator.current_device_index", return_value=0),
    ):
        model = initialize_model(config, model_class=DeepseekV4ForCausalLM)  # and no vision tower
    with torch.no_grad():
        for decoder in model.model.layers:
            _fill(decoder.ffn, config, widens_scales)
    return config, model
