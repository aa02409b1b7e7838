"""vLLM's own kernels for DeepSeek-V4, for `mlafuse bench`. They all run on one stream."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from mlafuse.formats.cache import V4_LATENT, V4_ROPE
from mlafuse.formats.projections import BLOCK
from mlafuse.fusions.grouped_output import bench as output_bench
from mlafuse.fusions.hyper import bench as hyper_bench
from mlafuse.fusions.steps import Steps
from mlafuse.fusions.window_attention import bench as attention_bench
from mlafuse.fusions.window_projections import bench as projection_bench
from mlafuse.runtime.workload import Inputs

_PADDED_HEADS = 64


def _block_gemm(x: Tensor, projection: Any) -> Tensor:
    """Hopper's default, with its quantiser."""
    from vllm.model_executor.kernels.linear.fp8 import flashinfer

    weight, scales, _ = projection
    return flashinfer._dynamic_flashinfer_deepgemm_blockscale_gemm_op(
        x, weight, scales, BLOCK, True
    )


class WindowedSteps(Steps):
    """V4's modules are imported only when a step needs them, as they take long."""

    def hyper_connection(self, given: Inputs) -> object:
        from vllm.models.deepseek_v4.nvidia.model import mhc_fused_post_pre_tilelang

        named = hyper_bench.arguments_of(given)
        inputs = ("x", "residual", "post_mix", "res_mix", "fn", "hc_scale", "hc_base")
        return mhc_fused_post_pre_tilelang(
            *(named[name] for name in (*inputs, "rms_eps", "hc_eps", "hc_eps")),
            2.0,
            named["sinkhorn_iterations"],
            norm_weight=named["norm_weight"],
            norm_eps=named["norm_eps"],
        )

    def input_projections(self, given: Inputs) -> list[Tensor]:
        named, _ = projection_bench.arguments_of(given)
        x, pooling = named["x"], ("compressor", "index_compressor")
        results = [_block_gemm(x, named["wqa_wkv"])]
        results += [torch.mm(x, named[n].T, out_dtype=torch.float32) for n in pooling if n in named]
        if "index_weights_proj" in named:
            results.append(x @ named["index_weights_proj"].T)
        return results

    def window_query(self, given: Inputs) -> tuple[Tensor, ...]:
        from vllm.models.deepseek_v4 import attention

        _, named = projection_bench.arguments_of(given)
        cache, rotary, eps = named["cache"], (named["positions"], named["cos_sin"]), named["eps"]
        latents = named["latents"].tensor_split([len(named["q_norm"])], dim=1)
        q_latent, key = attention.fused_q_kv_rmsnorm(
            *latents, named["q_norm"], named["kv_norm"], eps
        )
        query = torch.ops._C.fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert(
            _block_gemm(q_latent, named["wq_b"]).unflatten(1, (-1, V4_LATENT + V4_ROPE)),
            key,
            cache.flatten(1),
            named["slots"],
            *rotary,
            named["padded_heads"],
            eps,
            cache.shape[1],
        )
        if "index_wq_b" not in named:
            return (query,)
        weights = named["index_weights"]
        heads = _block_gemm(q_latent, named["index_wq_b"]).unflatten(1, (weights.shape[1], -1))
        scales = heads.shape[2] ** -0.5, heads.shape[1] ** -0.5
        return query, *attention.fused_indexer_q_rope_quant(
            rotary[0], heads, rotary[1], weights, *scales, use_fp4=False
        )

    def window_prologue(self, given: Inputs) -> object:
        return self.input_projections(given), self.window_query(given)

    def window_attention(self, given: Inputs) -> Tensor:
        """A step pads the query and schedules the work once, so neither is timed."""
        from vllm.models.deepseek_v4.nvidia import flashmla
        from vllm.v1.attention.ops.flashmla import get_mla_metadata

        query, window, pooled, sinks = attention_bench.batch_of(given)
        heads = query.shape[1]
        if "padded" not in given.made:
            spare = _PADDED_HEADS - heads
            padded = pad(query, (0, 0, 0, spare))[:, None], pad(sinks, (0, spare))
            given.made["padded"] = *padded, get_mla_metadata()[0], sinks.new_ones(len(query)).bool()
        query, sinks, schedule, valid = given.made["padded"]
        slots, lengths = (pooled.indices, pooled.lengths) if pooled else (None, None)
        if pooled and pooled.table is not None:
            slots, lengths = flashmla.compute_global_topk_indices_and_lens(
                slots, pooled.owners, pooled.table, pooled.cache.shape[1], valid
            )
        out, _ = flashmla.flash_mla_with_kvcache(
            q=query,
            k_cache=window.cache[:, :, None],
            block_table=None,
            cache_seqlens=None,
            head_dim_v=query.shape[-1],
            tile_scheduler_metadata=schedule,
            is_fp8_kvcache=True,
            indices=window.indices[:, None],
            topk_length=window.lengths,
            softmax_scale=attention_bench.SOFTMAX_SCALE,
            attn_sink=sinks,
            extra_k_cache=pooled.cache[:, :, None] if pooled else None,
            extra_indices_in_kvcache=None if slots is None else slots[:, None],
            extra_topk_length=lengths,
            out=torch.empty_like(query),
        )
        return out[:, 0, :heads]

    def grouped_output(self, given: Inputs) -> Tensor:
        from vllm.models.deepseek_v4.nvidia.ops import o_proj

        x, positions, cos_sin, (weight, scales), wo_b = output_bench.batch_of(given)
        recipe, aligned = o_proj.compute_fp8_einsum_recipe()
        return o_proj.deep_gemm_fp8_o_proj(
            x,
            positions,
            cos_sin,
            SimpleNamespace(weight=weight, weight_scale=scales),
            lambda grouped: _block_gemm(grouped, wo_b),
            n_groups=len(weight),
            heads_per_group=x.shape[1] // len(weight),
            nope_dim=V4_LATENT,
            rope_dim=V4_ROPE,
            o_lora_rank=weight.shape[1],
            einsum_recipe=recipe,
            tma_aligned_scales=aligned,
        )
