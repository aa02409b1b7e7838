"""Inputs of DeepSeek-V4's prologue, and what it should make of them in float64."""

import torch

from mlafuse.fusions.window_projections import trial
from mlafuse.runtime.scratch import Scratch
from v4_rows import SENTINEL

SIDES = "compressor", "index_compressor", "index_weights_proj"


def scratch_on(device):
    return Scratch(torch.device(device), torch.bfloat16, torch.float8_e4m3fn)


def input_arguments(device, tokens, hidden=1024, rows=160, sides=(64, 32, 32), ue8m0=False):
    scratch = scratch_on(device)
    weights = trial.input_weights(scratch, hidden=hidden, rows=rows, sides=sides, ue8m0=ue8m0)
    return {"x": scratch.random(tokens, hidden), **weights}


def query_arguments(device, tokens, q_latent=1024, heads=1, index_heads=4, **options):
    """Each token's latents have a size of their own, and the table holds true rotations."""
    shape = {"q_latent": q_latent, "heads": heads, "index_heads": index_heads}
    given = trial.query_arguments(scratch_on(device), tokens=tokens, **shape, **options)
    given["latents"] *= 2.0 ** (torch.arange(tokens, device=device)[:, None] % 7 - 3)
    angles = 3 * given["cos_sin"][:, :32]
    pages_of(given["cache"]).fill_(SENTINEL)
    return given | {"cos_sin": torch.cat([angles.cos(), angles.sin()], 1)}


def exact_arguments(device, tokens, **options):
    """Whole numbers under a norm whose factor is 1. Float32 holds their sums, and bfloat16 not."""
    given = query_arguments(device, tokens, ue8m0=True, **options) | {"eps": 0.0}
    given["latents"] = torch.where(given["latents"] < 0, -1, 1).bfloat16()
    given["q_norm"] = given["q_norm"].round()
    for name in {"wq_b", "index_wq_b"} & given.keys():
        weight, *rest = given[name]
        given[name] = (16 * weight.float()).round().to(weight.dtype), *rest
    return given


def pages_of(cache):
    """The memory behind a cache, with its pages' padding."""
    return cache.as_strided((len(cache), cache.stride(0)), (cache.stride(0), 1))


def dequantised(projection):
    weight, scales, _ = projection
    if scales.element_size() == 1:
        scales = 2.0 ** (scales.view(torch.uint8).double() - 127)
    rows, columns = (torch.arange(size, device=weight.device) // 128 for size in weight.shape)
    return weight.double() * scales[rows[:, None], columns]


def projected(given):
    """The results of `input_projections`."""
    weights = dequantised(given["wqa_wkv"]), *map(given.get, SIDES)
    return [None if each is None else given["x"].double() @ each.double().T for each in weights]


def _rotated(heads, given):
    turns = torch.complex(*given["cos_sin"].double()[given["positions"], None].chunk(2, -1))
    pairs = torch.view_as_complex(heads[..., -64:].unflatten(-1, (32, 2)).contiguous())
    return torch.cat([heads[..., :-64], torch.view_as_real(pairs * turns).flatten(-2)], -1)


def unrounded(given):
    """The query, the keys, and the indexer's heads times their weights, or None."""

    def normed(x, weight=None):
        weight = None if weight is None else weight.double()
        return torch.nn.functional.rms_norm(x.double(), x.shape[-1:], weight, given["eps"])

    def heads_of(name, width):
        q_latent = normed(given["latents"][:, :-512], given["q_norm"])
        return (q_latent @ dequantised(given[name]).T).unflatten(1, (-1, width))

    query = _rotated(normed(heads_of("wq_b", 512)), given)
    keys = _rotated(normed(given["latents"][:, None, -512:], given["kv_norm"]), given)[:, 0]
    if "index_wq_b" not in given:
        return query, keys, None
    weights = given["index_weights"].double()
    weights = weights * given.get("index_softmax_scale", 128**-0.5) * weights.shape[1] ** -0.5
    return query, keys, _rotated(heads_of("index_wq_b", 128), given) * weights[..., None]
