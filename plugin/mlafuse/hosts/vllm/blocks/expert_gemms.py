"""vLLM's Triton GEMMs for block-FP8 experts, from quantised input up to their sum."""

import copy
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from vllm.model_executor.layers.fused_moe.experts import triton_moe

from mlafuse import ops
from mlafuse.formats.moe import BLOCK

Pair = tuple[Tensor, Tensor]  # quantised values, and their scales
_BLOCK_FP8 = {
    **dict.fromkeys(("use_int8_w8a8", "use_int8_w8a16", "use_int4_w4a16"), False),
    "use_fp8_w8a8": True,
    "per_channel_quant": False,
    "block_shape": [BLOCK, BLOCK],
    "compute_type": tl.bfloat16,
}


def expert_outputs(layer: Any, x: Pair, *, gains: Tensor, ids: Tensor, silu: str | None) -> Tensor:
    """Each chosen expert's output times its gain, [tokens, top_k, hidden], in vLLM's workspace.

    With `silu`, our kernel makes the second GEMM's input in that form, unless vLLM fuses its own.
    """
    modular = layer.quant_method.moe_kernel.impl
    kernel, (tokens, top_k) = modular.fused_experts, ids.shape
    experts, hidden, width = layer.w2_weight.shape
    # Every batch asks for the same buffers as in stock, since vLLM locks their size after a trial.
    spare, workspace, output, _ = modular._allocate_buffers(
        out_dtype=torch.bfloat16,
        device=ids.device,
        M_chunk=tokens,
        M_full=tokens,
        N=2 * width,
        K=hidden,
        top_k=top_k,
        global_num_experts=experts,
        local_num_experts=experts,
        expert_tokens_meta=None,
        activation=layer.activation,
    )
    if silu and not _sorts_rows(kernel, layer, tokens):
        return _with_our_silu(kernel, layer, x, gains, ids, silu, workspace.view(-1))
    # A copy, so that the host's own object goes on summing for any other caller.
    unsummed, kept = copy.copy(kernel), []
    unsummed.moe_sum = lambda rows, *_: kept.append(rows)
    unsummed.apply(
        output=output,
        hidden_states=x[0],
        a1q_scale=x[1],
        a2_scale=None,
        w1=layer.w13_weight,
        w2=layer.w2_weight,
        topk_weights=gains,
        topk_ids=ids,
        activation=layer.activation,
        global_num_experts=experts,
        expert_map=None,
        workspace13=spare,
        workspace2=workspace,
        expert_tokens_meta=None,
        apply_router_weight_on_input=False,
    )
    return kept[0]


def _tuned_as(kernel: Any) -> str:
    return kernel.quant_config.config_name(kernel.quant_dtype)


def _sorts_rows(kernel: Any, layer: Any, tokens: int) -> bool:
    """Whether vLLM's tuning orders this batch's rows by expert, with a fused SiLU of its own."""
    experts, _, width = layer.w2_weight.shape
    tuned = triton_moe.get_moe_configs(
        experts, width, _tuned_as(kernel), BLOCK, BLOCK, down_moe=True
    )
    return bool(tuned and tuned[min(tuned, key=lambda size: abs(size - tokens))].get("USE_TMA"))


def _with_our_silu(
    kernel: Any, layer: Any, x: Pair, gains: Tensor, ids: Tensor, form: str, workspace: Tensor
) -> Tensor:
    up, down, (tokens, top_k) = layer.w13_weight, layer.w2_weight, ids.shape
    config = triton_moe.try_get_optimal_moe_config(
        up.shape, down.shape, top_k, _tuned_as(kernel), tokens, block_shape=[BLOCK, BLOCK]
    )
    order, owners, count = triton_moe._prepare_expert_assignment(
        ids,
        config=config,
        num_tokens=tokens,
        top_k_num=top_k,
        global_num_experts=up.shape[0],
        expert_map=None,
        weights_host_resident=triton_moe._weights_host_resident(up, down),
    )

    def multiply(given: Pair, weights: Tensor, scales: Tensor, times: Tensor | None) -> Tensor:
        product = workspace[: tokens * top_k * weights.shape[1]].view(tokens, top_k, -1)
        triton_moe.invoke_fused_moe_triton_kernel(
            A=given[0],
            A_scale=given[1],
            B=weights,
            B_scale=scales,
            C=product,
            topk_weights=times,
            mul_routed_weight=times is not None,
            sorted_token_ids=order,
            expert_ids=owners,
            num_tokens_post_padded=count,
            top_k=top_k if times is None else 1,  # the products that share a row of the input
            config=config,
            **_BLOCK_FP8,
        )
        return product

    gate_up = multiply(x, up, kernel.w1_scale, None)
    return multiply(ops.silu_quant(gate_up.flatten(0, 1), form), down, kernel.w2_scale, gains)
