"""The random weights are well scaled, repeatable, and shared between MoE layers."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from whole_step import fills, four_bit_experts, weights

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


INT4 = torch.arange(16.0) - 8
FP4 = torch.tensor([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])


@pytest.mark.parametrize(("table", "dtype"), [(INT4, torch.bfloat16), (FP4, torch.float8_e8m0fnu)])
def test_four_bit_weights_are_centred_and_have_the_spread_asked_for(table, dtype):
    pairs, scales = torch.empty(64, 256, dtype=torch.uint8), torch.empty(64, 16, dtype=dtype)
    four_bit_experts.fill(pairs, scales, torch.Generator().manual_seed(0), spread=0.02)
    codes = table[torch.stack([pairs & 15, pairs >> 4], 2).flatten(1).long()]
    values = codes * scales.float().repeat_interleave(32, 1)
    assert codes.min() == -codes.max() and codes.unique().numel() == 15
    assert values.std() == pytest.approx(0.02, rel=0.15)
    assert values.mean().abs() < 5e-4


def test_shared_experts_are_repacked_from_a_checkpoints_values_in_every_layer():
    """As Humming does, this back end takes a factor out of the scales where they lie."""

    def repack(layer):
        layer.factor = int(layer.w2_weight_scale.min())
        layer.w2_weight_scale.sub_(layer.factor)

    shapes = dict.fromkeys(("w13_weight", "w2_weight"), ((2, 8, 32), torch.uint8))
    shapes |= dict.fromkeys(four_bit_experts.SCALES, ((2, 8, 2), torch.uint8))
    with weights.share_experts():
        layers = nn.ModuleList(module(**shapes) for _ in range(3))
    for layer in layers:
        layer.quant_method = SimpleNamespace(process_weights_after_loading=repack)
    weights.randomise(layers)
    for layer in layers:
        layer.quant_method.process_weights_after_loading(layer)
        assert layer.quant_method.process_weights_after_loading is repack
    first, _, third = layers
    assert first.w2_weight_scale.data_ptr() == third.w2_weight_scale.data_ptr()
    assert first.factor == third.factor > 100


def test_routes_by_token_id_use_all_experts_and_none_twice():
    table = torch.empty(2000, 6, dtype=torch.int32)
    fills.routes(table, torch.Generator().manual_seed(0), experts=256)
    assert table.sort().values.diff().min() > 0
    assert table.flatten().bincount(minlength=256).min() > 20
