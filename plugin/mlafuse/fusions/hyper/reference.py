"""`hyper_connection` in plain PyTorch. This file is its specification."""

import torch
from torch import Tensor

from mlafuse.formats import ScaleLayout
from mlafuse.fusions.hyper.call import FP8, HyperConnection, Mixer
from mlafuse.fusions.hyper.limits import FLOAT_TOKENS
from mlafuse.fusions.norm_quant.reference import pack_exponents
from mlafuse.runtime.quantiser import for_activation
from mlafuse.runtime.reference import quantise, rms_norm


def sinkhorn(logits: Tensor, eps: float, iterations: int) -> Tensor:
    """Matrices whose rows and columns add up to nearly 1. A softmax is the first step for rows."""
    matrix = logits.softmax(-1) + eps
    for iteration in range(iterations):
        if iteration:
            matrix = matrix / (matrix.sum(-1, keepdim=True) + eps)
        matrix = matrix / (matrix.sum(-2, keepdim=True) + eps)
    return matrix


def mixes(streams: Tensor, mixer: Mixer) -> tuple[Tensor, Tensor, Tensor]:
    """The pre, post and residual mixes of float32 `streams`."""
    count, flat = streams.shape[1], streams.flatten(1)
    # In float64, because a GPU may be set to multiply float32 as TF32.
    projected = (flat.double() @ mixer.fn.double().T).float()
    projected *= torch.rsqrt(flat.square().mean(1, keepdim=True) + mixer.rms_eps)
    sizes = [count, count, count * count]
    parts = zip(projected.split(sizes, 1), mixer.scale, mixer.base.split(sizes), strict=True)
    pre, post, res = (part * scale + base for part, scale, base in parts)
    return (
        pre.sigmoid() + mixer.eps,
        post.sigmoid() * mixer.post_multiplier,
        sinkhorn(res.unflatten(1, (count, count)), mixer.eps, mixer.iterations),
    )


def hyper_connection(call: HyperConnection) -> None:
    """The collapse sees the streams as they are stored, and the quantiser the norm as it is."""
    before, after = call.before, call.after
    mixed = before.post_mix.flatten(1)[..., None] * call.x[:, None].float()
    for stream, shares in zip(before.residual.unbind(1), before.res_mix.unbind(1), strict=True):
        mixed += shares[..., None] * stream[:, None].float()
    stored = after.residual.copy_(mixed).float()
    pre, post, res = mixes(mixed if len(mixed) <= FLOAT_TOKENS else stored, call.mixer)
    after.post_mix.copy_(post[..., None])
    after.res_mix.copy_(res)
    collapsed = (pre[..., None] * stored).sum(1)
    call.normed.copy_(rms_norm(collapsed, call.norm_weight, call.norm_eps, call.x.dtype))
    if call.quantised is None or call.scales is None:
        return
    form = call.form
    assert form.quant.group_size
    values, scales = quantise(call.normed, form.quant.group_size, for_activation(form, FP8))
    call.quantised.copy_(values)
    call.scales.copy_(pack_exponents(scales) if form.layout == ScaleLayout.PACKED else scales)
