"""vLLM's own kernels, for `mlafuse bench`."""

import torch
from torch import Tensor
from vllm import _custom_ops as kernels
from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts
from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8

from mlafuse.formats import CacheLayout, Quant
from mlafuse.formats.indexer import WIDTH
from mlafuse.fusions.attention.bench import SOFTMAX_SCALE
from mlafuse.fusions.moe_sum.bench import SCALE
from mlafuse.fusions.silu_quant.spec import GROUP
from mlafuse.hosts.vllm.peer_windowed import WindowedSteps
from mlafuse.runtime.workload import EPS, Inputs


def _experts(x: Tensor, weights: list[Tensor], gains: Tensor, ids: Tensor) -> Tensor:
    gate_up, gate_up_scale, down, down_scale = weights
    config = fp8_w8a8_moe_quant_config(gate_up_scale, down_scale, block_shape=[128, 128])
    return fused_experts(x, gate_up, down, gains, ids, quant_config=config)


class Separate(WindowedSteps):
    """One kernel a step."""

    def norm(self, x: Tensor, weight: Tensor, residual: Tensor | None = None) -> Tensor:
        if residual is not None:
            kernels.fused_add_rms_norm(x, residual, weight, EPS)
            return x
        normed = x.new_empty(x.shape)
        kernels.rms_norm(normed, x, weight, EPS)
        return normed

    def quantise(self, x: Tensor) -> Tensor:
        if size := self.work.quant.group_size:
            return per_token_group_quant_fp8(x, size, use_ue8m0=False)[0]
        return kernels.scaled_fp8_quant(x, use_per_token_if_dynamic=True)[0]

    def rotate(self, given: Inputs, query: Tensor, key: Tensor) -> None:
        kernels.rotary_embedding(given.rotary[0], query, key, key.shape[-1], given.rotary[1], False)

    def store(self, given: Inputs, latent: Tensor, rope: Tensor) -> None:
        cache, name = self._cache(given)
        kernels.concat_and_cache_mla(latent, rope, cache, given.slots, name, given.one)

    def join_query(self, given: Inputs, absorbed: Tensor, rope: Tensor) -> Tensor:
        joined = torch.cat([absorbed, rope], -1)
        if self.work.layout != CacheLayout.FP8:
            return joined
        return kernels.scaled_fp8_quant(joined.flatten(1), given.one)[0]

    def concat_k(self, given: Inputs) -> Tensor:
        keys, nope = torch.empty_like(given.query), self.work.shape.qk_nope_head_dim
        keys[..., :nope] = given.own_keys
        keys[..., nope:] = given.latents[:, None, -given.widths[2] :]
        return keys

    def indexer(self, given: Inputs) -> object:
        query, key, weights, norm_weight, bias, table, cache = given.index
        key = torch.layer_norm(key.float(), (WIDTH,), norm_weight, bias, EPS).to(key.dtype)
        kernels.rotary_embedding(given.rotary[0], query, key[:, None], WIDTH, table, True)
        kernels.indexer_k_quant_and_cache(key, cache, given.slots, WIDTH, "ue8m0")
        values, scales = per_token_group_quant_fp8(query.flatten(1), WIDTH, use_ue8m0=True)
        return values, weights * scales * (WIDTH * weights.shape[1]) ** -0.5

    def decode_attention(self, given: Inputs) -> Tensor:
        """vLLM's default for the cache. Its dense attention never reads `fp8_ds_mla`."""
        if self.work.layout == CacheLayout.DS_MLA:
            raise NotImplementedError
        attend = self._flash_mla if self.work.layout == CacheLayout.FP8 else self._fa3
        return attend(given).transpose(0, 1) @ given.absorbed[1]

    def _flash_mla(self, given: Inputs) -> Tensor:
        """The FP8 query and the schedule are not timed: a layer gets those from elsewhere."""
        from vllm.v1.attention.ops import flashmla

        (query, w_uv), (cache, table, lengths) = given.absorbed, given.contexts
        if "flash_mla" not in given.made:
            schedule = flashmla.get_mla_metadata_dense_fp8(lengths, query.shape[1], 1)
            given.made["flash_mla"] = query.to(cache.dtype)[:, None], *schedule
        narrow, schedule, splits = given.made["flash_mla"]
        attended, _ = flashmla.flash_mla_with_kvcache_fp8(
            q=narrow,
            k_cache=cache[:, :, None],
            block_table=table,
            cache_seqlens=lengths,
            head_dim_v=w_uv.shape[1],
            tile_scheduler_metadata=schedule,
            num_splits=splits,
            softmax_scale=SOFTMAX_SCALE,
            causal=True,
            descale_q=given.one,
            descale_k=given.one,
        )
        return attended[:, 0]

    def _fa3(self, given: Inputs) -> Tensor:
        from vllm.vllm_flash_attn import flash_attn_varlen_func

        (query, w_uv), (cache, table, lengths) = given.absorbed, given.contexts
        latent = w_uv.shape[1]
        return flash_attn_varlen_func(
            q=query[..., latent:],
            k=cache[:, :, None, latent:],
            v=cache[:, :, None, :latent],
            q_v=query[..., :latent],
            max_seqlen_q=1,
            cu_seqlens_q=given.starts,
            max_seqlen_k=self.work.context,
            seqused_k=lengths,
            block_table=table,
            softmax_scale=SOFTMAX_SCALE,
            causal=True,
            fa_version=3,
        )

    def sparse_attention(self, given: Inputs) -> Tensor:
        """FA3 with a page for each row, or FlashMLA on 64 heads. The padding is not timed."""
        from vllm.v1.attention.ops import flashmla
        from vllm.vllm_flash_attn import flash_attn_varlen_func

        (query, w_uv), (cache, slots, _) = given.absorbed, given.prompt
        heads, latent, _ = w_uv.shape
        if "sparse" not in given.made:
            padded = torch.nn.functional.pad(query, (0, 0, 0, -heads % 64))
            counts = (slots >= 0).sum(1, dtype=torch.int32)
            given.made["sparse"] = padded, counts, flashmla.get_mla_metadata()[0]
        padded, counts, schedule = given.made["sparse"]
        if self.work.layout == CacheLayout.DS_MLA:
            attended, _ = flashmla.flash_mla_with_kvcache(
                q=padded[None],
                k_cache=cache[:, :, None],
                block_table=slots[:1, :1],
                cache_seqlens=counts[-1:],
                head_dim_v=latent,
                tile_scheduler_metadata=schedule,
                is_fp8_kvcache=True,
                indices=slots[None],
                softmax_scale=SOFTMAX_SCALE,
            )
            return attended[0, :, :heads]
        rows = cache.flatten(0, 1)[:, None, None]
        return flash_attn_varlen_func(
            q=query[..., latent:],
            k=rows[..., latent:],
            v=rows[..., :latent],
            q_v=query[..., :latent],
            max_seqlen_q=1,
            cu_seqlens_q=given.starts,
            max_seqlen_k=slots.shape[1],
            seqused_k=counts,
            block_table=slots,
            softmax_scale=SOFTMAX_SCALE,
            causal=True,
            fa_version=3,
        )

    def moe_block(self, given: Inputs) -> Tensor:
        """The shared expert runs as a routed one does, and on the same stream."""
        (x, router, bias), routing = given.routed, self.work.mlp.routing
        choice = routing.groups, routing.top_groups, routing.top_k, routing.renormalise
        gains, ids = kernels.grouped_topk(x @ router.T, *choice, routing.scale, bias, 1)
        shared = [tensor[None] for tensor in given.shared_expert]
        return _experts(x, self.work.experts, gains, ids) + _experts(x, shared, *given.only_expert)

    def silu_quant(self, given: Inputs) -> Tensor:
        rows, width = given.gate_up.shape
        activated = given.gate_up.new_empty(rows, width // 2)
        torch.ops._C.silu_and_mul(activated, given.gate_up)
        return per_token_group_quant_fp8(activated, GROUP, use_ue8m0=False)[0]

    def moe_sum(self, given: Inputs) -> Tensor:
        routed, shared = given.expert_outputs
        total = torch.empty_like(shared)
        kernels.moe_sum(routed, total)
        return torch.add(shared, total, alpha=SCALE, out=total)

    def _cache(self, given: Inputs) -> tuple[Tensor, str]:
        if self.work.layout == CacheLayout.PLAIN:
            return given.cache, "auto"
        return given.cache.view(torch.uint8), self.work.layout.value


class Fused(Separate):
    """With the kernels of vLLM's opt-in fusions."""

    def norm_quant(self, x: Tensor, weight: Tensor, residual: Tensor | None = None) -> Tensor:
        common = x, weight, EPS, self.work.fp8
        if size := self.work.quant.group_size:
            return kernels.rms_norm_per_block_quant(*common, [1, size], residual=residual)[0]
        if self.work.quant == Quant.FP8_TOKEN:
            return kernels.rms_norm_dynamic_per_token_quant(*common, residual=residual)[0]
        return self.norm(x, weight, residual)

    def silu_quant(self, given: Inputs) -> Tensor:
        """The experts use this kernel only where scales are not powers of two."""
        return kernels.silu_and_mul_per_block_quant(given.gate_up, GROUP, self.work.fp8)[0]

    def rotate_and_store(self, given: Inputs, query: Tensor, latent: Tensor, rope: Tensor) -> None:
        if self.work.layout == CacheLayout.DS_MLA:
            return super().rotate_and_store(given, query, latent, rope)
        (positions, table), (cache, name) = given.rotary, self._cache(given)
        return kernels.concat_and_cache_mla_rope_fused(
            positions, query, rope, latent, table, False, given.slots, cache, name, given.one
        )


VARIANTS = (Separate, Fused)
