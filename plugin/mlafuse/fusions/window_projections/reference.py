"""The prologue of DeepSeek-V4's attention in plain PyTorch. This file is its specification."""

import torch
from torch import Tensor

from mlafuse.formats import indexer
from mlafuse.formats.cache import V4_LATENT, V4_ROPE
from mlafuse.fusions.linear import reference as linear_reference
from mlafuse.fusions.linear.call import Linear
from mlafuse.fusions.rope_store.call import RopeStore
from mlafuse.fusions.rope_store.reference import rope_store
from mlafuse.fusions.window_projections.call import InputProjections, Weights, WindowQuery
from mlafuse.fusions.window_projections.limits import HEAD_WIDTH
from mlafuse.runtime.checks import UE8M0
from mlafuse.runtime.reference import quantise, rms_norm
from mlafuse.runtime.rotary import Rotary, rotate


def _multiply(call: Linear) -> None:
    scale = call.scale
    if scale is not None and scale.dtype in UE8M0:
        scale = (scale.view(torch.uint8).int() << 23).view(torch.float32)
    linear_reference.linear(call._replace(scale=scale))


def input_projections(call: InputProjections) -> None:
    """The sums are in float32."""
    for projection in call.latents, call.compressor, call.index_compressor, call.index_weights:
        if projection:
            _multiply(projection)


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    return torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)


def _heads(call: WindowQuery, weights: Weights, width: int) -> Tensor:
    """The q norm through `weights`, in float32. Its one rounding comes before its factor."""
    latent = call.latents[:, : len(call.q_norm)]
    sums = latent.new_empty(len(latent), len(weights.weight), dtype=torch.float32)
    _multiply(weights.times(latent * call.q_norm, out=sums))
    return (sums * _inverse_rms(latent, call.eps)).unflatten(1, (-1, width))


def _rotate_end(heads: Tensor, rotary: Rotary) -> Tensor:
    return torch.cat([heads[..., :-V4_ROPE], rotate(heads[..., -V4_ROPE:], rotary)], -1)


def window_query(call: WindowQuery) -> None:
    """Attention's heads are rounded once. The key and the indexer's heads are rounded before RoPE
    and after it, as in vLLM."""
    dtype, heads = call.latents.dtype, _heads(call, call.wq_b, HEAD_WIDTH)
    call.query.zero_()
    call.query[:, : heads.shape[1]] = _rotate_end(heads, call.rotary) * _inverse_rms(
        heads, call.eps
    )
    if call.store:
        key = rms_norm(call.latents[:, -HEAD_WIDTH:], call.kv_norm, call.eps, dtype)
        latent, rope = key[:, :V4_LATENT], key[:, V4_LATENT:]
        rope_store(RopeStore(latent, rope, call.store, rotary=call.rotary))
    if index := call.indexing:
        heads = _rotate_end(_heads(call, index.wq_b, indexer.WIDTH).to(dtype), call.rotary)
        values, scales = quantise(heads, indexer.WIDTH, index.quantiser)
        index.query_out.copy_(values)
        weights = index.weights.float() * scales.squeeze(-1) * index.softmax_scale
        index.weights_out.copy_(weights * index.head_scale)
