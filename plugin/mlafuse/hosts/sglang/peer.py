"""SGLang's own kernels, for `mlafuse bench`."""

import torch
from sglang.kernels.ops.attention.concat_mla import concat_mla_absorb_q
from sglang.kernels.ops.attention.mla_qk_prep import concat_and_cast_mha_k_triton
from sglang.kernels.ops.attention.rope import apply_rope_with_cos_sin_cache_inplace
from sglang.kernels.ops.quantization import fp8_kernel
from sglang.srt.layers import layernorm
from sglang.srt.mem_cache.memory_pool import MLATokenToKVPool
from sglang.srt.runtime_context import SpawnRanks, publish
from sglang.srt.server_args import ServerArgs
from torch import Tensor

from mlafuse.formats import CacheLayout
from mlafuse.fusions.steps import Steps
from mlafuse.runtime.workload import EPS, PAGE, Inputs, Workload

_POOL_TOKENS = 1 << 17


class Sglang(Steps):
    """What its DeepSeek layer launches on CUDA."""

    def __init__(self, work: Workload) -> None:
        super().__init__(work)
        publish(ServerArgs(model_path="dummy"), role="scheduler", ranks=SpawnRanks(0))
        widths = work.shape.kv_lora_rank, work.shape.qk_rope_head_dim
        dtype = torch.bfloat16 if work.layout == CacheLayout.PLAIN else work.fp8
        scaled = {"use_dsa": True, "override_kv_cache_dim": work.layout.row_bytes(*widths)}
        options = scaled if work.layout == CacheLayout.DS_MLA else {}
        # Its writer is handed the benchmark's caches.
        self._pool = MLATokenToKVPool(
            _POOL_TOKENS, PAGE, dtype, *widths, 1, work.device.type, False, **options
        )

    def norm(self, x: Tensor, weight: Tensor, residual: Tensor | None = None) -> Tensor:
        if residual is None:
            return layernorm.rmsnorm(x, weight, EPS)
        layernorm.fused_add_rmsnorm(x, residual, weight, EPS)
        return x

    def quantise(self, x: Tensor) -> Tensor:
        if size := self.work.quant.group_size:
            return fp8_kernel.sglang_per_token_group_quant_fp8(x, size)[0]
        return fp8_kernel.sglang_per_token_quant_fp8(x)[0]

    def rotate(self, given: Inputs, query: Tensor, key: Tensor) -> None:
        positions, table = given.rotary
        apply_rope_with_cos_sin_cache_inplace(query, key, table, positions, is_neox=False)

    def store(self, given: Inputs, latent: Tensor, rope: Tensor) -> None:
        rows = given.cache.view(self._pool.store_dtype).flatten(0, 1)[:, None]
        self._pool._write_mla_kv_buffer(rows, given.slots, latent[:, None], rope[:, None])

    def join_query(self, given: Inputs, absorbed: Tensor, rope: Tensor) -> Tensor:
        joined = concat_mla_absorb_q(absorbed, rope)
        if self.work.layout != CacheLayout.FP8:
            return joined
        return fp8_kernel.scaled_fp8_quant(joined.flatten(1), given.one)[0]

    def concat_k(self, given: Inputs) -> Tensor:
        keys, rope = torch.empty_like(given.query), given.latents[:, None, -given.widths[2] :]
        concat_and_cast_mha_k_triton(keys, given.own_keys, rope)
        return keys

    def gather_kv(self, given: Inputs) -> object:
        """SGLang casts the whole pool."""
        self._pool.get_key_buffer(0).to(torch.bfloat16)
        return None


VARIANTS = (Sglang,)
