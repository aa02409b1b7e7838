"""The hooks after the post-attention norm: `moe_block`, its 4-bit forms and `dense_mlp`."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from sglang.srt.distributed.device_communicators.pynccl_allocator import use_symmetric_memory
from sglang.srt.eplb import expert_distribution
from sglang.srt.layers.dp_attention import is_allocation_symmetric
from sglang.srt.layers.logits_processor import get_in_autotune_dummy_run
from sglang.srt.layers.moe import topk
from sglang.srt.models import deepseek_v2
from sglang.srt.models.deepseek_v2 import DeepseekV2MLP, DeepseekV2MoE
from sglang.srt.runtime_context import get_parallel
from torch import Tensor

from mlafuse import ops
from mlafuse.formats import Activation, Quant, int4, mxfp4
from mlafuse.fusions import Fusion
from mlafuse.fusions.moe.spec import DENSE_TOKENS, MOE_TOKENS
from mlafuse.hosts.sglang.blocks import linears
from mlafuse.plan import LayerPlan
from mlafuse.prove.edits import Edits

# Each of these asks for something other than the whole sum of the usual experts.
_SPECIAL = ("skip_shared_experts", "use_vision_topk", "return_moe_output")
_BLOCK_FP8 = Activation(Quant.FP8_GROUP128)


def _is_small(x: Any, max_tokens: int) -> bool:
    """A traced graph serves batches of every size."""
    if torch.compiler.is_compiling() or not isinstance(x, Tensor):
        return False
    return 0 < x.shape[0] <= max_tokens


def _weights_of(mlp: Any) -> ops.Mlp:
    up, down = (
        linears.weights_of(linear, _BLOCK_FP8) for linear in (mlp.gate_up_proj, mlp.down_proj)
    )
    assert up[1] is not None and down[1] is not None
    return ops.Mlp(gate_up=up[0], gate_up_scale=up[1], down=down[0], down_scale=down[1])


def _fp8_block(block: Any, x: Tensor, **choosing: Any) -> tuple[Tensor, Tensor]:
    layer = block.experts
    experts = ops.Mlp(
        gate_up=layer.w13_weight,
        gate_up_scale=layer.w13_weight_scale_inv,
        down=layer.w2_weight,
        down_scale=layer.w2_weight_scale_inv,
    )
    if block.num_fused_shared_experts:  # It is then the last of the experts.
        shared = ops.Mlp(*(weights[-1] for weights in experts))
        experts = ops.Mlp(*(weights[:-1] for weights in experts))
    else:
        shared = block.shared_experts and _weights_of(block.shared_experts)
    return ops.moe_block(x, experts=experts, shared=shared, **choosing)


def _int4_block(block: Any, x: Tensor, **choosing: Any) -> tuple[Tensor, Tensor]:
    layer, mlp = block.experts, block.shared_experts
    experts = ops.Mlp(
        gate_up=layer.w13_weight_packed,
        gate_up_scale=layer.w13_weight_scale,
        down=layer.w2_weight_packed,
        down_scale=layer.w2_weight_scale,
    )
    shared = mlp and ops.PlainMlp(gate_up=mlp.gate_up_proj.weight, down=mlp.down_proj.weight)
    return ops.int4_moe_block(x, experts=experts, shared=shared, **choosing)


def _mxfp4_block(block: Any, x: Tensor, **choosing: Any) -> tuple[Tensor, Tensor]:
    layer, described = block.experts, block.mlafuse_block
    experts: ops.TiledMxfp4Experts | ops.InterleavedMxfp4Experts
    if described.projections[0].gemm == mxfp4.TILED_EXPERTS:
        experts = ops.TiledMxfp4Experts(
            gate_up=layer.w13_weight,
            gate_up_scale=layer.w13_weight_scale,
            down=layer.w2_weight,
            down_scale=layer.w2_weight_scale,
        )
    else:
        experts = ops.InterleavedMxfp4Experts(
            gate_up=layer.w13_weight,
            gate_up_scale=layer.w13_weight_scale_inv.flatten(2),
            down=layer.w2_weight,
            down_scale=layer.w2_weight_scale_inv.flatten(2),
        )
    shared = block.shared_experts and _weights_of(block.shared_experts)
    limit = described.swiglu_limit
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


def memory_for_the_all_reduce() -> contextlib.AbstractContextManager[Any]:
    """Within this, new tensors lie in symmetric memory if the launch asks for that."""
    return use_symmetric_memory(get_parallel().tp_group, disabled=not is_allocation_symmetric())


class FusedMoe(DeepseekV2MoE):
    """The host's block, with the router and all experts of a small batch in one op."""

    def forward_normal(self, hidden_states: Tensor, *args: Any, **options: Any) -> Any:
        if self._fuses(hidden_states, options):
            return self._fused(hidden_states, options)
        return super().forward_normal(hidden_states, *args, **options)

    def forward_normal_dual_stream(self, hidden_states: Tensor, *args: Any, **options: Any) -> Any:
        if self._fuses(hidden_states, options):
            return self._fused(hidden_states, options)
        return super().forward_normal_dual_stream(hidden_states, *args, **options)

    def _fuses(self, x: Tensor, options: dict[str, Any]) -> bool:
        # FlashInfer tunes its experts for all batch sizes in one pass, which may be small.
        if not _is_small(x, self.mlafuse_whole.max_tokens) or get_in_autotune_dummy_run():
            return False
        return not any(map(options.get, _SPECIAL))

    def _fused(self, x: Tensor, options: dict[str, Any]) -> Any:
        chooser = self.topk
        real_tokens, _ = chooser.routing_inputs()
        if self.is_hash:
            choosing = {"tid2eid": chooser.tid2eid, "input_ids": options["input_ids_global"]}
        else:
            choosing = {"bias": chooser.topk_config.correction_bias}
        with memory_for_the_all_reduce():
            output, ids = self.mlafuse_whole.run(
                self,
                x,
                router=self.gate.weight,
                routing=self.mlafuse_block.routing,
                real_tokens=real_tokens,
                **choosing,
            )
        if self.is_hash:  # SGLang records the load of such a layer, but captures no routes.
            expert_distribution.get_global_expert_distribution_recorder().on_select_experts(ids)
        else:  # This gives the ids to the capture of routed experts and to the load recorder.
            topk.build_precomputed_topk_output(None, ids, chooser.topk_config, chooser.layer_id)
        if options.get("leave_output_sum"):  # DeepSeek-V4's boundary does the all-reduce.
            return deepseek_v2.MergedMoEOutput(
                routed=output,
                shared=None,
                experts=self.experts,
                routed_scaling_factor=1.0,
                shared_is_replicated=False,
            )
        return self._finalize_normal_output(output, None)


class FusedMlp(DeepseekV2MLP):
    """The host's dense MLP, with a small batch in one op. The layer's boundary reduces it."""

    def forward(self, x: Any, *args: Any, **options: Any) -> Tensor:
        if not _is_small(x, DENSE_TOKENS) or options.get("gateup_pre_quant") is not None:
            return super().forward(x, *args, **options)
        with memory_for_the_all_reduce():
            return ops.mlp(x, _weights_of(self))


def fuse_moe(decoder: Any, plan: LayerPlan, edits: Edits) -> None:
    """Send small batches through the MoE block that `plan` has on, if any."""
    whole = next((block for fusion, block in _WHOLE_BLOCKS.items() if plan.has(fusion)), None)
    if whole and plan.layer.mlp:
        edits.set(decoder.mlp, mlafuse_whole=whole, mlafuse_block=plan.layer.mlp)
        edits.set_class(decoder.mlp, FusedMoe)


def fuse_dense(mlp: Any, edits: Edits) -> None:
    """Send a dense MLP's small batches through `mlp`."""
    edits.set_class(mlp, FusedMlp)
