"""PyTorch in place of the kernels that a posing SGLang calls around its GEMMs.

Each does what its kernel is documented to. None uses the hooks that it is there to test.
"""

import sys
from unittest.mock import patch

import torch

from mlafuse.runtime import reference
from mlafuse.runtime.rotary import Rotary, rotate

FP8 = torch.float8_e4m3fn
_METHODS = "sglang.srt.models.deepseek_common.attention_forward_methods"
_ATTENTION = "sglang.srt.layers.attention"
_matmul = torch.mm


def norm(x, weight, eps):
    return reference.rms_norm(x, weight, eps, x.dtype)


def rotated(x, rotary, positions):
    table = getattr(rotary, "cos_sin_cache", None)
    if table is None:
        table = torch.cat([rotary.cos_cache, rotary.sin_cache], -1).flatten(1)
    heads = x.reshape(len(x), -1, x.shape[-1])
    turned = rotate(heads, Rotary(positions, table, rotary.is_neox_style))
    return turned.to(x.dtype).view(x.shape)


def _rms_norm(module):
    def forward(x, residual=None, *_):
        x = x if residual is None else residual.add_(x)
        normed = norm(x, module.weight, module.variance_epsilon)
        return normed if residual is None else (normed, residual)

    return forward


def _rope(rotary):
    return lambda positions, *parts: tuple(rotated(part, rotary, positions) for part in parts)


def _by_tile(x, floor=0.0, power_of_two=False):
    """FP8 values, and a scale for each 128 of them."""
    tiles = x.float().unflatten(-1, (-1, 128))
    scales = tiles.abs().amax(-1).clamp(min=floor) / 448
    scales = scales.log2().ceil().exp2() if power_of_two else scales
    return (tiles / scales[..., None]).flatten(-2).to(FP8), scales


def _scaled_rows(latent, rope, scale_ue8m0):
    parts = [part.view(torch.uint8) for part in _by_tile(latent, power_of_two=scale_ue8m0)]
    return torch.cat(parts, -1), rope.contiguous().view(torch.uint8)


def _quantise_heads(x, *_):
    return _by_tile(x, floor=1e-4, power_of_two=True)


def _store_index_keys(keys, pages, slots, page_size, power_of_two=True):
    values, scales = _by_tile(keys, floor=1e-4, power_of_two=power_of_two)
    at = slots // page_size, slots % page_size
    pages[:, : page_size * 128].unflatten(1, (page_size, 128))[at] = values.view(torch.uint8)
    pages.view(torch.float32)[:, page_size * 32 :][at] = scales[:, 0]


def _hadamard(x):
    matrix = torch.ones(1, 1)
    while len(matrix) < x.shape[-1]:
        matrix = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), matrix)
    return (x.float() @ matrix * len(matrix) ** -0.5).to(x.dtype)


def _turned_heads(x, table, positions, hadamard, neox_style):
    """RoPE on the leading values of float32 heads, and perhaps the Hadamard transform."""
    turned = rotate(x[..., :64], Rotary(positions, table, neox_style))
    x = torch.cat([turned, x[..., 64:]], -1)
    return _hadamard(x) if hadamard else x


def _fused_index_query(query, gates, scale, table, positions, **style):
    values, scales = _by_tile(_turned_heads(query.float(), table, positions, **style), floor=1e-4)
    return values, gates[..., None].float() * scale * scales


def _fused_index_key(key, pages, slots, weight, bias, eps, table, positions, page_size, **style):
    normed = torch.layer_norm(key.float(), (128,), weight, bias, eps)
    keys = _turned_heads(normed[:, None], table, positions, **style)[:, 0].to(key.dtype)
    _store_index_keys(keys, pages, slots, page_size, power_of_two=False)


def _mm(left, right, out_dtype=None):
    return _matmul(left.to(out_dtype or left.dtype), right.to(out_dtype or right.dtype))


def _join(keys, nope, rope):
    keys.copy_(torch.cat([nope, rope.expand(-1, nope.shape[1], -1)], -1))


def _aiter_norms(first, weight, eps, second=None, *others, **_):
    """AITER's norms also quantise, for a GEMM that here takes 16 bits as well."""
    normed = norm(first, weight, eps)
    return normed, normed, None if second is None else norm(second, *others[:2]), None


def stand_ins(decoder, absorb):
    """The patches for one layer. `absorb` multiplies [tokens, heads, nope] by its W_UK."""
    layer, indexer = decoder.self_attn, decoder.self_attn.indexer

    def rope_and_cast(nope, q_rope, latent, k_rope, positions, *_):
        q_rope, k_rope = _rope(layer.rotary_emb)(positions, q_rope, k_rope)
        return (part.to(FP8) for part in (torch.cat([nope, q_rope], -1), latent, k_rope))

    def rope_and_store(nope, q_rope, latent, k_rope, cache, slots, positions, *_, **given):
        q_rope, k_rope = _rope(layer.rotary_emb)(positions, q_rope, k_rope)
        rows = torch.cat([latent, k_rope], -1).to(cache.dtype)
        cache.view(torch.uint8)[slots] = rows.view(torch.uint8)
        return torch.cat([nope, q_rope], -1).to(given["q_out_dtype"]), None, k_rope, None

    def absorb_rope_and_store(nope, _, __, *others, **given):
        return rope_and_store(absorb(nope.transpose(0, 1)).transpose(0, 1), *others, **given)

    aiters = {
        "fused_rms_fp8_group_quant": _aiter_norms,
        "fused_rms_mxfp4_quant": _aiter_norms,
        "view_aiter_fused_rms_transposed_fp8_scale_tuple": lambda normed: normed,
        "materialize_bpreshuffle_fp8_scale_tuple": lambda normed: normed,
    }
    by_module = {
        f"{_METHODS}.forward_mha": {
            "concat_and_cast_mha_k_triton": _join,
            "concat_mla_k": (lambda k, k_nope, k_rope: _join(k, k_nope, k_rope)),
        },
        f"{_METHODS}.forward_mha_rocm": aiters | {"concat_and_cast_mha_k_triton": _join},
        f"{_METHODS}.forward_mla_rocm": aiters
        | {
            "fused_qk_rmsnorm_bf16": lambda *given: (norm(*given[:3]), norm(*given[3:])),
            "fused_qk_rope_cat_and_cache_mla": rope_and_store,
            "fused_fp8_bmm_rope_cat_and_cache_mla": absorb_rope_and_store,
            "batched_gemm_a8w8_a_per_token_group_prequant_w_per_batched_tensor_quant": (
                lambda X, **_: absorb(X)
            ),
            "batched_gemm_afp4wfp4_pre_quant": (
                lambda x, *others: others[-1].copy_(absorb(x.transpose(0, 1)))
            ),
        },
        f"{_ATTENTION}.flashmla_backend": {
            "scaled_fp8_quant": lambda x, scale: ((x.float() / scale).to(FP8), scale)
        },
        f"{_ATTENTION}.trtllm_mla_backend": {"mla_quantize_and_rope_for_fp8": rope_and_cast},
        f"{_ATTENTION}.dsa_backend": {"mla_quantize_and_rope_for_fp8": rope_and_cast},
        f"{_ATTENTION}.dsa.dsa_indexer": {
            "rotate_activation": _hadamard,
            "can_use_dsa_fused_store": lambda *_: True,
            "fused_store_index_k_cache": _store_index_keys,
            "fused_q_indexer_rope_first_quant": _fused_index_query,
            "fused_k_indexer_norm_rope_store": _fused_index_key,
        },
        "sglang.srt.mem_cache.memory_pool": {"quantize_k_cache_separate": _scaled_rows},
    }
    for module in by_module.keys() & sys.modules.keys():
        for name, replacement in by_module[module].items():
            yield patch.object(sys.modules[module], name, replacement, create=True)
    for layernorm in decoder.input_layernorm, layer.q_a_layernorm, layer.kv_a_layernorm:
        yield patch.object(layernorm, "_forward_method", _rms_norm(layernorm))
    for owner in filter(None, (layer, indexer)):
        yield patch.object(owner.rotary_emb, "forward", _rope(owner.rotary_emb))
    if indexer:
        yield patch.object(indexer.k_norm, "_forward_method", indexer.k_norm.forward_native)
        yield patch("sglang.kernels.ops.quantization.act_quant_triton.act_quant", _quantise_heads)
        yield patch.object(torch, "mm", _mm)
