"""The `indexer` op."""

import torch
from torch import Tensor

from mlafuse.fusions.indexer import launch, reference
from mlafuse.fusions.indexer.call import Indexer, check_indexer
from mlafuse.runtime import arguments, quantiser
from mlafuse.runtime.arguments import fp8_dtype_of
from mlafuse.runtime.op import Op
from mlafuse.runtime.registry import Built, TorchOp
from mlafuse.runtime.rotary import Rotary

OP = Op(
    name="indexer",
    entry="indexer",
    reference=reference.indexer,
    launch=launch.indexer,
    triton="mlafuse.fusions.indexer.triton",
)


def indexer(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor,
    eps: float,
    *,
    softmax_scale: float,
    positions: Tensor,
    cos_sin: Tensor,
    neox: bool = True,
    hadamard: bool = False,
    ue8m0: bool = True,
    cache: Tensor | None = None,
    slots: Tensor | None = None,
    selection: Tensor | None = None,
    fp8_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Prepare sparse attention's scoring: returns the FP8 query and each head's float32 weight.

    `query` [tokens, heads, 128] and the LayerNorm of `key` [tokens, 128] get RoPE on their first 64
    values, optionally a Hadamard transform, and one FP8 scale a head. The key goes to `slots` of
    `cache` [blocks, block_size, 132], as in `store_kv`. `weights` [tokens, heads] is multiplied by
    the query's scales, `softmax_scale` and 1 / sqrt(heads). `selection` is filled with -1.
    """
    arguments.tensor("query", query)
    return _INDEXER(
        query=query,
        key=key,
        weights=weights,
        norm_weight=norm_weight,
        norm_bias=norm_bias,
        eps=eps,
        softmax_scale=softmax_scale,
        positions=positions,
        cos_sin=cos_sin,
        neox=neox,
        hadamard=hadamard,
        ue8m0=ue8m0,
        fp8_dtype=fp8_dtype_of(fp8_dtype, query.device),
        cache=cache,
        slots=slots,
        selection=selection,
    )


def _build(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor,
    eps: float,
    softmax_scale: float,
    positions: Tensor,
    cos_sin: Tensor,
    neox: bool,
    hadamard: bool,
    ue8m0: bool,
    fp8_dtype: torch.dtype,
    cache: Tensor | None,
    slots: Tensor | None,
    selection: Tensor | None,
) -> Built:
    call = Indexer(
        query=query,
        key=key,
        weights=weights,
        norm_weight=norm_weight,
        norm_bias=norm_bias,
        eps=eps,
        softmax_scale=softmax_scale,
        rotary=Rotary(positions, cos_sin, neox),
        hadamard=hadamard,
        quantiser=quantiser.for_indexer(fp8_dtype, ue8m0),
        key_ue8m0=ue8m0 and not hadamard,  # as in SGLang
        cache=cache,
        slots=slots,
        selection=selection,
        query_out=query.new_empty(query.shape, dtype=fp8_dtype),
        weights_out=query.new_empty(query.shape[:2], dtype=torch.float32),
    )
    check_indexer(call)
    return Built(call, size=query.shape[0], result=(call.query_out, call.weights_out))


_INDEXER = TorchOp(
    "indexer", op=OP, build=_build, mutates=["cache", "selection"], returns=tuple[Tensor, Tensor]
)
