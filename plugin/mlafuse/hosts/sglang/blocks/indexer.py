"""The indexer of sparse attention (DeepSeek-V3.2, GLM-5)."""

from typing import Any

import torch
from sglang.srt.layers.attention.dsa import dsa_indexer
from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer
from sglang.srt.layers.attention.dsa.dsa_prefill_cuda_graph import pcg_dsa_indexer_prefill_split
from sglang.srt.layers.attention.dsa.utils import is_graph_dsa_split_op_surface
from sglang.srt.model_executor.forward_context import get_token_to_kv_pool
from sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph import eager_on_graph
from sglang.srt.state_capturer.indexer_topk import maybe_capture_indexer_topk
from torch import Tensor

from mlafuse import ops
from mlafuse.formats.indexer import TOKEN_BYTES
from mlafuse.hosts.sglang.blocks.linears import Pair
from mlafuse.hosts.sglang.blocks.norms import pair_of, with_pair
from mlafuse.hosts.sglang.naming import named_as_host
from mlafuse.hosts.sglang.streams import side_stream
from mlafuse.prove.edits import Edits

REPLACED = ("forward", "forward_cuda", "_get_q_k_bf16", "_quantize_query", "_store_index_k_cache")


@named_as_host
class SharingIndexer(Indexer):
    """The host's indexer, whose projections get the norms' quantised output in a prefill graph too.

    There it runs between two graphs, and SGLang keeps only the bare tensors for it.
    """

    def forward(
        self,
        x: Tensor,
        q_lora: Tensor,
        positions: Tensor,
        forward_batch: Any,
        layer_id: int,
        return_indices: bool = True,
    ) -> Any:
        between_graphs = return_indices and is_graph_dsa_split_op_surface(forward_batch)
        if not between_graphs or isinstance(x, tuple):  # AITER's input norm makes a tuple
            return super().forward(x, q_lora, positions, forward_batch, layer_id, return_indices)
        selection = x.new_full((len(x), self.index_topk), -1, dtype=torch.int32)
        _select(layer_id, x, pair_of(x), q_lora, pair_of(q_lora), positions, selection)
        selection = dsa_indexer._broadcast_indexer_topk_from_rank0(selection)
        return maybe_capture_indexer_topk(layer_id, selection)


# A capture does not run this, but may run attention on the selection.
@eager_on_graph(on_capture=lambda *arguments: arguments[-1].fill_(-1))
def _select(
    layer_id: int,
    x: Tensor,
    x_pair: Pair | None,
    q_lora: Tensor,
    q_pair: Pair | None,
    positions: Tensor,
    selection: Tensor,
) -> None:
    inputs = with_pair(x, x_pair), with_pair(q_lora, q_pair)
    pcg_dsa_indexer_prefill_split(layer_id, *inputs, positions, selection)


@named_as_host
class FusedIndexer(SharingIndexer):
    """As SharingIndexer, with one op from the projections to the scoring.

    It goes in where SGLang calls AITER's kernel for the same steps. A batch that is too short to
    need a selection computes only keys, by the host's steps.
    """

    def _aiter_fused_fp8_active(self, forward_batch: Any) -> bool:
        return True

    def _aiter_fused_fp8_prepare_and_store(
        self,
        x: Tensor,
        q_lora: Tensor,
        positions: Tensor,
        forward_batch: Any,
        layer_id: int,
        *,
        num_tokens: int | None = None,
    ) -> tuple[Tensor, Tensor]:
        with side_stream(self.alt_stream if num_tokens is None else None) as beside:
            gates = self._project_head_gates(x)
            query = self.wq_b(q_lora)[0].unflatten(1, (self.n_heads, -1))
            with beside:
                key = self.wk(x)[0]
        pool, norm, real = get_token_to_kv_pool(), self.k_norm, slice(num_tokens)
        cache = pool.get_index_k_with_scale_buffer(layer_id)
        query, weights = ops.indexer(
            query[real],
            key[real],
            gates[real],
            norm_weight=norm.weight,
            norm_bias=norm.bias,
            eps=norm.variance_epsilon,
            softmax_scale=self.softmax_scale,
            positions=positions[real],
            cos_sin=self.rotary_emb.cos_sin_cache,
            neox=self.is_neox_style,
            hadamard=True,
            cache=cache.view(-1, pool.index_page_size, TOKEN_BYTES),
            slots=forward_batch.out_cache_loc[real],
        )
        return query, weights[..., None]


def fuse_indexer(indexer: Any, fused: bool, edits: Edits) -> None:
    """Hook an indexer whose layer has a fused norm or, if `fused`, takes our op."""
    edits.set_class(indexer, FusedIndexer if fused else SharingIndexer)
