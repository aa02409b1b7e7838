"""A built layer's dense MLP or MoE block, as facts for the guards."""

from collections.abc import Iterator, Set
from typing import Any

import torch
from vllm.model_executor.layers.activation import SiluAndMul, SiluAndMulWithClamp
from vllm.model_executor.models.deepseek_v2 import DeepseekV2MLP, DeepseekV2MoE

from mlafuse.formats import Quant, int4, mxfp4
from mlafuse.formats.moe import Routing, Scoring
from mlafuse.fusions import AROUND_EXPERTS, OF_EXPERTS, Fusion
from mlafuse.hosts.vllm import foreign
from mlafuse.hosts.vllm.blocks import describe_experts, linears
from mlafuse.hosts.vllm.blocks.mlp import (
    FusedMlp,
    FusedRunner,
    MoERunner,
    block_of,
    shared_expert_of,
)
from mlafuse.model.layer import Mlp, Projection
from mlafuse.model.obstacles import Obstacle, only

_ROUTERS = ("GroupedTopKRouter", "FusedTopKBiasRouter")
# Named, as importing them needs a GPU's libraries. V4.1 and other GPUs have classes of their own.
_V4_MOE, _V4_MLP = (f"vllm.models.deepseek_v4.nvidia.model.DeepseekV4{it}" for it in ("MoE", "MLP"))
_ROUTING = ("select_experts", "_select_experts", "_compute_routing")


def describe(decoder: Any, hidden_size: int) -> tuple[Mlp | None, list[Obstacle]]:
    """What follows the post-attention norm, if it is of a class that we hook."""
    block = block_of(decoder)
    if _class_of(block) == _V4_MOE:
        return _describe_v4(block, hidden_size)
    if type(block) in (DeepseekV2MLP, FusedMlp):
        width = block.down_proj.input_size_per_partition
        faults = _dense_faults(block, Quant.FP8_GROUP128, hidden_size=hidden_size, width=width)
        return Mlp(width, _projections(block)), _first({Fusion.DENSE_MLP}, faults)
    if type(block) is not DeepseekV2MoE or type(block.experts) not in (MoERunner, FusedRunner):
        return None, []
    runner, shared = block.experts, block.shared_experts
    routed = describe_experts.describe(runner.routed_experts)
    mlp = Mlp(
        width=runner.moe_config.intermediate_size_per_partition,
        projections=(routed, *(_projections(shared) if shared else ())),
        experts=block.n_routed_experts,
        routing=_routing(runner, Scoring.SIGMOID),
    )
    if routed.gemm == int4.TILED_EXPERTS:
        return mlp, _first({Fusion.INT4_MOE_BLOCK}, _moe_faults(runner, hidden_size, mlp))
    if routed.quant != Quant.FP8_GROUP128:
        return mlp, []
    return mlp, [
        *_first(OF_EXPERTS, _moe_faults(runner, hidden_size, mlp)),
        *_first(AROUND_EXPERTS, _around_faults(runner)),
    ]


def parts_of(module: Any) -> list[Any]:
    """The objects in a MoE runner that are not modules of the model."""
    if not isinstance(module, MoERunner):
        return []
    return [module.router, module._quant_method, _kernel_of(module._quant_method)]


def _class_of(module: Any) -> str:
    return f"{type(module).__module__}.{type(module).__name__}"


def _describe_v4(block: Any, hidden_size: int) -> tuple[Mlp | None, list[Obstacle]]:
    fusion, runner, shared = Fusion.MXFP4_MOE_BLOCK, block.experts, block.shared_experts
    if block.use_native_mega_moe:
        return None, [only(fusion, "MegaMoE routes and exchanges tokens in kernels of its own")]
    if type(runner) not in (MoERunner, FusedRunner):
        return None, []
    routed = describe_experts.describe_v4(runner.routed_experts)
    limit = runner.routed_experts.swiglu_limit
    mlp = Mlp(
        width=runner.moe_config.intermediate_size_per_partition,
        projections=(routed, *(_projections(shared) if shared else ())),
        experts=block.n_routed_experts,
        routing=_routing(runner, Scoring.SQRT_SOFTPLUS),
        swiglu_limit=None if limit is None else float(limit),
        by_token_id=runner.moe_config.has_hash_routing,
    )
    if routed.gemm != mxfp4.PACKED_EXPERTS:
        return mlp, []
    return mlp, _first({fusion}, _v4_faults(block, hidden_size, mlp))


def _v4_faults(block: Any, hidden_size: int, mlp: Mlp) -> Iterator[str | None]:
    runner = block.experts
    if block.use_sequence_parallel:
        yield "under sequence parallelism, each rank has a share of the tokens"
    if runner.router.bias_vl is not None:
        yield "image tokens are routed by a bias of their own"
    yield from _moe_faults(runner, hidden_size, mlp)
    # The checkpoint's are e8m0, which only DeepGEMM's step after loading widens.
    shared, has_loaded = block.shared_experts, runner._quant_method.moe_kernel is not None
    for name, scales in shared.named_parameters() if shared and has_loaded else ():
        if name.endswith("weight_scale_inv") and scales.dtype != torch.float32:
            yield f"the shared expert's scales are {scales.dtype}, not float32"


def _first(fusions: Set[str], faults: Iterator[str | None]) -> list[Obstacle]:
    reason = next(filter(None, faults), None)
    return [Obstacle(reason, frozenset(fusions))] if reason else []


def _projections(mlp: Any) -> tuple[Projection, ...]:
    names = "gate_up_proj", "down_proj"
    return tuple(linears.describe_projection(name, getattr(mlp, name)) for name in names)


def _kernel_of(method: Any) -> Any:
    return method.moe_kernel and method.moe_kernel.fused_experts


def _routing(runner: Any, scoring: Scoring) -> Routing | None:
    router = runner.router
    if type(router).__name__ not in _ROUTERS or router.scoring_func != scoring:
        return None
    if router.e_score_correction_bias is None and not runner.moe_config.has_hash_routing:
        return None
    return Routing(
        top_k=router.top_k,
        groups=getattr(router, "num_expert_group", 1),
        top_groups=getattr(router, "topk_group", 1),
        renormalise=router.renormalize,
        # A model has one of them apply the scale, and gives the other 1.
        scale=router.routed_scaling_factor * runner.routed_scaling_factor,
        round_logits=runner.gate.out_dtype != torch.float32,
        scoring=scoring,
    )


def _is_swiglu(activation: Any, limit: float | None) -> bool:
    if limit is None:
        return type(activation) is SiluAndMul
    if type(activation) is not SiluAndMulWithClamp:
        return False
    return (activation.swiglu_limit, activation.alpha, activation.beta) == (limit, 1, 0)


def _dense_faults(
    mlp: Any, read: Quant, *, hidden_size: int, width: int, swiglu_limit: float | None = None
) -> Iterator[str | None]:
    """The guards refuse projections that are not of the kind that the op would `read`."""
    is_known = type(mlp) in (DeepseekV2MLP, FusedMlp) or _class_of(mlp) == _V4_MLP
    if not (is_known and _is_swiglu(mlp.act_fn, swiglu_limit)):
        yield f"{type(mlp).__name__} with {type(mlp.act_fn).__name__} is not an MLP that we know"
    if all(projection.quant == read for projection in _projections(mlp)):
        yield linears.raw_weights_refusal("gate_up_proj", mlp.gate_up_proj, 2 * width, hidden_size)
        yield linears.raw_weights_refusal("down_proj", mlp.down_proj, hidden_size, width)
    yield foreign.hooked(mlp) or foreign.hooked(mlp.act_fn)


def _moe_faults(runner: Any, hidden_size: int, mlp: Mlp) -> Iterator[str | None]:
    router, experts, gate, config = (
        runner.router,
        runner.routed_experts,
        runner.gate,
        runner.moe_config,
    )
    method, parallel = experts.quant_method, config.moe_parallel_config
    transforms = runner.routed_input_transform, runner.routed_output_transform
    clamps = experts.swiglu_alpha, experts.swiglu_beta
    # The launch's own obstacle gives the reason for these.
    if parallel.use_ep or parallel.dp_size > 1 or parallel.pcp_size > 1 or router.eplb_state:
        return
    faults = {
        "the layer has no shared expert": shared_expert_of(runner) is None,
        f"{type(experts).__name__} is not a class that mlafuse hooks": (
            type(experts).__name__ != "RoutedExperts"
        ),
        "the experts' steps differ from DeepSeek-V3's": experts.activation.value != "silu"
        or experts.apply_router_weight_on_input
        or config.has_bias
        or experts.swiglu_limit != mlp.swiglu_limit
        or any(step is not None for step in (*transforms, *clamps, runner.shared_expert_gate))
        or getattr(_kernel_of(method), "post_gemm2_hook", None),
        "the router is not a plain product in the model's dtype": (
            not gate.is_unquantized or gate.bias is not None or gate.weight.dtype != config.in_dtype
        ),
        "the router reads token ids": config.has_hash_routing != mlp.by_token_id
        or router.bias_vl is not None,
    }
    yield from filter(faults.get, faults)
    yield describe_experts.layout_fault(
        experts, count=mlp.experts, hidden=hidden_size, width=mlp.width
    )
    read = Quant.NONE if mlp.projections[0].gemm == int4.TILED_EXPERTS else Quant.FP8_GROUP128
    yield from _dense_faults(
        shared_expert_of(runner),
        read,
        hidden_size=hidden_size,
        width=mlp.width,
        swiglu_limit=mlp.swiglu_limit,
    )
    yield foreign.hooked(runner, "_forward_impl", "_apply_quant_method")
    yield foreign.hooked(gate) or foreign.hooked(router, *_ROUTING)
    yield foreign.hooked(experts, "forward_modular") or foreign.hooked(method, "apply")


def _around_faults(runner: Any) -> Iterator[str | None]:
    """About the host's steps between the runner and its GEMMs, which our path passes by."""
    if (modular := runner.routed_experts.quant_method.moe_kernel) is None:  # before loading ends
        return
    kernel, dispatcher = modular.fused_experts, modular.prepare_finalize
    if type(dispatcher).__name__ != "MoEPrepareAndFinalizeNoDPEPModular":
        yield f"{type(dispatcher).__name__} is not a class that mlafuse hooks"
    if kernel.expects_unquantized_inputs or getattr(kernel, "defer_finalize", False):
        yield "the experts quantise their own input, or leave their sum to a later kernel"
    yield foreign.hooked(kernel, "apply", "activation", "moe_sum", "_finalize_expert_output")
    yield foreign.hooked(modular, "apply") or foreign.hooked(dispatcher, "prepare", "finalize")
