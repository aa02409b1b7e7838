"""`sparse_attention`: many tokens with few heads attend to their selected rows."""

from torch import Tensor

from mlafuse.formats import CacheLayout
from mlafuse.fusions.attention.call import Context
from mlafuse.fusions.prefill import launch, reference
from mlafuse.fusions.prefill.call import SparseAttention, check
from mlafuse.runtime import arguments
from mlafuse.runtime.op import Op
from mlafuse.runtime.registry import Built, TorchOp

OP = Op(
    name="sparse_attention",
    entry="sparse_attention",
    reference=reference.sparse_attention,
    launch=launch.sparse_attention,
    triton=None,
)


def sparse_attention(
    absorbed: Tensor,
    rotated: Tensor,
    cache: Tensor,
    *,
    selection: Tensor,
    starts: Tensor,
    table: Tensor | None = None,
    lengths: Tensor | None = None,
    layout: CacheLayout | str = CacheLayout.PLAIN,
    softmax_scale: float,
) -> Tensor:
    """Return the latents [tokens, heads, latent] that a query's two parts attend to in `cache`.

    `absorbed` is [tokens, heads, latent], `rotated` [tokens, heads, rope] and `cache` [blocks,
    block_size, row]. The others hold int32. `starts` [requests + 1] has each request's first token,
    from 0 on. `selection` [tokens, width] has slots, or with a `table` [requests, pages] positions
    in the token's request. With `lengths` [tokens], only that many leading entries count.

    An entry that is negative, or outside the table or the cache, is left out. A token with no rows,
    or past the last request, gives zeros. NaN in a selected row may reach the seven tokens of the
    same request on either side of one that selects it.
    """
    arguments.tensor("absorbed", absorbed)
    return _SPARSE_ATTENTION(
        absorbed=absorbed,
        rotated=rotated,
        cache=cache,
        selection=selection,
        starts=starts,
        table=table,
        lengths=lengths,
        layout=arguments.layout_name(layout),
        softmax_scale=softmax_scale,
    )


def _build(
    absorbed: Tensor,
    rotated: Tensor,
    cache: Tensor,
    selection: Tensor,
    starts: Tensor,
    table: Tensor | None,
    lengths: Tensor | None,
    layout: str,
    softmax_scale: float,
) -> Built:
    call = SparseAttention(
        absorbed=absorbed,
        rotated=rotated,
        cache=cache,
        layout=CacheLayout(layout),
        context=Context(table, lengths, starts=starts, selection=selection),
        softmax_scale=softmax_scale,
        out=absorbed.new_empty(absorbed.shape),
    )
    check(call)
    return Built(call, size=absorbed.shape[0], result=call.out)


_SPARSE_ATTENTION = TorchOp("sparse_attention", op=OP, build=_build, returns=Tensor)
