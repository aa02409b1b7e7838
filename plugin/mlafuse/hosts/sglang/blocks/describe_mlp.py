"""A built layer's dense MLP or MoE block, as facts for the guards."""

from collections.abc import Iterator, Set
from typing import Any

import torch
from sglang.srt.layers.moe import topk
from sglang.srt.models.deepseek_v2 import DeepseekV2MLP, DeepseekV2MoE
from sglang.srt.runtime_context import get_platform

from mlafuse.formats import Quant, int4, mxfp4
from mlafuse.formats.moe import BLOCK, Routing, Scoring
from mlafuse.fusions import OF_EXPERTS, Fusion
from mlafuse.hosts.sglang.blocks import linears
from mlafuse.hosts.sglang.blocks.mlp import FusedMlp, FusedMoe
from mlafuse.hosts.sglang.foreign import replaced, watched
from mlafuse.hosts.sglang.rules.launch import block_fp8_experts
from mlafuse.hosts.sglang.rules.windowed import FLASHINFER_EXPERTS, MARLIN_EXPERTS
from mlafuse.model.layer import Mlp, Projection
from mlafuse.model.obstacles import Obstacle

_MLPS, _MOES = (DeepseekV2MLP, FusedMlp), (DeepseekV2MoE, FusedMoe)
_LINEARS = ("gate_up_proj", "down_proj")
_MOE_STEPS = ("forward_normal", "forward_normal_dual_stream", "gate_and_topk")


def describe(
    decoder: Any, hidden_size: int, dtype: torch.dtype
) -> tuple[Mlp | None, list[Obstacle]]:
    """What follows the post-attention norm, if it is of a class that we hook."""
    block: Any = getattr(decoder, "mlp", None)
    if type(block) in _MLPS:
        width = _built(block.down_proj).input_size_per_partition
        faults = _dense_faults(
            block, Quant.FP8_GROUP128, hidden_size=hidden_size, width=width, dtype=dtype
        )
        return Mlp(width, _projections(block, dtype)), _first({Fusion.DENSE_MLP}, faults)
    if type(block) not in _MOES:
        return None, []
    experts, shared = _built(block.experts), block.shared_experts
    mlp = Mlp(
        width=experts.intermediate_size_per_partition,
        projections=(_routed(experts), *(_projections(shared, dtype) if shared else ())),
        experts=len(block.gate.weight),
        routing=_routing(block),
        # In any other model a limit is a fault, as no fusion of its experts clamps.
        swiglu_limit=experts.moe_runner_config.swiglu_limit if block.is_deepseek_v4 else None,
        by_token_id=block.is_hash,
    )
    if mlp.projections[0].quant == Quant.OTHER or not mlp.routing:
        return mlp, []
    fusions = {Fusion.INT4_MOE_BLOCK} if _is_tiled_int4(experts) else OF_EXPERTS
    return mlp, _first(fusions, _moe_faults(block, hidden_size, mlp, dtype))


def has_experts(decoder: Any) -> bool:
    """Whether the layer has a MoE block of a class that we hook."""
    return type(getattr(decoder, "mlp", None)) in _MOES


def scopes_of(decoder: Any) -> set[str]:
    """The names of the classes and functions through which the block reaches its kernels."""
    block: Any = getattr(decoder, "mlp", None)
    if type(block) not in (*_MLPS, *_MOES):
        return set()
    dense = [module for module in block.modules() if type(module) in _MLPS]
    names = {kind.__name__ for module in (block, *dense) for kind in type(module).__mro__}
    if type(block) in _MOES:
        experts = _built(block.experts)
        methods = experts.quant_method, getattr(experts, "scheme", None)
        names |= {type(method).__name__ for method in methods}
    return names.union(
        *(linears.scopes_of(getattr(mlp, name)) for mlp in dense for name in _LINEARS)
    )


def _built(layer: Any) -> Any:
    return getattr(layer, "base_layer", layer)  # LoRA has an obstacle of its own.


def _first(fusions: Set[str], faults: Iterator[str | None]) -> list[Obstacle]:
    reason = next(filter(None, faults), None)
    return [Obstacle(reason, frozenset(fusions))] if reason else []


def _projections(mlp: Any, dtype: torch.dtype) -> tuple[Projection, ...]:
    return tuple(linears.describe_projection(name, getattr(mlp, name), dtype) for name in _LINEARS)


def _is_tiled_int4(experts: Any) -> bool:
    """The scheme's subclasses lay the weights out for other kernels than Marlin."""
    scheme: Any = getattr(experts, "scheme", None)
    return (
        type(experts.quant_method).__name__ == "CompressedTensorsFusedMoEMethod"
        and type(scheme).__name__ == "CompressedTensorsWNA16MoE"
        and (scheme.num_bits, scheme.group_size, scheme.sym) == (4, int4.GROUP, True)
        and scheme.actorder in (None, "static")
    )


def _routed(experts: Any) -> Projection:
    if _is_tiled_int4(experts):
        return Projection("experts", Quant.NONE, int4.TILED_EXPERTS)
    method, block = experts.quant_method, [BLOCK, BLOCK]
    if type(method).__name__ == "Mxfp4MarlinMoEMethod":
        return MARLIN_EXPERTS
    # For FP8 activations, FlashInfer has other layouts.
    if type(method).__name__ == "Mxfp4FlashinferCutlassMoEMethod" and not (
        method._use_sm90_humming or method._use_mxfp8_act_scaling
    ):
        return FLASHINFER_EXPERTS
    plain = (
        type(method).__name__ == "Fp8MoEMethod"
        and not (method.use_mxfp8 or method.is_fp4_expert or method.use_marlin)
        and method.weight_block_size == block == (method.w2_weight_block_size or block)
    )
    if not plain:
        return Projection("experts", Quant.OTHER, type(method).__name__)
    backend = (
        method.runner.runner_backend if method._owns_moe_runner else method._moe_runner_backend
    )
    return block_fp8_experts(backend.value, get_platform().is_hip)


def _routing(block: Any) -> Routing | None:
    """DeepSeek-V4 has scores of its own and no groups, and some of its layers have a table."""
    chooser, scale, is_v4 = block.topk, block.routed_scaling_factor, block.is_deepseek_v4
    scoring = Scoring.SQRT_SOFTPLUS if is_v4 else Scoring.SIGMOID
    if is_v4 and type(chooser).__name__ == "HashTopK" and chooser.score_func == scoring:
        return Routing(top_k=chooser.tid2eid.shape[1], scale=scale, scoring=scoring)
    config = chooser.topk_config if type(chooser) is topk.TopK else None
    if not config or config.scoring_func != scoring or bool(config.use_grouped_topk) == is_v4:
        return None
    if config.correction_bias is None or config.custom_routing_function:
        return None
    return Routing(
        top_k=config.top_k - config.num_shared_topk_slots,
        groups=1 if is_v4 else config.num_expert_group,
        top_groups=1 if is_v4 else config.topk_group,
        renormalise=config.renormalize,
        scale=scale,
        scoring=scoring,
    )


def _dense_faults(
    mlp: Any,
    read: Quant,
    *,
    hidden_size: int,
    width: int,
    dtype: torch.dtype,
    limit: float | None = None,
) -> Iterator[str | None]:
    """The guards refuse projections that are not of the kind that the op would `read`."""
    if not all(projection.quant == read for projection in _projections(mlp, dtype)):
        return
    if type(mlp) not in _MLPS or mlp.swiglu_limit != limit:
        yield "the MLP's steps differ from DeepSeek-V3's"
    yield linears.raw_weights_refusal("gate_up_proj", mlp.gate_up_proj, 2 * width, hidden_size)
    yield linears.raw_weights_refusal("down_proj", mlp.down_proj, hidden_size, width)
    if _built(mlp.down_proj).reduce_results or _built(mlp.down_proj).use_decode_attn_tp:
        yield "the MLP does its own all-reduce"
    yield watched(mlp) or watched(mlp.act_fn)


def _moe_faults(block: Any, hidden_size: int, mlp: Mlp, dtype: torch.dtype) -> Iterator[str | None]:
    experts, gate = _built(block.experts), block.gate
    config, held = experts.moe_runner_config, mlp.experts + block.num_fused_shared_experts
    # The launch's own obstacle gives the reason for these.
    if block.moe_ep_size > 1 or block._enable_a2a_moe or topk.is_expert_remapping_enabled():
        return
    is_int4, bias = _is_tiled_int4(experts), gate.e_score_correction_bias
    down = experts.w2_weight_packed if is_int4 else experts.w2_weight
    tiles = mlp.width // int4.TILE_INPUTS, 2 * hidden_size
    of_4_bits = {
        int4.TILED_EXPERTS: tiles,
        mxfp4.TILED_EXPERTS: tiles,
        mxfp4.INTERLEAVED_EXPERTS: (hidden_size, mlp.width // 2),
    }.get(mlp.projections[0].gemm)
    shape = of_4_bits or (hidden_size, mlp.width)
    clamps = config.gemm1_alpha, config.gemm1_beta, config.gemm1_clamp_limit
    faults = {
        f"{type(experts).__name__} is not a class that mlafuse hooks": (
            type(experts).__name__ != "FusedMoE"
        ),
        "the experts are padded, mapped or lent by other ranks": (
            down.shape != (held, *shape)
            or experts._dwdp_bound
            or block.topk.enable_waterfill
            or block.topk.routing_inputs()[1] is not None
        ),
        "the shared expert is not a single one, split as the others are": (
            block.num_fused_shared_experts > 1 or block._shared_expert_tp1
        ),
        "the shared expert is one more of the 4-bit experts": of_4_bits and held > mlp.experts,
        "the shared expert overlaps the experts' combine": block._fuse_shared_experts_inside_sbo,
        "the experts' steps differ from DeepSeek-V3's": config.activation != "silu"
        or not config.is_gated
        or config.apply_router_weight_on_input
        or config.no_combine
        or experts.reduce_results
        or any(clamp is not None for clamp in clamps)
        or config.swiglu_limit != mlp.swiglu_limit
        or getattr(experts, "w2_weight_bias", None) is not None,
        "the router is not a plain product in the model's dtype": gate.weight.dtype != dtype,
        "the router's bias is not float32": bias is not None and bias.dtype != torch.float32,
        "the routing is simulated": topk.routing_simulation_enabled(),
    }
    yield from filter(faults.get, faults)
    if shared := block.shared_experts:
        read = Quant.NONE if is_int4 else Quant.FP8_GROUP128
        yield from _dense_faults(
            shared,
            read,
            hidden_size=hidden_size,
            width=mlp.width,
            dtype=dtype,
            limit=mlp.swiglu_limit,
        )
    yield replaced(block, *_MOE_STEPS) or watched(gate) or watched(block.topk) or watched(experts)
    yield replaced(experts, "forward_impl", "run_moe_core") or replaced(
        experts.quant_method, "apply"
    )
    if is_int4:
        yield replaced(experts.scheme, "apply_weights")
