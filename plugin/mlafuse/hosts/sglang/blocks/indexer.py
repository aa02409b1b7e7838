"""The indexer of sparse attention (DeepSeek-V3.2, GLM-5)."""

from dataclasses import dataclass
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
from mlafuse.formats import Activation, Quant
from mlafuse.formats.indexer import TOKEN_BYTES
from mlafuse.hosts.sglang.blocks.linears import Pair, weights_of
from mlafuse.hosts.sglang.blocks.norms import pair_of, with_pair
from mlafuse.hosts.sglang.naming import named_as_host
from mlafuse.hosts.sglang.streams import side_stream
from mlafuse.prove.edits import Edits

REPLACED = ("forward", "forward_cuda", "_get_q_k_bf16", "_quantize_query", "_store_index_k_cache")
PROJECTING = (
    *("_fused_q_prepare_and_store", "_fused_k_prepare_and_store"),
    *("_fused_q_quant", "_fused_k_weights"),
)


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
        real = slice(num_tokens)
        query, weights = ops.indexer(
            query[real],
            key[real],
            gates[real],
            positions=positions[real],
            hadamard=True,
            slots=forward_batch.out_cache_loc[real],
            **_options(self, layer_id),
        )
        return query, weights[..., None]


def _options(indexer: Any, layer_id: int) -> dict[str, Any]:
    """The arguments that `indexer` and `decode_prologue`'s Index share."""
    pool, norm = get_token_to_kv_pool(), indexer.k_norm
    # Fetching the buffer waits for the pages that HiCache is still loading.
    cache = pool.get_index_k_with_scale_buffer(layer_id)
    return {
        "norm_weight": norm.weight,
        "norm_bias": norm.bias,
        "eps": norm.variance_epsilon,
        "softmax_scale": indexer.softmax_scale,
        "cos_sin": indexer.rotary_emb.cos_sin_cache,
        "neox": indexer.is_neox_style,
        "cache": cache.view(-1, pool.index_page_size, TOKEN_BYTES),
    }


@dataclass(frozen=True)
class Prepared:
    """What an indexer gets in the place of the q latent, once `decode_prologue` has run."""

    index: ops.Index

    @property
    def shape(self) -> torch.Size:
        """The host reads the token count off the q latent."""
        return self.index.query_out.shape

    @property
    def scored(self) -> tuple[Tensor, Tensor]:
        """The query and the heads' weights, as the scoring takes them."""
        return self.index.query_out, self.index.weights_out[..., None]


@named_as_host
class ProjectedIndexer(SharingIndexer):
    """As SharingIndexer, but `decode_prologue` may have done all that comes before the scoring."""

    mlafuse_form: Activation  # the input of `wq_b`, and of a `wk` that is quantised

    def mlafuse_takes(self, batch: Any) -> bool:
        """Whether SGLang would prepare this batch in one step, and score it by page."""
        mode = batch.forward_mode
        return (
            (mode.is_decode() or mode.is_target_verify() or mode.is_draft_extend_v2())
            and batch.attn_cp_metadata is None
            and not dsa_indexer._is_in_piecewise_or_breakable_cuda_graph()
        )

    def mlafuse_index(self, batch: Any, *, layer_id: int, like: Tensor) -> ops.Index:
        """That step's work, for as many tokens as `like` has."""
        size = len(like), self.n_heads, self.head_dim
        return ops.Index(
            query_proj=weights_of(self.wq_b, self.mlafuse_form),
            query_out=like.new_empty(size, dtype=torch.float8_e4m3fn),
            weights_out=like.new_empty(size[:2], dtype=torch.float32),
            key_ue8m0=False,
            slots=batch.out_cache_loc,
            **self._own_options(),
            **_options(self, layer_id),
        )

    def _own_options(self) -> dict[str, Any]:
        """SGLang's two fused kernels round no scale."""
        key, weights = self.wk_weights_proj.weight.split_with_sizes((self.head_dim, self.n_heads))
        return {
            "key_proj": (key, None, Quant.NONE),
            "weights_proj": weights,
            "hadamard": self.fused_indexer_hadamard,
            "ue8m0": False,
        }

    def _fused_q_prepare_and_store(
        self, x: Tensor, q_lora: Any, *step: Any, **options: Any
    ) -> tuple[Tensor, Tensor]:
        if isinstance(q_lora, Prepared):
            return q_lora.scored
        return super()._fused_q_prepare_and_store(x, q_lora, *step, **options)


@named_as_host
class ProjectedFusedIndexer(ProjectedIndexer, FusedIndexer):
    """The same for an indexer that SGLang does not fuse. Its other batches take `indexer`."""

    def _own_options(self) -> dict[str, Any]:
        form = self.mlafuse_form if self.wk.weight.itemsize == 1 else Activation(Quant.NONE)
        return {
            "key_proj": weights_of(self.wk, form),
            "weights_proj": self.weights_proj.weight,
            "hadamard": True,
        }

    def _aiter_fused_fp8_prepare_and_store(
        self, x: Tensor, q_lora: Any, *step: Any, **options: Any
    ) -> tuple[Tensor, Tensor]:
        if isinstance(q_lora, Prepared):
            return q_lora.scored
        return super()._aiter_fused_fp8_prepare_and_store(x, q_lora, *step, **options)


CLASSES = (SharingIndexer, FusedIndexer, ProjectedIndexer, ProjectedFusedIndexer)


def fuse_indexer(indexer: Any, fused: bool, edits: Edits) -> None:
    """Hook an indexer whose layer has a fused norm or, if `fused`, takes our op."""
    edits.set_class(indexer, FusedIndexer if fused else SharingIndexer)


def fuse_index_projections(indexer: Any, form: Activation, edits: Edits) -> None:
    """After `fuse_indexer`. `form` is `wq_b`'s input."""
    edits.set(indexer, mlafuse_form=form)
    joined = indexer.use_dsa_indexer_fusion
    edits.set_class(indexer, ProjectedIndexer if joined else ProjectedFusedIndexer)
