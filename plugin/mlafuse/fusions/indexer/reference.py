"""`indexer` in plain PyTorch. This file is its specification."""

from dataclasses import replace

import torch
from torch import Tensor

from mlafuse.formats import Ownership
from mlafuse.formats.indexer import ROPE_WIDTH, WIDTH
from mlafuse.fusions.indexer.call import Indexer
from mlafuse.runtime.reference import quantise, scatter
from mlafuse.runtime.rotary import rotate


def hadamard(x: Tensor) -> Tensor:
    """The orthonormal Walsh-Hadamard transform of the last dimension."""
    width = x.shape[-1]
    for bit in range(width.bit_length() - 1):
        low, high = x.unflatten(-1, (-1, 2, 1 << bit)).unbind(-2)
        x = torch.stack([low + high, low - high], -2).flatten(-3)
    return x * width**-0.5


def _index_heads(x: Tensor, call: Indexer) -> tuple[Tensor, Tensor]:
    """Float32 [tokens, heads, width], rotated and quantised, and a scale for each head."""

    def rounded(values: Tensor) -> Tensor:
        return values.to(call.query.dtype).float() if call.hadamard else values

    x = rounded(x)
    x = rounded(torch.cat([rotate(x[..., :ROPE_WIDTH], call.rotary), x[..., ROPE_WIDTH:]], -1))
    values, scales = quantise(rounded(hadamard(x)) if call.hadamard else x, WIDTH, call.quantiser)
    return values, scales.squeeze(-1)


def indexer(call: Indexer) -> None:
    """Without the Hadamard transform, nothing is rounded before FP8. With it, as in SGLang, every
    step is."""
    values, scales = _index_heads(call.query.float(), call)
    call.query_out.copy_(values)
    weights = call.weights.float() * scales * call.softmax_scale
    call.weights_out.copy_(weights * call.query.shape[1] ** -0.5)
    if call.selection is not None:
        call.selection.fill_(-1)
    if call.cache is None or call.slots is None or not call.slots.numel():
        return
    key = torch.layer_norm(call.key.float(), (WIDTH,), call.norm_weight, call.norm_bias, call.eps)
    rule = replace(call.quantiser, power_of_two=call.key_ue8m0)
    values, scales = _index_heads(key[:, None], call._replace(quantiser=rule))
    pages, rows = call.cache.flatten(1), call.cache.shape[1]
    for field, area in (values[:, 0], pages[:, : rows * WIDTH]), (scales, pages[:, rows * WIDTH :]):
        data = field.contiguous().view(torch.uint8)
        scatter(data, area.unflatten(1, (rows, data.shape[1])), call.slots, Ownership())
