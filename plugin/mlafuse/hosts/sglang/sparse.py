"""Sparse attention layers (DeepSeek-V3.2, GLM-5): `rope_store` in decode, beside the indexer."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt.layers.layer_boundary import get_attn_tp_context
from sglang.srt.model_executor.runner import get_is_capture_mode
from sglang.srt.models.deepseek_v2 import DeepseekV2AttentionMLA
from torch import Tensor

from mlafuse.formats import CacheLayout
from mlafuse.hosts.sglang.attention import rope_store

SEAMS = {
    DeepseekV2AttentionMLA: {
        "should_run_indexer": ("prev_topk_indices",),
        "run_mla_indexer": ("hidden_states", "q_lora", "positions", "forward_batch"),
    }
}


class SparseAttention(DeepseekV2AttentionMLA):
    """The host's layer. Prefill, and a layer that reuses a selection, keep the host's steps."""

    mlafuse_layout: CacheLayout

    def forward_absorb_prepare(
        self,
        positions: Tensor,
        hidden_states: Tensor,
        forward_batch: Any,
        zero_allocator: Any,
        llama_4_scaling: Tensor | None = None,
        prev_topk_indices: Tensor | None = None,
    ) -> Any:
        given = positions, hidden_states, forward_batch, zero_allocator, llama_4_scaling
        decodes = forward_batch.forward_mode.is_decode()
        if not (decodes and self.should_run_indexer(prev_topk_indices)):
            return super().forward_absorb_prepare(*given, prev_topk_indices)
        latents = get_attn_tp_context().fetch_qkv_latent()
        q_latent, keys = latents.tensor_split([self.q_lora_rank], -1)
        q_latent = self.q_a_layernorm(q_latent)
        absorbed = keys.new_empty(len(keys), self.num_local_heads, keys.shape[1])
        with _side_stream(self.alt_stream) as beside:
            selection = self.run_mla_indexer(hidden_states, q_latent, positions, forward_batch)
            with beside:
                outputs = {"w_uk": self.w_kc, "decode_query": absorbed}
                query = self.q_b_proj_forward(q_latent)
                rope_store(self, query, keys, positions, forward_batch, **outputs)
        nope, rope = absorbed.tensor_split([self.kv_lora_rank], -1)
        # Given no keys, the back end stores none.
        return rope, None, nope, None, forward_batch, zero_allocator, positions, selection, None


@contextlib.contextmanager
def _side_stream(stream: Any) -> Iterator[contextlib.AbstractContextManager[Any]]:
    """In a graph, a context whose kernels need not wait for those launched since this one began."""
    if stream is None or not get_is_capture_mode():
        yield contextlib.nullcontext()
        return
    stream.wait_stream(torch.cuda.current_stream())
    yield torch.cuda.stream(stream)
    torch.cuda.current_stream().wait_stream(stream)


def fuse_rope_store(layer: Any, layout: CacheLayout) -> None:
    """Send a layer's decode steps through our op."""
    layer.mlafuse_layout = layout
    layer.__class__ = SparseAttention
