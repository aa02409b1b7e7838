"""The hooks around the host's expert GEMMs: `moe_norm_quant`, `moe_silu_quant` and `moe_sum`.

The router, the top-k and every GEMM stay vLLM's, and so does the shared expert's second stream.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.runner import shared_experts
from vllm.model_executor.layers.quantization.utils import fp8_utils

from mlafuse import ops
from mlafuse.formats import Activation, ScaleLayout
from mlafuse.formats.activation import SWAP_AB_TOKENS
from mlafuse.formats.moe import BLOCK
from mlafuse.fusions import Fusion
from mlafuse.fusions.norm_quant.spec import common_form
from mlafuse.fusions.silu_quant.spec import shared_form
from mlafuse.hosts.vllm.blocks import norms
from mlafuse.hosts.vllm.blocks.expert_gemms import Pair, expert_outputs
from mlafuse.plan import LayerPlan
from mlafuse.prove.edits import Edits


@dataclass(frozen=True)
class Around:
    """Which steps of a layer's MoE block are ours."""

    form: Activation  # in which the input is quantised
    shared_key: Any  # the shared expert's name for that form, or None if it takes 16 bits
    shared_from: int  # the fewest tokens with which it takes that form
    silu: str | None  # the form that `silu_quant` makes for the routed experts, if it is on
    sums: bool

    def run(self, runner: Any, x: Tensor, quantised: Pair | None) -> Tensor:
        """The unreduced output. `quantised` is `x` in `form`, if the norm has made that."""
        layer, shared = runner.routed_experts, runner.shared_experts
        layer._ensure_moe_quant_config_init()
        given: Any = x
        if self.shared_key and x.shape[0] >= self.shared_from:
            quantised = quantised or self._quantise(x)
            given = norms.Normed(*quantised, x.dtype, x.shape, self.shared_key)
        if not (overlaps := shared.maybe_forward_async(given)):
            shared(given, shared_experts.SharedExpertsOrder.NO_OVERLAP)
        gains, ids = runner.router.select_experts(
            hidden_states=x,
            router_logits=runner.gate(x)[0],
            topk_indices_dtype=layer.quant_method.topk_indices_dtype,
        )
        # `quantised` outlives the wait below, as the shared expert's stream may be reading it.
        values, scales = quantised or self._quantise(x)
        by_row = values, scales.contiguous()
        outputs = expert_outputs(layer, by_row, gains=gains, ids=ids, silu=self.silu)
        if overlaps:
            shared.wait()
        if self.sums:
            return ops.moe_sum(outputs, shared.output, routed_scale=runner.routed_scaling_factor)
        routed = x.new_empty(x.shape)
        layer.quant_method.moe_kernel.fused_experts.moe_sum(outputs, routed)
        return torch.add(shared.output, routed, alpha=runner.routed_scaling_factor, out=routed)

    def _quantise(self, x: Tensor) -> Pair:
        return fp8_utils.per_token_group_quant_fp8(
            x,
            BLOCK,
            column_major_scales=self.form.layout != ScaleLayout.ROW,
            tma_aligned_scales=self.form.layout == ScaleLayout.TMA,
            use_ue8m0=self.form.ue8m0,
        )


def fuse_around(decoder: Any, plan: LayerPlan, edits: Edits) -> Around:
    """Hook the norm and the shared expert as `plan` says. The runner's op does the rest."""
    mlp, block = plan.layer.mlp, decoder.mlp
    assert mlp
    routed, key, silu = mlp.projections[0].form, None, plan.has(Fusion.MOE_SILU_QUANT)
    if emitted := plan.fusions[Fusion.MOE_NORM_QUANT].emits:
        norm = decoder.post_attention_layernorm
        edits.set(norm, forward=partial(_norm, norm, str(emitted)))
        edits.set(block, forward=partial(_block, block))
        edits.set(block.experts, mlafuse_form=str(emitted))
        if common_form(mlp):
            key = norms.invite(block.shared_experts.gate_up_proj, mlp.shared[0].form, edits)
    if silu and (form := shared_form(mlp)):
        down_key = norms.invite(block.shared_experts.down_proj, form, edits)
        edits.set(block.shared_experts.act_fn, forward=partial(_silu, str(form), down_key))
    return Around(
        form=emitted or routed,
        shared_key=key,
        shared_from=SWAP_AB_TOKENS if mlp.shared[0].form.swap_ab else 0,
        silu=str(routed) if silu else None,
        sums=plan.has(Fusion.MOE_SUM),
    )


def _norm(norm: Any, form: str, x: Tensor, residual: Tensor | None = None) -> Any:
    """The quantised form travels on the 16-bit result, so a step that makes a new tensor drops it.

    In a traced graph the norm stays the host's, for its all-reduce fusion or our FX pass to take.
    """
    if torch.compiler.is_compiling():
        return type(norm).forward(norm, x, residual)
    values, scales, normed = ops.norm_quant(
        x, norm.weight, norm.variance_epsilon, form, residual, keep_normed=True
    )
    normed.mlafuse_pair = values, scales
    return normed if residual is None else (normed, residual)


def _block(block: Any, x: Tensor, **options: Any) -> Tensor:
    if torch.compiler.is_compiling() or not (pair := getattr(x, "mlafuse_pair", None)):
        return type(block).forward(block, x, **options)
    return block.experts(x, x, pair)


def _silu(form: str, key: Any, gate_up: Tensor) -> norms.Normed:
    values, scales = ops.silu_quant(gate_up, form)
    return norms.Normed(values, scales, gate_up.dtype, values.shape, key)
