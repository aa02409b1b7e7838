"""Weights that behave like a checkpoint's, and take little enough memory for several engines."""

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

_EXPERT_WEIGHTS = ("w13_weight", "w2_weight")
# One set of experts is many times the size of L2, so two in turn are as cold as one a layer.
_EXPERT_SETS = 2
# These checkpoints have none of them, so they keep the value that the host gave them.
_CACHE_SCALES = ("q_scale", "k_scale", "v_scale", "prob_scale")
# What a layer adds to the residual stream is kept small. Every token then keeps a direction of its
# own through all the layers, and the router sends it to experts of its own.
_RESIDUAL_WRITERS = ("o_proj.", "down_proj.", "w2_weight")
_RESIDUAL_GAIN = 0.1
_FP8_SPREAD = 64.0
_BLOCK_SCALE = "_scale_inv"


def share_experts() -> RemovableHandle:
    """Have the MoE layers that this process builds take turns on a few sets of expert weights.

    The hook is PyTorch's, so no code of the host changes. It also sees the weights that a back end
    registers after repacking them.
    """
    set_of_layer: dict[int, int] = {}
    storage: dict[tuple[object, ...], Tensor] = {}

    def share(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if name in _EXPERT_WEIGHTS:
            turn = set_of_layer.setdefault(id(module), len(set_of_layer) % _EXPERT_SETS)
            layout = parameter.shape, parameter.stride(), parameter.dtype, parameter.device
            parameter.data = storage.setdefault((turn, name, *layout), parameter.data)

    return nn.modules.module.register_module_parameter_registration_hook(share)


@torch.no_grad()
def randomise(model: nn.Module) -> None:
    """Fill a newly built model as loading a checkpoint would, the same in every engine.

    The hosts' dummy weights are too small for a norm or a scale, and route all tokens alike.
    """
    parameters = dict(model.named_parameters())
    generator = torch.Generator(next(model.parameters()).device).manual_seed(0)
    filled = set()
    for name, parameter in parameters.items():
        if not parameter.is_floating_point() or name.rpartition(".")[2] in _CACHE_SCALES:
            continue
        if parameter.data_ptr() in filled:
            continue
        filled.add(parameter.data_ptr())
        values = parameter.data
        if name.endswith(_BLOCK_SCALE):
            # Scales differ from block to block, so that reading the wrong one shows.
            weight = parameters[name.removesuffix(_BLOCK_SCALE)]
            scale = _spread(name, weight) / _FP8_SPREAD
            values.uniform_(0.5 * scale, 1.5 * scale, generator=generator)
        elif values.element_size() == 1:
            _fill_fp8(values, generator)
        elif name.endswith("bias"):
            values.normal_(std=1e-3, generator=generator)
        elif "norm" in name:
            values.normal_(mean=1.0, std=0.1, generator=generator)
        elif values.dim() >= 2:
            values.normal_(std=_spread(name, values), generator=generator)
        else:
            raise ValueError(f"no rule gives values to {name}, of shape {tuple(values.shape)}")


def _spread(name: str, weight: Tensor) -> float:
    """The standard deviation of a matrix's entries. Most keep the size of their input."""
    if "embed_tokens" in name:
        return 1.0
    gain = _RESIDUAL_GAIN if any(writer in name for writer in _RESIDUAL_WRITERS) else 1.0
    return gain * weight.shape[-1] ** -0.5


def _fill_fp8(values: Tensor, generator: torch.Generator) -> None:
    """PyTorch draws no FP8 values. Experts go a few at a time, to keep the 16-bit copy small."""
    limit = torch.finfo(values.dtype).max
    for chunk in values.split(16) if values.dim() == 3 else [values]:
        wide = torch.empty_like(chunk, dtype=torch.bfloat16)
        chunk.copy_(wide.normal_(std=_FP8_SPREAD, generator=generator).clamp_(-limit, limit))
