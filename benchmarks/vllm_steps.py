"""What vLLM's own kernels do in place of one call of ours. Each takes that call's arguments."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm import _custom_ops
from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8
from vllm.models.deepseek_v32.common.kernels import fused_q

from mlafuse.formats import Activation, CacheLayout


def _norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    _custom_ops.rms_norm(normed := x.new_empty(x.shape), x, weight, eps)
    return normed


def _norm_quant(x: Tensor, weight: Tensor, eps: float, name: str, residual: Any, scale: Any) -> Any:
    if residual is None:
        x = _norm(x, weight, eps)
    else:
        _custom_ops.fused_add_rms_norm(x, residual, weight, eps)
    if "group" in name:
        layout = {"column_major_scales": True, "tma_aligned_scales": True}
        return per_token_group_quant_fp8(x, 128, use_ue8m0=True, **layout)
    if name == "none":
        return x
    return _custom_ops.scaled_fp8_quant(x, scale, use_per_token_if_dynamic=True)


def _store_kv(cache: Tensor, slots: Tensor, latent: Tensor, rope: Tensor, *how: Any) -> None:
    layout, scale = how
    plain = layout == CacheLayout.PLAIN
    target, name = (cache, "auto") if plain else (cache.view(torch.uint8), layout.value)
    _custom_ops.concat_and_cache_mla(latent, rope, target, slots, name, scale)


def _rope_store(query: Tensor, latent: Tensor, rope: Tensor, *norm: Any, **more: Any) -> Any:
    nope, turned = query.split([128, 64], -1)
    _custom_ops.rotary_embedding(
        more["positions"], turned, rope[:, None], 64, more["cos_sin"], False
    )
    keys = _norm(latent, *norm), rope
    _store_kv(more["cache"], more["slots"], *keys, more["layout"], more["scale"])
    if more["decode_query"] is None:
        return None
    absorbed = torch.cat(
        [torch.bmm(nope.transpose(0, 1), more["w_uk"]).transpose(0, 1), turned], -1
    )
    scale = more["query_scale"]
    return absorbed if scale is None else _custom_ops.scaled_fp8_quant(absorbed.flatten(1), scale)


def _concat_k(nope: Tensor, rope: Tensor) -> Tensor:
    keys = nope.new_empty(*nope.shape[:2], 192)
    keys[..., :128], keys[..., 128:] = nope, rope[:, None]
    return keys


def _indexer(query: Tensor, key: Tensor, weights: Tensor, *norm: Any, **more: Any) -> Any:
    """The queries alone, with one attention head beside them: less than our op does."""
    table, head = more["cos_sin"], query[:, :1]
    return fused_q(
        *(more["positions"], head[..., :64], table, query, table, head, norm[0][:1]),
        *(weights, more["softmax_scale"], 1 / 8),
        index_rope_interleave=False,
        quantize_mqa=False,
    )


def instead_of(call: Any) -> Callable[[], object] | None:
    """vLLM's steps for a `partial` of one of our ops, where it has them on Hopper."""
    name, given = call.func.__name__, call.args
    if name == "norm_quant" and Activation.parse(given[3]).quant.block_size:
        return None
    step = None if call.keywords.get("hadamard") else globals().get(f"_{name}")
    return step and partial(step, *given, **call.keywords)
