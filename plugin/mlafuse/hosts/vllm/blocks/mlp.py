"""The hooks after the post-attention norm: `moe_block`, `dense_mlp`, and the way into experts.py.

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
from mlafuse.hosts.vllm.blocks.expert_gemms import Pair
from mlafuse.hosts.vllm.blocks.experts import Around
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


def _moe(
    x: Tensor, values: Tensor | None, scales: Tensor | None, layer_name: LayerNameType, form: str
) -> Tensor:
    """`values` and `scales` are `x` quantised. `form` tells the FX pass how, or is empty."""
    runner = get_layer_from_name(_resolve_layer_name(layer_name))
    if runner.mlafuse_routing and x.shape[0] <= MOE_TOKENS:
        return _small_batch(runner, x)
    if runner.mlafuse_around and x.shape[0]:
        return runner.mlafuse_around.run(runner, x, None if values is None else (values, scales))
    shared, routed = runner._forward_impl(x, x, x)
    return torch.add(shared, routed, alpha=runner.routed_scaling_factor, out=routed)


def _small_batch(runner: Any, x: Tensor) -> Tensor:
    tokens, router, experts = x.shape[0], runner.router, runner.routed_experts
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
        fake_impl=lambda x, *_: x.new_empty(x.shape),
        tags=(torch.Tag.needs_exact_strides,),
    )


class FusedRunner(MoERunner):
    """The host's runner, with the router and all experts in one op."""

    mlafuse_form = ""

    def forward(
        self, hidden_states: Tensor, router_logits: Tensor, quantised: Pair | None = None
    ) -> Tensor:
        values, scales = quantised or (None, None)
        output = torch.ops.mlafuse.vllm_moe.default(
            hidden_states, values, scales, self._encode_layer_name(), self.mlafuse_form
        )
        return self._maybe_reduce_final_output(output, trunc_size=None)


class FusedMlp(DeepseekV2MLP):
    """The host's dense MLP, in one op."""

    def forward(self, x: Tensor) -> Tensor:
        output = torch.ops.mlafuse.vllm_mlp.default(x, _encode_layer_name(self.mlafuse_found_by))
        reduces = self.down_proj.reduce_results and self.down_proj.tp_size > 1
        return tensor_model_parallel_all_reduce(output) if reduces else output


def fuse_moe(block: Any, routing: Routing | None, around: Around | None, edits: Edits) -> None:
    """With `routing`, small batches go through `moe_block`. The others go through `around`."""
    edits.set(block.experts, mlafuse_routing=routing, mlafuse_around=around)
    edits.set_class(block.experts, FusedRunner)


def fuse_dense(mlp: Any, attention: Any, edits: Edits) -> None:
    """An op finds layers by name, and only a dense layer's `attention` has one that it can use."""
    edits.set(attention, mlafuse_mlp=mlp)
    edits.set(mlp, mlafuse_found_by=attention.layer_name)
    edits.set_class(mlp, FusedMlp)
