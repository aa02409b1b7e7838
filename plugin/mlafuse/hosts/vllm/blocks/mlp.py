"""The hooks after the post-attention norm: `moe_block` and `dense_mlp`.

A compiled graph serves every batch size, so the choice is made inside one op. That op gives the
unreduced sum, and the all-reduce stays outside it, where vLLM can fuse it with the next norm.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.router import base_router
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner, get_layer_from_name
from vllm.model_executor.models.deepseek_v2 import DeepseekV2MLP
from vllm.utils.torch_utils import (
    LayerNameType,
    _encode_layer_name,
    _resolve_layer_name,
    direct_register_custom_op,
)

from mlafuse import ops
from mlafuse.formats.moe import Routing
from mlafuse.fusions.moe.spec import DENSE_TOKENS, MOE_TOKENS
from mlafuse.hosts.vllm.blocks.linears import kernel_of
from mlafuse.prove.edits import Edits
from mlafuse.runtime.registry import LIBRARY


def shared_expert_of(runner: Any) -> Any:
    """The MLP that a runner runs beside its routed experts, if any."""
    return runner.shared_experts and runner.shared_experts._layer


def _weights_of(mlp: Any) -> ops.Mlp:
    up, down = (
        kernel_of(linear)._get_layer_params(linear) for linear in (mlp.gate_up_proj, mlp.down_proj)
    )
    return ops.Mlp(up.weight, up.block_scale, down.weight, down.block_scale)


def _moe(x: Tensor, layer_name: LayerNameType) -> Tensor:
    runner = get_layer_from_name(_resolve_layer_name(layer_name))
    tokens, router, experts = x.shape[0], runner.router, runner.routed_experts
    if tokens > MOE_TOKENS:
        shared, routed = runner._forward_impl(x, x, x)
        return torch.add(shared, routed, alpha=runner.routed_scaling_factor, out=routed)
    output, ids = ops.moe_block(
        x,
        router=runner.gate.weight,
        bias=router.e_score_correction_bias,
        routing=runner.mlafuse_routing,
        experts=ops.Mlp(
            gate_up=experts.w13_weight,
            gate_up_scale=experts.w13_weight_scale_inv,
            down=experts.w2_weight,
            down_scale=experts.w2_weight_scale_inv,
        ),
        shared=_weights_of(shared_expert_of(runner)),
        is_padding=base_router.get_moe_padding_mask(tokens),
    )
    # vLLM binds these after the model is loaded.
    if router.capture_fn is not None:
        router.capture_fn(ids)
    if router._routing_replay_out is not None:
        router._routing_replay_out[:tokens].copy_(ids)
    return output


def _mlp(x: Tensor, layer_name: LayerNameType) -> Tensor:
    attention = get_forward_context().no_compile_layers[_resolve_layer_name(layer_name)]
    mlp = attention.mlafuse_mlp
    if x.shape[0] <= DENSE_TOKENS:
        return ops.mlp(x, _weights_of(mlp))
    gate_up, _ = mlp.gate_up_proj(x)
    return mlp.down_proj.quant_method.apply(mlp.down_proj, mlp.act_fn(gate_up), bias=None)


for _name, _function in ("vllm_moe", _moe), ("vllm_mlp", _mlp):
    direct_register_custom_op(
        _name,
        _function,
        target_lib=LIBRARY,
        dispatch_key="CompositeExplicitAutograd",
        fake_impl=lambda x, layer_name: x.new_empty(x.shape),
        tags=(torch.Tag.needs_exact_strides,),
    )


class FusedRunner(MoERunner):
    """The host's runner, with the router and all experts in one op."""

    def forward(self, hidden_states: Tensor, router_logits: Tensor) -> Tensor:
        output = torch.ops.mlafuse.vllm_moe.default(hidden_states, self._encode_layer_name())
        return self._maybe_reduce_final_output(output, trunc_size=None)


class FusedMlp(DeepseekV2MLP):
    """The host's dense MLP, in one op."""

    def forward(self, x: Tensor) -> Tensor:
        output = torch.ops.mlafuse.vllm_mlp.default(x, _encode_layer_name(self.mlafuse_found_by))
        reduces = self.down_proj.reduce_results and self.down_proj.tp_size > 1
        return tensor_model_parallel_all_reduce(output) if reduces else output


def fuse_moe(block: Any, routing: Routing, edits: Edits) -> None:
    """Send a MoE block's small batches through `moe_block`."""
    edits.set(block.experts, mlafuse_routing=routing)
    edits.set_class(block.experts, FusedRunner)


def fuse_dense(mlp: Any, attention: Any, edits: Edits) -> None:
    """An op finds layers by name, and only a dense layer's `attention` has one that it can use."""
    edits.set(attention, mlafuse_mlp=mlp)
    edits.set(mlp, mlafuse_found_by=attention.layer_name)
    edits.set_class(mlp, FusedMlp)
