"""PyTorch in place of the kernels of SGLang's DeepSeek-V4, for a host that poses as an H100.

The hyper-connections are SGLang's own PyTorch ones. A GEMM's input stays in 16 bits unless it
comes quantised, so that FP8 rounding hides no fault.
"""

import torch

import v4_rows
from mlafuse.runtime.readback import read_v4_cache
from sglang_kernels import _hadamard


def _norm(x, weight, eps):
    return torch.rms_norm(x.float(), x.shape[-1:], None if weight is None else weight.float(), eps)


def _rotated(x, turns):
    """RoPE in the last 64 values, in float32."""
    pairs = torch.view_as_complex(x[..., -64:].float().unflatten(-1, (-1, 2)).contiguous())
    return torch.cat([x[..., :-64].float(), torch.view_as_real(pairs * turns).flatten(-2)], -1)


def _widened(values, scales, rows=1):
    blocks = values.float().view(*scales.shape[:-1], rows, -1, 128)
    return (blocks * scales[..., None, :, None]).view(values.shape)


def _unquantised(x, *_, **__):
    return x, torch.ones(len(x), x.shape[1] // 128)


def _gemm(x, weight, scales, weight_scales, block, output_dtype, output):
    return (_widened(x, scales) @ _widened(weight, weight_scales, block[0]).T).to(output_dtype)


def _einsum(equation, x, weight, out, recipe):
    out.copy_(torch.einsum(equation, _widened(*x), _widened(*weight, recipe[1])))


def _first_boundary(residual, *mixer, norm_weight, norm_eps, **named):
    from sglang.kernels.ops.layernorm.mhc import _mhc_pre_torch

    *mixes, x = _mhc_pre_torch(residual, *mixer, **named)
    return *mixes, _norm(x, norm_weight, norm_eps).bfloat16()


def _last_boundary(x, residual, post_mix, res_mix):
    from sglang.kernels.ops.layernorm.mhc import _mhc_post_torch

    return _mhc_post_torch(x, residual, post_mix.view(len(x), -1, 1), res_mix)


def _boundary(x, residual, post_mix, res_mix, *mixer, **norm):
    residual = _last_boundary(x, residual, post_mix, res_mix)
    return residual, *_first_boundary(residual, *mixer, **norm)


def _query(q, out, eps, turns, positions):
    out.copy_(_rotated(_norm(q, None, eps), turns[positions, None]))


def _store(kv, kv_weight, eps, freqs_cis, positions, out_loc, kvcache, page_size, **_):
    keys = _rotated(_norm(kv, kv_weight, eps), freqs_cis[positions]).bfloat16()
    v4_rows.as_the_hosts(kvcache, page_size, out_loc.long(), keys)


def _unrotate(rope, _, turns, positions, inverse):
    assert inverse
    rope.copy_(_rotated(rope, turns[positions, None].conj()))


def _index_query(query, weights, weight_scale, turns, positions):
    query = _hadamard(_rotated(query, turns[positions, None]))
    scales = query.abs().amax(-1, keepdim=True) / 448
    return (query / scales).to(torch.float8_e4m3fn), weights[..., None] * weight_scale * scales


def _flash_mla(q, k_cache, indices, topk_length, softmax_scale, attn_sink, **extra):
    sources = [(k_cache, indices, topk_length)]
    if extra["extra_k_cache"] is not None:
        names = "extra_k_cache", "extra_indices_in_kvcache", "extra_topk_length"
        sources.append([extra[name] for name in names])
    rows, out = [torch.cat(read_v4_cache(cache[:, :, 0]), 1) for cache, *_ in sources], []
    for token, query in enumerate(q[:, 0].float()):
        slots = [listed[token, 0, : lengths[token]] for _, listed, lengths in sources]
        keys = torch.cat([cache[at[at >= 0]] for cache, at in zip(rows, slots, strict=True)])
        scores = torch.cat([query @ keys.T * softmax_scale, attn_sink[:, None]], 1)
        out.append(scores.softmax(1)[:, :-1] @ keys)
    return torch.stack(out)[:, None].bfloat16(), None


def install():
    """For the rest of the process, and before a back end is built."""
    import deep_gemm
    from sglang.kernels.ops.attention import flash_mla_interface
    from sglang.kernels.ops.layernorm import mhc
    from sglang.srt.layers import layernorm
    from sglang.srt.layers.attention.dsv4 import compressor, indexer
    from sglang.srt.layers.quantization import fp8_utils
    from sglang.srt.mem_cache import deepseek_v4_memory_pool as pool
    from sglang.srt.models import deepseek_v4 as model

    layernorm.rmsnorm = lambda x, weight, eps: _norm(x, weight, eps).to(x.dtype)
    fp8_utils.sglang_per_token_group_quant_fp8 = _unquantised
    model.sglang_per_token_group_quant_fp8 = _unquantised
    fp8_utils.w8a8_block_fp8_matmul_deepgemm, deep_gemm.fp8_einsum = _gemm, _einsum
    mhc.mhc_pre, mhc.mhc_fused_post_pre, mhc.mhc_post = _first_boundary, _boundary, _last_boundary
    model.fused_q_norm_rope, model.fused_rope_inplace = _query, _unrotate
    pool.fused_k_norm_rope_flashmla = _store
    compressor.linear_bf16_fp32 = lambda x, weight: x.float() @ weight.float().T
    indexer.fused_q_indexer_rope_hadamard_quant = _index_query
    flash_mla_interface.flash_mla_with_kvcache = _flash_mla
