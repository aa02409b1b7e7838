"""The random weights are well scaled, repeatable, and shared between MoE layers."""

import pytest
import torch
from torch import nn

from whole_step import weights

WIDTH = 512


def module(**shapes):
    made = nn.Module()
    for name, (shape, dtype) in shapes.items():
        values = torch.full(shape, torch.nan).to(dtype)
        made.register_parameter(name, nn.Parameter(values, requires_grad=False))
    return made


def linear():
    return module(
        weight=((WIDTH, WIDTH), torch.float8_e4m3fn), weight_scale_inv=((4, 4), torch.float32)
    )


def model():
    norm = module(weight=((WIDTH,), torch.bfloat16))
    made = nn.ModuleDict({"input_layernorm": norm, "q_b_proj": linear(), "o_proj": linear()})
    weights.randomise(made)
    return made


@pytest.mark.parametrize(("name", "gain"), [("q_b_proj", 1.0), ("o_proj", 0.1)])
def test_a_projection_keeps_its_input_s_size_unless_it_writes_the_residual(name, gain):
    layer = model()[name]
    scales = layer.weight_scale_inv.repeat_interleave(128, 0).repeat_interleave(128, 1)
    row_norms = (layer.weight.float() * scales).norm(dim=1)
    assert 0.5 * gain < row_norms.min() and row_norms.max() < 1.5 * gain
    assert layer.weight_scale_inv.unique().numel() == 16


def test_every_engine_gets_the_same_finite_weights():
    for first, second in zip(model().parameters(), model().parameters(), strict=True):
        assert first.float().isfinite().all()
        assert torch.equal(first.float(), second.float())


def test_a_parameter_without_a_rule_is_an_error():
    with pytest.raises(ValueError, match="no rule gives values to sinks"):
        weights.randomise(module(sinks=((4,), torch.float32)))


def test_neighbouring_layers_never_share_their_experts():
    with weights.share_experts():
        layers = [module(w13_weight=((2, 8, 8), torch.bfloat16)) for _ in range(4)]
    first, second, third, fourth = (layer.w13_weight.data_ptr() for layer in layers)
    assert first == third != second == fourth
