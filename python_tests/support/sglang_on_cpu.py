"""Lets a CPU engine run SGLang's FA3 back end and FP8 layers: PyTorch stands in for kernels."""

import sys
from types import SimpleNamespace
from unittest.mock import patch

import torch

import cpu_gemms  # noqa: F401
from mlafuse.formats import Activation, Quant
from mlafuse.hardware import GPUS
from mlafuse.runtime import quantiser, reference

KV_BUDGET = 1 << 21  # bytes


def _attend(query, keys, values, scale):
    """Causal attention of a request's last tokens. All are [tokens, heads, width]."""
    scores = torch.einsum("qhd,khd->hqk", query.float(), keys.float()) * scale
    visible = torch.ones(len(query), len(keys), dtype=torch.bool).tril(len(keys) - len(query))
    weights = scores.masked_fill(~visible, -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, values.float()).bfloat16()


def _split(rows, starts):
    return rows.tensor_split(starts[1:].tolist())[:-1]  # without the padding


def _join(outputs, tokens):
    rows = torch.cat(outputs)
    return torch.cat([rows, rows.new_zeros(tokens - len(rows), *rows.shape[1:])])


def _ragged(q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale, **_):
    parts = _split(q, cu_seqlens_q), _split(k, cu_seqlens_k), _split(v, cu_seqlens_k)
    return _join([_attend(*request, softmax_scale) for request in zip(*parts, strict=True)], len(q))


def _paged(q, qv, k_cache, v_cache, page_table, cache_seqlens, cu_seqlens_q, softmax_scale, **_):
    outputs, queries = [], _split(torch.cat([qv, q], -1), cu_seqlens_q)
    for query, pages, length in zip(queries, page_table, cache_seqlens, strict=True):
        latent, rope = (cache[pages].flatten(0, 1)[:length] for cache in (v_cache, k_cache))
        outputs.append(_attend(query, torch.cat([latent, rope], -1), latent, softmax_scale))
    return _join(outputs, len(q))


def _quantise(x, size, **_):
    rule = quantiser.for_activation(Activation(Quant.FP8_GROUP128), torch.float8_e4m3fn)
    return reference.quantise(x, size, rule)


def _multiply(values, weight, scales, weight_scales, block, output_dtype):
    weight_scales = weight_scales.repeat_interleave(block[0], 0)[: len(weight)]
    x, weight = (
        codes.float() * factors.repeat_interleave(block[1], 1)
        for codes, factors in ((values, scales), (weight, weight_scales))
    )
    return (x @ weight.T).to(output_dtype)


def _use_torch(backend, _):
    backend._fa_kernels = {3: (_ragged, _paged)}
    backend._get_scheduler_metadata = backend._get_fa_runtime_policy = None


def install():
    """Call it in the scheduler, before the model loads."""
    # SGLang imports these two kernels, and here never calls them.
    sys.modules["vllm._custom_ops"] = SimpleNamespace(rotary_embedding=None)
    import sglang.srt.managers.scheduler  # noqa: F401  It must not find an sgl_kernel.

    sys.modules["sgl_kernel"] = SimpleNamespace(merge_state_v2=None)
    from sglang.srt.layers.attention import attention_registry, flashattention_backend

    del sys.modules["sgl_kernel"]
    from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator

    KVCacheConfigurator._profile_available_bytes = lambda *_: KV_BUDGET
    for module in attention_registry, flashattention_backend:
        patch.object(module, "get_device_capability", return_value=(9, 0)).start()
    flashattention_backend.FlashAttentionBackend._init_flash_attention_functions = _use_torch
    fp8_utils = sys.modules["sglang.srt.layers.quantization.fp8_utils"]
    fp8_utils.per_token_group_quant_fp8 = _quantise
    fp8_utils.w8a8_block_fp8_matmul_triton = _multiply
    patch("mlafuse.runtime.library.gpu_of", return_value=GPUS["sm90"]).start()
    _use_gloo()


def install_as_a_later_version():
    """As `install`, with layers that lack an attribute which SGLang reads only on ROCm."""
    install()
    from sglang.srt.models.deepseek_v2 import DeepseekV2AttentionMLA

    DeepseekV2AttentionMLA.init_mla_fused_rope_rocm_forward = lambda _: None


def install_with_an_odd_rank():
    """As `install_as_a_later_version` on the second rank, and as `install` on the first."""
    install()
    from sglang.srt.models.deepseek_v2 import DeepseekV2AttentionMLA

    init = DeepseekV2AttentionMLA.init_mla_fused_rope_rocm_forward
    DeepseekV2AttentionMLA.init_mla_fused_rope_rocm_forward = lambda layer: (
        None if torch.distributed.get_rank() else init(layer)
    )


def _use_gloo():
    """The collectives and copies of SGLang's CPU build, without its shared-memory kernels."""
    from sglang.srt.distributed import bootstrap, parallel_state
    from sglang.srt.layers import dp_attention

    bootstrap._is_cpu_amx_available = bootstrap._is_cpu_arm64 = False
    parallel_state.is_shm_available = lambda *_: False
    parallel_state._is_cpu = dp_attention._is_cpu = True
    dp_attention.memcpy_func = dp_attention.memcpy_cpu
    group = parallel_state.GroupCoordinator
    group.__init__ = _without_nccl(group.__init__)


def _without_nccl(init):
    return lambda self, **given: init(
        self, **given | {"use_pynccl": False, "use_custom_allreduce": False}
    )
