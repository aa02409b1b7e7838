"""Checkpoints with 4-bit experts, and stand-ins for the kernels that repack and multiply them.

A stand-in multiplies by the checkpoint's weights, and our ops by what the host has made of them.
"""

from dataclasses import replace
from unittest.mock import patch

import torch
from torch.nn.functional import silu

import attention_kernels
import moe_blocks
from mlafuse import ops
from mlafuse.explain import Options, explain
from mlafuse.fusions import Fusion
from mlafuse.fusions.moe_4bit import reference
from mlafuse.hardware import GPUS
from mlafuse.runtime.readback import fp4_values, relative_error
from mlafuse.settings import Backend, Settings

HIDDEN = 2048
FEW_EXPERTS = moe_blocks.FLAT | {"n_routed_experts": 8, "num_experts_per_tok": 2}
_NIBBLES = torch.arange(0, 32, 4, dtype=torch.int32)


def widen_each_expert_once():
    """For the rest of the process. The reference ops would do so for every token of every proof."""

    def remembering(widen):
        known = {}

        def widened(*tensors):
            key = tuple(it.flatten().view(torch.uint8).numpy().tobytes() for it in tensors)
            return known[key] if key in known else known.setdefault(key, widen(*tensors))

        return widened

    for name in "int4", "mxfp4", "tiled_mxfp4", "interleaved_mxfp4":
        setattr(reference, f"widened_{name}", remembering(getattr(reference, f"widened_{name}")))


def only(fusion):
    """Settings that turn all other fusions off."""
    return Settings(backend=Backend.REFERENCE, disable=frozenset(Fusion) - {fusion})


def outcome(planned, fusion):
    """True or the reason against `fusion` in a layer, and the facts that it was decided on."""
    decision, mlp = planned.fusions[fusion], planned.layer.mlp
    if not decision.enabled:
        return decision.reason, None
    # No op of these takes quantised input. The prediction leaves out the scale and logits' dtype.
    projections = tuple(replace(projection, accepts=None) for projection in mlp.projections)
    routing = mlp.routing._replace(scale=1, round_logits=False)
    return True, repr(replace(mlp, projections=projections, routing=routing))


def predicted(folder, fusion, **options):
    """The same from `explain`, for each layer."""
    plan = explain(str(folder), GPUS["sm90"], Options(**options), only(fusion)).plan
    return [outcome(planned, fusion) for planned in plan.layers]


def against_stock(run, fuse, op):
    """The errors of a small and of a large batch once `fuse()` is done, and how they were made.

    `run(x)` gives a block's output and its captured ids. `op` names what small batches must call.
    """
    rows = torch.randn(70, HIDDEN, generator=torch.manual_seed(3)).bfloat16()
    batches = rows[:9], rows
    stock = [run(x.clone()) for x in batches]
    fused = fuse()
    with patch.object(ops, op, wraps=getattr(ops, op)) as watched:
        ours = [run(x.clone()) for x in batches]
    errors, agreeing = [], []
    for (got, ids), (want, wanted_ids) in zip(ours, stock, strict=True):
        same = (ids.sort()[0] == wanted_ids.sort()[0]).all(1)
        errors.append(float(relative_error(got[same], want[same])))
        agreeing.append(float(same.float().mean()))
    sizes = [len(call.args[0]) for call in watched.call_args_list]
    return {"fused": fused, "errors": errors, "same experts": min(agreeing), "calls": sizes}


def error_of_csrc(run, op):
    """How far a hooked block moves when csrc, on the host's own tensors, replaces the reference."""
    x = torch.randn(2, HIDDEN, generator=torch.manual_seed(4)).bfloat16()
    want, _ = run(x.clone())
    with attention_kernels.our_kernels(op) as launched:
        got, _ = run(x.clone())
    assert launched
    return float(relative_error(got, want))


def int4(ignore=("re:.*shared_experts.*",), **changes):
    """Kimi-K2.5's quantisation."""
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}
    group = {"targets": ["Linear"], "weights": weights | {"symmetric": True} | changes}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": group | {"input_activations": None}},
        "ignore": [
            "lm_head",
            "re:.*self_attn.*",
            r"re:.*mlp\.(gate|up|gate_up|down)_proj",
            *ignore,
        ],
    }


def unpacked(words):
    return (words[..., None] >> _NIBBLES & 15).flatten(-2)


def packed(codes):
    return (codes.unflatten(-1, (-1, 8)) << _NIBBLES).sum(-1, dtype=torch.int32)


def fill_int4(words, scales, least=-8):
    """Randomise [experts, outputs, inputs / 8] and its scales. Returns the weights in float32."""
    size = *words.shape[:2], 8 * words.shape[2]
    values = torch.randint(least, 8, size, dtype=torch.int32)
    words.copy_(packed(values + 8))
    scales.copy_(torch.randn(scales.shape).exp2() / (7 * size[2] ** 0.5))
    return values * scales.float().cpu().repeat_interleave(32, 2)


def widened_mxfp4(codes, scales):
    """What a checkpoint's bytes mean, in float32."""
    values = fp4_values(codes.flatten(0, -2)).unflatten(0, codes.shape[:-1])
    return values * (scales - 127.0).exp2().repeat_interleave(32, -1)


def fill_mxfp4(codes, scales):
    """Randomise [experts, outputs, inputs / 2] and its scales. Returns the weights in float32."""
    codes.random_(256)
    scales.random_(4).add_(127 - 3 - (2 * codes.shape[2]).bit_length() // 2)
    return widened_mxfp4(codes, scales)


def marlin_tiles(words):
    """What Marlin's repacking kernel makes of [experts, outputs, inputs / 8]."""
    codes = unpacked(words).unflatten(2, (-1, 2, 4, 2)).unflatten(1, (-1, 4, 2, 8))
    expert, block, word, lower, quad, tile, later, pair, odd = range(9)
    by_lane = codes.permute(expert, tile, block, quad, pair, word, odd, lower, later)
    return packed(by_lane.flatten(2))


def interleaved(codes):
    """What FlashInfer's kernel makes of MXFP4's [experts, outputs, inputs / 2]."""
    # For each of a word's four bytes, where the bits of its low nibble go.
    places = torch.tensor([[6, 7, 8, 15], [3, 4, 5, 12], [0, 1, 2, 9], [13, 10, 11, 14]])
    places = torch.cat([places, places + 16], 1).to(codes.device)
    expert, band, lower, quad, group, half, later, lane = range(8)
    pairs = codes.unflatten(2, (-1, 2, 2, 4)).unflatten(1, (-1, 2, 8))
    pairs = pairs.permute(expert, band, half, quad, group, lane, later, lower).flatten(-2)
    words = sum((pairs.long() >> bit & 1) << places[:, bit] for bit in range(8)).sum(-1)
    return words.int().contiguous().view(torch.uint8).view(codes.shape)


def routed_experts(x, weights, gains, ids, *, limit=None, rounded=torch.Tensor.float):
    """Stands in for a host's expert kernels, whose GEMMs multiply `rounded` input."""
    total = torch.zeros(x.shape)
    for expert in ids[ids >= 0].unique():
        tokens, ranks = (ids == expert).nonzero().unbind(1)
        gate_up, down = (matrices[expert].bfloat16().float() for matrices in weights)
        gate, up = (rounded(x[tokens]) @ gate_up.T).bfloat16().chunk(2, 1)
        if limit:
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        output = rounded(silu(gate) * up) @ down.T
        total.index_add_(0, tokens, (output * gains[tokens, ranks, None]).bfloat16().float())
    return total


def _if_given(name, spoil):
    return lambda given: {} if given.get(name) is None else {name: spoil(given[name])}


_OTHER_CHOICE = "choice of experts differs"
_FAULTS = moe_blocks.FAULTS | {"bias": (_if_given("bias", lambda it: it.flip(0)), _OTHER_CHOICE)}
# The proof allows 16-bit steps so little that 2% in a scale shows.
INT4_FAULTS = _FAULTS | {"routed scale": moe_blocks.wrong_scale(1.02)}
MXFP4_FAULTS = _FAULTS | {
    "table": (_if_given("tid2eid", lambda table: table.roll(1, 0)), _OTHER_CHOICE),
    "token ids": (_if_given("input_ids", lambda ids: ids.flip(0)), _OTHER_CHOICE),
    "no limit": (lambda given: {"swiglu_limit": None}, "output is off by"),
}
HUMMING_FAULTS = MXFP4_FAULTS | {
    "factor": (
        lambda given: {
            "experts": given["experts"]._replace(down_factor=2 * given["experts"].down_factor)
        },
        "output is off by",
    ),
}
# Name: changes to the config, and the reason that both hosts give.
INT4_NEAR_MISSES = {
    "groups of 128": ({"quantization_config": int4(group_size=128)}, "are not INT4 experts"),
    "zero points": ({"quantization_config": int4(symmetric=False)}, "are not INT4 experts"),
    "8 bits": ({"quantization_config": int4(num_bits=8)}, "are not INT4 experts"),
    "two shared experts": ({"n_shared_experts": 2}, "gate_up_proj is built as 512 x 2048"),
}
