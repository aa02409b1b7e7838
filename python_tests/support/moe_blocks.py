"""What both hosts' tests of the MoE block share: a model, a stand-in, a yardstick and faults."""

import contextlib
import functools
from unittest.mock import patch

import torch
from torch.nn.functional import silu

from mlafuse import ops
from mlafuse.prove.edits import Edits
from mlafuse.runtime.readback import relative_error

# Changes to a config: a dense layer, and then one with experts.
GROUPED = {
    "first_k_dense_replace": 1,
    "moe_layer_freq": 1,
    "moe_intermediate_size": 128,
    "n_routed_experts": 32,
    "n_shared_experts": 1,
    "num_experts_per_tok": 4,
    "n_group": 4,
    "topk_group": 2,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "hidden_act": "silu",
}
FLAT = GROUPED | {"n_group": 1, "topk_group": 1}
ROUNDING = 2**-7  # A host rounds the routed sum, its scaled form and the total, each to 16 bits.


def widened(weight, scales):
    return weight.float() * scales.repeat_interleave(128, -2).repeat_interleave(128, -1)


def quantised(x):
    """What is left of rows after a host's block-FP8 quantiser."""
    groups = x.float().unflatten(-1, (-1, 128))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
    return ((groups / scales).to(torch.float8_e4m3fn).float() * scales).flatten(-2)


def routed_experts(x, weights, gains, ids):
    """Stands in for a host's expert kernels. `x` is in float32, and has been quantised."""
    total = torch.zeros_like(x)
    for expert in ids[ids >= 0].unique():
        tokens, ranks = (ids == expert).nonzero().unbind(1)
        gate_up, gate_up_scale, down, down_scale = (tensor[expert] for tensor in weights)
        gate, up = (x[tokens] @ widened(gate_up, gate_up_scale).T).bfloat16().chunk(2, 1)
        output = quantised(silu(gate) * up) @ widened(down, down_scale).T
        total[tokens] += (output * gains[tokens, ranks, None]).bfloat16()
    return total


def by_transformers(x, *, router, bias, routing, experts, shared, **_):
    """DeepSeek-V3's block in float32, from the arguments of `moe_block`: its output and ids."""
    from transformers.models.deepseek_v3 import DeepseekV3Config, modeling_deepseek_v3

    config = DeepseekV3Config(
        hidden_size=x.shape[1],
        moe_intermediate_size=shared.down.shape[1],
        n_routed_experts=len(router),
        num_experts_per_tok=routing.top_k,
        n_group=routing.groups,
        topk_group=routing.top_groups,
        norm_topk_prob=routing.renormalise,
        routed_scaling_factor=routing.scale,
        experts_implementation="eager",
    )
    with torch.device("meta"):
        block = modeling_deepseek_v3.DeepseekV3MoE(config)
    gate, up = widened(*shared[:2]).chunk(2)
    state = {
        "gate.weight": router.float(),
        "gate.e_score_correction_bias": bias,
        "experts.gate_up_proj": widened(*experts[:2]),
        "experts.down_proj": widened(*experts[2:]),
        "shared_experts.gate_proj.weight": gate,
        "shared_experts.up_proj.weight": up,
        "shared_experts.down_proj.weight": widened(*shared[2:]),
    }
    block.load_state_dict(state, assign=True)
    chosen = []
    block.experts.register_forward_pre_hook(lambda _, inputs: chosen.append(inputs[1]))
    with torch.no_grad():
        return block(x.float()[None])[0], chosen[0]


@contextlib.contextmanager
def watching():
    """Yields the arguments of each call of `moe_block`, by name."""
    calls, real = [], ops.moe_block

    def moe_block(x, **given):
        calls.append({"x": x.clone(), **given})
        return real(x, **given)

    with patch.object(ops, "moe_block", moe_block):
        yield calls


def _wrong_expert(given):
    down = given["experts"].down
    down = down.view(torch.uint8).roll(1, 0).view(down.dtype)
    return {"experts": given["experts"]._replace(down=down)}


def _wrong_scales(given):
    scales = given["experts"].down_scale
    scales = (
        (scales.view(torch.uint8) if scales.itemsize == 1 else scales).flip(1).view(scales.dtype)
    )
    return {"experts": given["experts"]._replace(down_scale=scales)}


def wrong_scale(factor):
    def wrong(given):
        return {"routing": given["routing"]._replace(scale=given["routing"].scale * factor)}

    return wrong, "times the host's"


# Name: the wrong arguments that a hook gives the op, and what the proof must say.
FAULTS = {
    "expert": (_wrong_expert, "output is off by"),
    "routed scale": wrong_scale(1.1),
    "block scales": (_wrong_scales, "output is off by"),
    "bias": (lambda given: {"bias": given["bias"] * 0}, "choice of experts differs"),
    "shared expert": (lambda given: {"shared": None}, "output is off by"),
}


def planted(name, op="moe_block", faults=FAULTS):
    real, (wrong, _) = getattr(ops, op), faults[name]
    return patch.object(ops, op, lambda x, **given: real(x, **given | wrong(given)))


def _without_shared(real, routed, shared, **options):
    return real(routed, **options)


def _scaled_more(real, routed, shared, routed_scale):
    return real(routed, shared, routed_scale=1.2 * routed_scale)


def _halves_swapped(real, x, form):
    return real(x.roll(x.shape[1] // 2, 1), form)


def _scales_misplaced(real, *arguments, **options):
    values, scales, *rest = real(*arguments, **options)
    return values, scales.copy_(scales.flip(1)), *rest


# Name: the op, a wrong way to call it, and the one fusion that the proof must blame.
AROUND_FAULTS = {
    "no shared expert": ("moe_sum", _without_shared, "moe_sum"),
    "routed scale": ("moe_sum", _scaled_more, "moe_sum"),
    "gate and up": ("silu_quant", _halves_swapped, "moe_silu_quant"),
    "input scales": ("norm_quant", _scales_misplaced, "moe_norm_quant"),
}


def planted_around(name):
    op, wrong, _ = AROUND_FAULTS[name]
    return patch.object(ops, op, functools.partial(wrong, getattr(ops, op)))


def around_and_its_faults(host, decoder, fuse, fusions):
    """For the fusions around the experts: what each fault turns off, and the errors against stock.

    `host` runs blocks for the proof, and `fuse()` gives a plan. No hook is left behind.
    """
    norm, outputs = decoder.post_attention_layernorm, []

    def off():
        decisions = fuse().layers[1].fusions
        return {name: decisions[name].reason for name in fusions if not decisions[name].enabled}

    def run_while_hooked(_):
        for tokens in 5, 64, 301:  # on both sides of the hosts' limits for a second stream
            x, residual = torch.randn(2, tokens, len(norm.weight)).to(norm.weight)
            normed, _ = host.norm(norm, x, residual)
            outputs.append((normed.clone(), host.run(decoder.mlp, normed)[0]))
            outputs.append((outputs[-1][0], host.run(decoder.mlp, outputs[-1][0].clone())[0]))

    faults = {}
    for name, (_, _, blamed) in AROUND_FAULTS.items():
        if blamed in fusions:
            with planted_around(name), patch.object(Edits, "keep"):
                faults[name] = list(off())
    with patch.object(Edits, "keep", run_while_hooked):
        found = {"off": off(), "faults": faults}
    errors = [relative_error(ours, host.run(decoder.mlp, x.clone())[0]) for x, ours in outputs]
    return found | {"errors": list(map(float, errors))}


def assert_around_is_right(found):
    assert found["off"] == {}
    assert len(found["errors"]) == 6 and max(found["errors"]) < ROUNDING
    assert found["faults"] == {name: [AROUND_FAULTS[name][2]] for name in found["faults"]} != {}


def errors_against_transformers(run, fuse, hidden, tokens=24, device="cpu"):
    """Stock's error and ours, over the tokens for which both chose transformers' experts.

    `run(x)` gives the block's output and its captured ids, before and after `fuse()`.
    """
    x = torch.randn(tokens, hidden, generator=torch.manual_seed(3), device="cpu").bfloat16()
    x = x.to(device)
    stock = run(x.clone())
    fuse()
    with watching() as calls:
        ours = run(x.clone())
    (call,) = calls
    want, ids = by_transformers(**call)
    same = [
        (chosen[:, : ids.shape[1]].sort()[0] == ids.sort()[0]).all(1) for _, chosen in (stock, ours)
    ]
    both = same[0] & same[1]
    errors = [
        float((out[both] - want[both]).norm() / want[both].norm()) for out, _ in (stock, ours)
    ]
    return {"stock": errors[0], "ours": errors[1], "same experts": float(both.float().mean())}
