"""`decode_attention`: from a decode batch's absorbed query to the input of o_proj."""

from torch import Tensor

from mlafuse.formats import CacheLayout
from mlafuse.fusions.attention import launch, reference
from mlafuse.fusions.attention.call import Attention, Context, check
from mlafuse.runtime import arguments, checks
from mlafuse.runtime.op import Op
from mlafuse.runtime.registry import Built, TorchOp

OP = Op(
    name="decode_attention",
    entry="decode_attention",
    reference=reference.decode_attention,
    launch=launch.decode_attention,
    triton=None,
)


def decode_attention(
    query: Tensor,
    cache: Tensor,
    context: Context,
    *,
    layout: CacheLayout | str = CacheLayout.PLAIN,
    scale: Tensor | float | None = None,
    softmax_scale: float,
    w_uv: Tensor,
    out: Tensor,
    settled: bool = False,
    overlap_next: bool = False,
) -> None:
    """`query` [tokens, heads, latent + rope] attends to its `context` in `cache`.

    `cache` is [blocks, block_size, row], and `scale` multiplies all of the fp8 layout. Each head's
    result times `w_uv` [heads, latent, value] goes to `out` [tokens, heads, value]. A row outside
    the table or the cache is left out, and a token with no rows gives zeros.

    With `settled` the caller promises that no kernel which may still be running writes anything
    but the query, the cache and the selection. The rest is then read while that kernel ends.
    `overlap_next` lets the next kernel start early. Set it only before `linear`.
    """
    arguments.tensor("query", query)
    if not isinstance(context, Context):
        raise checks.mismatch("context", "a Context", type(context).__name__)
    _DECODE_ATTENTION(
        query=query,
        cache=cache,
        layout=arguments.layout_name(layout),
        scale=arguments.scale("scale", scale, query.device),
        table=context.table,
        lengths=context.lengths,
        starts=context.starts,
        selection=context.selection,
        owners=context.owners,
        softmax_scale=softmax_scale,
        w_uv=w_uv,
        out=out,
        settled=settled,
        overlap_next=overlap_next,
    )


def _build(
    query: Tensor,
    cache: Tensor,
    layout: str,
    scale: Tensor | None,
    table: Tensor | None,
    lengths: Tensor | None,
    starts: Tensor | None,
    selection: Tensor | None,
    owners: Tensor | None,
    softmax_scale: float,
    w_uv: Tensor,
    out: Tensor,
    settled: bool,
    overlap_next: bool,
) -> Built:
    call = Attention(
        query=query,
        cache=cache,
        layout=CacheLayout(layout),
        scale=scale if layout == CacheLayout.FP8 else None,
        context=Context(table, lengths, starts=starts, selection=selection, owners=owners),
        softmax_scale=softmax_scale,
        w_uv=w_uv,
        out=out,
        settled=settled,
        overlap_next=overlap_next,
    )
    check(call)
    return Built(call, size=query.shape[0])


_DECODE_ATTENTION = TorchOp("decode_attention", op=OP, build=_build, mutates=["out"])
