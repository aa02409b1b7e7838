"""Runs a layer's attention, on the back end's own kernel, and its o_proj, for the proof."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from vllm.config import CUDAGraphMode

from mlafuse.fusions.attention.call import Context
from mlafuse.hosts.vllm import describe
from mlafuse.hosts.vllm.blocks import decode
from mlafuse.hosts.vllm.cases.batch import PAGE_SIZE, Batch
from mlafuse.prove.attention import Requests
from mlafuse.prove.edits import Edits
from mlafuse.prove.prefill import Prompts

# Powers of two, so that an FP8 query and a 16-bit one are equal. Their product is 1, so that the
# softmax is neither flat nor all on one row.
_K_SCALE, _Q_SCALE = 0.5, 2.0


@dataclass(frozen=True)
class Layers:
    """The layers of the engine that has `config`."""

    config: Any
    page_size: int = PAGE_SIZE

    def speculates(self, decoder: Any) -> bool:
        """In sparse attention each token has a selection of its own."""
        return not describe.attention_of(decoder).impl.is_sparse

    def attend(self, decoder: Any, requests: Requests) -> Tensor:
        """The input of o_proj."""
        layer, query, cache = describe.attention_of(decoder), requests.query, requests.cache
        tokens = len(query)
        output = query.new_zeros(tokens, layer.num_heads * layer.v_head_dim)
        with Batch(tokens, self.config, query.device).running([layer]) as scratch:
            if layer.impl.is_sparse:
                context = requests.selected(layer.impl.topk_indices_buffer.shape[1])
                fields = _sparse(layer, context, cache, scratch)
            else:
                fields = _dense(layer, requests)
            metadata = SimpleNamespace(
                num_reqs=tokens // requests.tokens_each,
                max_query_len=requests.tokens_each,
                num_actual_tokens=tokens,
                num_decode_tokens=tokens,
                num_decodes=tokens // requests.tokens_each,
                num_prefills=0,
                causal=True,
                shardq=None,
                **fields,
            )
            if cache.dtype == torch.float8_e4m3fn:
                k_scale, q_scale = torch.tensor([_K_SCALE, _Q_SCALE], device=query.device)
                scratch.set(layer, _k_scale=k_scale, _q_scale=q_scale)
                query = query * _Q_SCALE if decode.takes(layer, metadata) else query.to(cache.dtype)
                cache = cache.view(torch.uint8)
            unread = query, query, query  # the query by head and the keys, which only prompts need
            layer.forward_impl(*unread, cache, metadata, output=output, mqa_q_prepared=query)
        return output

    def prefill(self, decoder: Any, prompts: Prompts) -> Tensor:
        """The attended latents."""
        layer, (query, cache, context) = describe.attention_of(decoder), prompts
        assert context.table is not None
        with Batch(len(query), self.config, query.device).running([]) as scratch:
            selected = prompts.selected(layer.impl.topk_indices_buffer.shape[1])
            metadata = SimpleNamespace(
                num_reqs=len(context.table),
                max_query_len=prompts.longest,
                query_start_loc=context.starts,
                num_actual_tokens=len(query),
                num_decode_tokens=1,
                shardq=None,
                **_sparse(layer, selected, cache, scratch),
            )
            return layer.impl.forward_mqa(query, cache, metadata, layer)[0][:, : layer.num_heads]

    def project(self, decoder: Any, x: Tensor) -> Tensor:
        """The unreduced output of o_proj."""
        linear = describe.owner_of(decoder).o_proj
        with Batch(len(x), self.config, x.device).running([linear]) as scratch:
            scratch.set(linear, reduce_results=False)
            return linear(x)[0]


def _dense(layer: Any, requests: Requests) -> dict[str, Any]:
    """The back end's own builder makes the metadata, as it would outside CUDA graphs."""
    kind, context = layer.attn_backend.get_builder_cls(), requests.context
    builder = kind.__new__(kind)
    vars(builder).update(
        num_q_heads=layer.num_heads,
        dcp_world_size=1,
        is_fp8_kvcache=requests.cache.itemsize == 1,
        compilation_config=SimpleNamespace(cudagraph_mode=CUDAGraphMode.NONE),
        fa_aot_schedule=False,
        max_cudagraph_size=0,
        use_full_cuda_graph=False,
    )
    tokens, each = len(requests.query), requests.tokens_each
    built = builder._build_decode(
        block_table_tensor=context.table,
        seq_lens_device=context.lengths,
        max_seq_len=requests.longest,
        query_start_loc_cpu=torch.arange(0, tokens + 1, each, device="cpu"),
        query_start_loc_device=context.starts,
        num_decode_tokens=tokens,
        max_query_len=each,
        dcp_tot_seq_lens_device=None,
    )
    return {"decode": built}


def _sparse(layer: Any, context: Context, cache: Tensor, scratch: Edits) -> dict[str, Any]:
    """Layers that share a selection would convert it only in the first. Here each does."""
    from vllm.v1.attention.backends.mla import sparse_utils

    assert context.selection is not None
    buffer, tokens = layer.impl.topk_indices_buffer, len(context.selection)
    scratch.callback(buffer[:tokens].copy_, buffer[:tokens].clone())
    buffer[:tokens] = context.selection

    def convert(positions: Tensor, _: Any, block_stride_rows: Any, return_valid_counts: Any) -> Any:
        return sparse_utils.triton_convert_req_index_to_global_index(
            context.owners,
            context.table,
            positions,
            BLOCK_SIZE=PAGE_SIZE,
            BLOCK_STRIDE_ROWS=block_stride_rows,
            NUM_TOPK_TOKENS=positions.shape[1],
            return_valid_counts=return_valid_counts,
        )

    scratch.set(layer.impl, _convert_logical_to_physical_topk=convert)
    fields: dict[str, Any] = {"block_table": context.table, "req_id_per_token": context.owners}
    fields |= {"block_size": PAGE_SIZE, "topk_start": 0, "kv_gathered": False}
    if cache.itemsize > 1:
        return fields
    from vllm.v1.attention.backends.mla import flashmla_sparse

    kernel = flashmla_sparse.FlashMLASparseMetadata.FP8KernelMetadata(
        scheduler_metadata=flashmla_sparse.get_mla_metadata()[0],
        dummy_block_table=buffer.new_zeros(1, 1),
        cache_lens=buffer.new_full((1,), cache.shape[:2].numel()),
    )
    return fields | {"fp8_use_mixed_batch": True, "fp8_extra_metadata": kernel}
