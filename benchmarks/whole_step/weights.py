"""Weights that behave like a checkpoint's, and take little enough memory for several engines."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from whole_step import fills, four_bit_experts

_SHARED = (*four_bit_experts.WEIGHTS, *four_bit_experts.SCALES)
# One set of experts is many times the size of L2, so two in turn are as cold as one a layer.
_EXPERT_SETS = 2
# These checkpoints have none of them, so they keep the value that the host gave them.
_CACHE_SCALES = ("q_scale", "k_scale", "v_scale", "prob_scale")
_CACHE_ZEROS = ("q_zero_point", "k_zero_point", "v_zero_point")
# What a layer adds to the residual stream is kept small. Every token then keeps a direction of its
# own through all the layers, and the router sends it to experts of its own.
_RESIDUAL_WRITERS = ("o_proj.", "wo_b.", "down_proj.", "w2_weight")
_RESIDUAL_GAIN = 0.1
_FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
_BLOCK_SCALE = "_scale_inv"


def share_experts() -> RemovableHandle:
    """Have the MoE layers that this process builds take turns on a few sets of expert weights.

    The hook is PyTorch's, so no code of the host changes. It also sees the weights that a back end
    registers after repacking them.
    """
    set_of_layer: dict[int, int] = {}
    storage: dict[tuple[object, ...], Tensor] = {}

    def share(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        is_fp4_scale = name in four_bit_experts.SCALES_AS_IN_FP8 and four_bit_experts.are_in(module)
        if name in _SHARED or is_fp4_scale:
            turn = set_of_layer.setdefault(id(module), len(set_of_layer) % _EXPERT_SETS)
            layout = parameter.shape, parameter.stride(), parameter.dtype, parameter.device
            parameter.data = storage.setdefault((turn, name, *layout), parameter.data)

    return nn.modules.module.register_module_parameter_registration_hook(share)


@torch.no_grad()
def randomise(model: nn.Module) -> None:
    """Fill a newly built model as loading a checkpoint would, the same in every engine.

    The hosts' dummy weights are too small for a norm or a scale, and route all tokens alike.
    4-bit experts get their values later, when the host repacks them.
    """
    generator = torch.Generator(next(model.parameters()).device).manual_seed(0)
    filled = set()
    for name, parameter in model.named_parameters():
        path, _, leaf = name.rpartition(".")
        owner = model.get_submodule(path)
        if four_bit_experts.are_in(owner) and leaf.startswith(("w13_", "w2_")):
            if parameter is four_bit_experts.scales_of(owner)[1]:
                four_bit_experts.fill_before_repacking(owner, down_gain=_RESIDUAL_GAIN)
        elif leaf not in (*_CACHE_SCALES, *_CACHE_ZEROS) and parameter.data_ptr() not in filled:
            filled.add(parameter.data_ptr())
            _fill(parameter.data, generator, name=name, owner=owner)


def _fill(values: Tensor, generator: torch.Generator, *, name: str, owner: Any) -> None:
    leaf = name.rpartition(".")[2]
    if leaf.endswith(_BLOCK_SCALE):
        weight = owner.get_parameter(leaf.removesuffix(_BLOCK_SCALE))
        fills.scales(values, generator, mean=_spread(name, weight) / fills.FP8_SPREAD)
    elif values.dtype in _FP8:
        fills.fp8(values, generator)
    elif leaf == "tid2eid":
        # In vLLM the table belongs to the router, and in SGLang to a module without a matrix.
        experts = len(owner.weight) if hasattr(owner, "weight") else owner.num_experts
        fills.routes(values, generator, experts=experts)
    elif leaf == "attn_sink":
        # The heads that only pad keep their minus infinity.
        values[: owner.n_local_heads].normal_(generator=generator)
    elif leaf.startswith("hc_") and values.dim() == 1:
        values.normal_(mean=1.0 if leaf.endswith("scale") else 0.0, std=0.1, generator=generator)
    elif leaf.endswith("bias"):
        values.normal_(std=1e-3, generator=generator)
    elif "norm" in name:
        values.normal_(mean=1.0, std=0.1, generator=generator)
    elif values.dim() >= 2 and values.is_floating_point():
        values.normal_(std=_spread(name, values), generator=generator)
    else:
        raise ValueError(f"no rule gives values to {name}, of shape {tuple(values.shape)}")


def _spread(name: str, weight: Tensor) -> float:
    """The standard deviation of a matrix's entries. Most keep the size of their input."""
    if "embed_tokens" in name or name.endswith(".ape"):  # tables, which multiply nothing
        return 1.0
    gain = _RESIDUAL_GAIN if any(writer in name for writer in _RESIDUAL_WRITERS) else 1.0
    return gain * weight.shape[-1] ** -0.5
