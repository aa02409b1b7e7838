"""Seeded 4-bit experts and their routers, as a checkpoint holds them."""

import torch

from whole_step import four_bit_experts

# A bias lifts this many experts more than a token takes above all the others. A token's route then
# depends on the token, but a rounding seldom flips it, as it would among hundreds.
_SPARE_EXPERTS = 2
_LIFT = 4.0
# Drawing gigabytes would take a minute. Copies that are shifted by multiples of this prime have
# no row in common.
_SHIFT = 4099


def router_bias(config, generator):
    """The float32 bias of a router that selects by score."""
    experts, lifted = config["n_routed_experts"], config["num_experts_per_tok"] + _SPARE_EXPERTS
    bias = 0.01 * torch.randn(experts, generator=generator)
    bias[torch.randperm(experts, generator=generator)[:lifted]] += _LIFT
    return bias


def matrices(config, generator, *, names, scale_dtype):
    """Each expert's gate, up and down matrix: its name, two weights a byte, and its scales."""
    hidden, width = config["hidden_size"], config["moe_intermediate_size"]
    shapes = (width, hidden), (width, hidden), (hidden, width)
    for name, (outputs, inputs) in zip(names, shapes, strict=True):
        pairs = torch.empty(outputs, inputs // 2, dtype=torch.uint8)
        scales = torch.empty(outputs, inputs // four_bit_experts.GROUP, dtype=scale_dtype)
        four_bit_experts.fill(pairs, scales, generator, spread=inputs**-0.5)
        for expert in range(config["n_routed_experts"]):
            shift = expert * _SHIFT
            yield f"experts.{expert}.{name}", pairs.roll(shift), scales.roll(shift)
