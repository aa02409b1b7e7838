"""The hooks after the post-attention norm: MoE blocks, `dense_mlp`, and the way into experts.py.

A compiled graph serves every batch size, so the choice is made inside one op. That op gives the
unreduced sum, and the all-reduce stays outside it, where vLLM can fuse it with the next norm.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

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
from mlafuse.formats import int4, mxfp4
from mlafuse.fusions import Fusion
from mlafuse.fusions.moe.spec import DENSE_TOKENS, MOE_TOKENS
from mlafuse.hosts.vllm.blocks.expert_gemms import Pair
from mlafuse.hosts.vllm.blocks.experts import Around
from mlafuse.hosts.vllm.blocks.linears import kernel_of
from mlafuse.plan import LayerPlan
from mlafuse.prove.edits import Edits
from mlafuse.runtime.registry import LIBRARY


def block_of(decoder: Any) -> Any:
    """A layer's MLP or MoE block, if it has one. DeepSeek-V4 has its own name for it."""
    return getattr(decoder, "mlp", None) or getattr(decoder, "ffn", None)


def shared_expert_of(runner: Any) -> Any:
    """The MLP that a runner runs beside its routed experts, if any."""
    return runner.shared_experts and runner.shared_experts._layer


def _weights_of(mlp: Any) -> ops.Mlp:
    up, down = (
        kernel_of(linear)._get_layer_params(linear) for linear in (mlp.gate_up_proj, mlp.down_proj)
    )
    return ops.Mlp(up.weight, up.block_scale, down.weight, down.block_scale)


def _fp8_block(runner: Any, x: Tensor, **choosing: Any) -> tuple[Tensor, Tensor]:
    layer = runner.routed_experts
    experts = ops.Mlp(
        gate_up=layer.w13_weight,
        gate_up_scale=layer.w13_weight_scale_inv,
        down=layer.w2_weight,
        down_scale=layer.w2_weight_scale_inv,
    )
    shared = _weights_of(shared_expert_of(runner))
    return ops.moe_block(x, experts=experts, shared=shared, **choosing)


def _int4_block(runner: Any, x: Tensor, **choosing: Any) -> tuple[Tensor, Tensor]:
    layer, mlp = runner.routed_experts, shared_expert_of(runner)
    experts = ops.Mlp(
        gate_up=layer.w13_weight,
        gate_up_scale=layer.w13_weight_scale,
        down=layer.w2_weight,
        down_scale=layer.w2_weight_scale,
    )
    shared = ops.PlainMlp(gate_up=mlp.gate_up_proj.weight, down=mlp.down_proj.weight)
    return ops.int4_moe_block(x, experts=experts, shared=shared, **choosing)


def _mxfp4_block(runner: Any, x: Tensor, **choosing: Any) -> tuple[Tensor, Tensor]:
    layer = runner.routed_experts
    experts = ops.Mxfp4Experts(
        gate_up=layer.w13_weight,
        gate_up_scale=layer.w13_weight_scale,
        gate_up_factor=layer.w13_weight_scale_2,
        down=layer.w2_weight,
        down_scale=layer.w2_weight_scale,
        down_factor=layer.w2_weight_scale_2,
    )
    shared, limit = _weights_of(shared_expert_of(runner)), runner.mlafuse_block.swiglu_limit
    return ops.mxfp4_moe_block(x, experts=experts, shared=shared, swiglu_limit=limit, **choosing)


class _WholeBlock(NamedTuple):
    """An op for the router and all experts. `run` gives it the experts' weights."""

    run: Callable[..., tuple[Tensor, Tensor]]
    max_tokens: int


_WHOLE_BLOCKS = {
    Fusion.MOE_BLOCK: _WholeBlock(_fp8_block, MOE_TOKENS),
    Fusion.INT4_MOE_BLOCK: _WholeBlock(_int4_block, int4.MAX_TOKENS),
    Fusion.MXFP4_MOE_BLOCK: _WholeBlock(_mxfp4_block, mxfp4.MAX_TOKENS),
}


def _moe(
    x: Tensor,
    values: Tensor | None,
    scales: Tensor | None,
    layer_name: LayerNameType,
    form: str,
    input_ids: Tensor | None = None,
) -> Tensor:
    """`values` and `scales` are `x` quantised. `form` tells the FX pass how, or is empty."""
    runner = get_layer_from_name(_resolve_layer_name(layer_name))
    if runner.mlafuse_whole and x.shape[0] <= runner.mlafuse_whole.max_tokens:
        return _small_batch(runner, x, input_ids)
    if runner.mlafuse_around and x.shape[0]:
        return runner.mlafuse_around.run(runner, x, None if values is None else (values, scales))
    shared, routed = runner._forward_impl(x, x, x, input_ids)
    return torch.add(shared, routed, alpha=runner.routed_scaling_factor, out=routed)


def _small_batch(runner: Any, x: Tensor, input_ids: Tensor | None) -> Tensor:
    tokens, router, by_token_id = x.shape[0], runner.router, {}
    if runner.mlafuse_block.by_token_id:
        by_token_id = {"tid2eid": router._hash_indices_table, "input_ids": input_ids}
    output, ids = runner.mlafuse_whole.run(
        runner,
        x,
        router=runner.gate.weight,
        bias=router.e_score_correction_bias,
        routing=runner.mlafuse_block.routing,
        is_padding=base_router.get_moe_padding_mask(tokens),
        **by_token_id,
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
        self,
        hidden_states: Tensor,
        router_logits: Tensor,
        quantised: Pair | None = None,
        *,
        input_ids: Tensor | None = None,
    ) -> Tensor:
        values, scales = quantised or (None, None)
        output = torch.ops.mlafuse.vllm_moe.default(
            hidden_states, values, scales, self._encode_layer_name(), self.mlafuse_form, input_ids
        )
        return self._maybe_reduce_final_output(output, trunc_size=None)


class FusedMlp(DeepseekV2MLP):
    """The host's dense MLP, in one op."""

    def forward(self, x: Tensor) -> Tensor:
        output = torch.ops.mlafuse.vllm_mlp.default(x, _encode_layer_name(self.mlafuse_found_by))
        reduces = self.down_proj.reduce_results and self.down_proj.tp_size > 1
        return tensor_model_parallel_all_reduce(output) if reduces else output


def fuse_moe(decoder: Any, plan: LayerPlan, around: Around | None, edits: Edits) -> None:
    """Small batches go through the MoE block that `plan` has on, and others through `around`."""
    whole = next((block for fusion, block in _WHOLE_BLOCKS.items() if plan.has(fusion)), None)
    if not (plan.layer.mlp and (whole or around)):
        return
    runner = block_of(decoder).experts
    edits.set(runner, mlafuse_whole=whole, mlafuse_block=plan.layer.mlp, mlafuse_around=around)
    edits.set_class(runner, FusedRunner)


def fuse_dense(mlp: Any, attention: Any, edits: Edits) -> None:
    """An op finds layers by name, and only a dense layer's `attention` has one that it can use."""
    edits.set(attention, mlafuse_mlp=mlp)
    edits.set(mlp, mlafuse_found_by=attention.layer_name)
    edits.set_class(mlp, FusedMlp)
