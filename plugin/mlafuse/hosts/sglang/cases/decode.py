"""Runs a layer's attention, on the back end's own kernel, and its o_proj, for the proof."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.utils import BumpAllocator
from torch import Tensor
from torch.nn.functional import pad

from mlafuse.fusions.attention.reference import slots_of
from mlafuse.hosts.sglang.cases.batch import Batch
from mlafuse.prove.attention import Requests
from mlafuse.prove.prefill import Prompts


@dataclass(frozen=True)
class Layers:
    """The layers of one runner."""

    runner: Any

    @property
    def page_size(self) -> int:
        """The pool's."""
        return self.runner.token_to_kv_pool.page_size

    def speculates(self, decoder: Any) -> bool:
        """FA3's decode step takes several tokens a request, just as its verification does."""
        return self.runner.decode_attention_backend_str == "fa3"

    def attend(self, decoder: Any, requests: Requests) -> Tensor:
        """The input of o_proj."""
        layer, query, pool = decoder.self_attn, requests.query, self.runner.token_to_kv_pool
        batch, name = Batch(len(query), self.runner), self.runner.decode_attention_backend_str
        backend, forward_batch = batch.backend, batch.for_host()
        cache = requests.cache.flatten(0, 1)[:, None].view(pool.store_dtype)
        with batch.running([layer]) as scratch:
            scratch.set(pool, kv_buffer=[cache] * pool.layer_num, layer_transfer_counter=None)
            scratch.set(layer, current_attention_backend=name, save_kv_cache=False)
            scratch.set(layer.o_proj, forward=lambda attended: (attended, None))
            if getattr(backend, "staging", None) is not None:
                scratch.set(backend, staging=torch.zeros_like(cache, dtype=query.dtype))
            lengths = query.new_zeros(len(query), dtype=torch.int32)
            scratch.set(backend, _lengths=lengths, use_fused_topk=True)
            metadata, selection = _METADATA[name](backend, requests)
            scratch.set(backend, forward_metadata=metadata)
            absorbed, rotated = query.tensor_split([layer.kv_lora_rank], -1)
            result = layer.forward_absorb_core(
                rotated,
                rotated[:, :1],  # These keys are not read.
                absorbed,
                absorbed[:, :1],
                forward_batch,
                BumpAllocator(2, torch.float32, batch.device),
                forward_batch.positions,
                selection,
                None,
            )
        return result[0] if isinstance(result, tuple) else result

    def prefill(self, decoder: Any, prompts: Prompts) -> Tensor:
        """The attended latents, beside SGLang's default kernel for the pool."""
        layer, query, pool = decoder.self_attn, prompts.query, self.runner.token_to_kv_pool
        batch = Batch(len(query), self.runner, is_prompt=True)
        backend, cache = batch.backend, prompts.cache.flatten(0, 1)[:, None].view(pool.store_dtype)
        context = prompts.selected(backend.dsa_index_topk)
        slots = slots_of(context, tokens=len(query), page_size=self.page_size).int()
        lengths, is_fp8 = (slots >= 0).sum(1, dtype=torch.int32), cache.itemsize == 1
        metadata = SimpleNamespace(
            dsa_cache_seqlens_int32=lengths,
            cu_seqlens_q=context.starts,
            max_seq_len_q=prompts.longest,
            dcp_gathered_prefill=False,
            flashmla_metadata=is_fp8 and backend._compute_flashmla_metadata(lengths, seq_len_q=1),
        )
        absorbed, rotated = query.tensor_split([layer.kv_lora_rank], -1)
        with batch.running() as scratch:
            scratch.set(pool, kv_buffer=[cache] * pool.layer_num, layer_transfer_counter=None)
            scratch.set(backend, forward_metadata=metadata, use_mha=False, use_fused_topk=True)
            scratch.set(backend, dsa_prefill_impl="flashmla_kv" if is_fp8 else "flashmla_sparse")
            return layer.attn_mqa(
                absorbed,
                absorbed[:, :1],  # These keys are not read.
                absorbed[:, :1],
                batch.for_host(),
                save_kv_cache=False,
                q_rope=rotated,
                k_rope=rotated[:, :1],
                topk_indices=slots,
            )

    def project(self, decoder: Any, x: Tensor) -> Tensor:
        """The unreduced output of o_proj."""
        linear = decoder.self_attn.o_proj
        with Batch(len(x), self.runner).running([linear]):
            return linear.quant_method.apply(linear, x, bias=None)


def _running_sum(lengths: Any) -> Tensor:
    return pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))


def _fa3(backend: Any, requests: Requests) -> tuple[Any, None]:
    from sglang.srt.layers.attention.flashattention_backend import FlashAttentionMetadata

    context = requests.context
    metadata = FlashAttentionMetadata(
        cache_seqlens_int32=context.lengths,
        max_seq_len_q=requests.tokens_each,
        max_seq_len_k=requests.longest,
        cu_seqlens_q=context.starts,
        cu_seqlens_k=_running_sum(context.lengths),
        page_table=context.table,
    )
    return metadata, None


def _flashmla(backend: Any, requests: Requests) -> tuple[Any, None]:
    from sglang.srt.layers.attention.flashmla_backend import FlashMLADecodeMetadata

    table, lengths, *_ = requests.context
    schedule = backend._call_get_mla_metadata(
        lengths, requests.query.shape[1], 1, is_fp8_kvcache=backend.is_fp8_kvcache
    )
    return FlashMLADecodeMetadata(*schedule, block_kv_indices=table, seq_lens_k=lengths), None


def _dsa(backend: Any, requests: Requests) -> tuple[Any, Tensor]:
    """As after SGLang's fused top-k, without which the batch is not ours."""
    assert requests.context.lengths is not None
    width, (_, page_size, _) = backend.dsa_index_topk, requests.cache.shape
    slots = slots_of(requests.selected(width), tokens=len(requests.query), page_size=page_size)
    lengths, schedule = requests.context.lengths.clamp(max=width), None
    if backend.dsa_decode_impl == "flashmla_kv":
        schedule = backend._compute_flashmla_metadata(lengths, seq_len_q=1)
    metadata = SimpleNamespace(
        dsa_cache_seqlens_int32=lengths,
        dsa_cu_seqlens_q=requests.context.starts,
        dsa_cu_seqlens_k=_running_sum(lengths),
        dsa_max_seqlen_q=1,
        flashmla_metadata=schedule,
    )
    return metadata, slots.int()


_METADATA = {"fa3": _fa3, "flashmla": _flashmla, "dsa": _dsa}
