"""FlashInfer as a peer."""

import flashinfer
import torch
from flashinfer import concat_ops
from torch import Tensor

from mlafuse.formats import CacheLayout, Quant
from mlafuse.fusions.steps import Steps
from mlafuse.runtime.workload import EPS, PAGE, Inputs


class FlashInfer(Steps):
    """Its only dynamic FP8 quantiser comes with an add and a norm."""

    def norm(self, x: Tensor, weight: Tensor, residual: Tensor | None = None) -> Tensor:
        if residual is None:
            return flashinfer.norm.rmsnorm(x, weight, EPS)
        flashinfer.norm.fused_add_rmsnorm(x, residual, weight, EPS)
        return x

    def norm_quant(self, x: Tensor, weight: Tensor, residual: Tensor | None = None) -> Tensor:
        if self.work.quant != Quant.FP8_GROUP128 or residual is None:
            return super().norm_quant(x, weight, residual)
        values, normed = torch.empty_like(x, dtype=self.work.fp8), torch.empty_like(x)
        scales = x.new_empty(x.shape[1] // 128, -(-len(x) // 4) * 4, dtype=torch.float32)
        flashinfer.norm.fused_add_rmsnorm_fp8_block_quant(
            values, scales, normed, x, residual, weight, EPS
        )
        return values

    def keys_and_query(self, given: Inputs, query: Tensor, latent: Tensor, rope: Tensor) -> object:
        """One kernel rotates, quantises and stores, for a decode query and an FP8 cache."""
        if self.work.layout != CacheLayout.FP8 or not given.decodes:
            raise NotImplementedError
        nope, turning = query.tensor_split([self.work.shape.qk_nope_head_dim], -1)
        absorbed = torch.bmm(nope.transpose(0, 1), given.w_uk).transpose(0, 1)
        positions, table = given.rotary
        return flashinfer.rope.rope_quantize_fp8_append_paged_kv_cache(
            turning,
            rope,
            absorbed,
            self.norm(latent, given.norm_weights[1]),
            None,
            table,
            positions,
            given.cache.split(given.widths[1:], -1),
            *given.page_table,
            is_neox=False,
            quantize_dtype=self.work.fp8,
            page_size=PAGE,
            enable_pdl=True,
        )

    def concat_k(self, given: Inputs) -> Tensor:
        if given.query.shape[1:] != (128, 192):  # all that it was written for
            raise NotImplementedError
        keys = torch.empty_like(given.query)
        concat_ops.concat_mla_k(keys, given.own_keys, given.latents[:, None, -given.widths[2] :])
        return keys


VARIANTS = (FlashInfer,)
