"""The `rope_store` op."""

from collections.abc import Sequence

from torch import Tensor

from mlafuse.formats import CacheLayout, Ownership
from mlafuse.fusions.rope_store import launch, reference
from mlafuse.fusions.rope_store.call import Decode, RopeStore, check_rope_store, store_of
from mlafuse.runtime import arguments, checks
from mlafuse.runtime.arguments import EVERY_SLOT, layout_name
from mlafuse.runtime.op import Op
from mlafuse.runtime.registry import Built, TorchOp
from mlafuse.runtime.rotary import Rotary

OP = Op(
    name="rope_store",
    entry="rope_store",
    reference=reference.rope_store,
    launch=launch.rope_store,
    triton="mlafuse.fusions.rope_store.triton",
)


def rope_store(
    query: Tensor,
    latent: Tensor,
    rope: Tensor,
    weight: Tensor | None,
    eps: float,
    *,
    positions: Tensor,
    cos_sin: Tensor | None,
    neox: bool = False,
    cache: Tensor | None = None,
    slots: Tensor | None = None,
    layout: CacheLayout | str = CacheLayout.PLAIN,
    scale: Tensor | float | None = None,
    ue8m0: bool = True,
    fast_math: bool = False,
    ownership: Ownership = EVERY_SLOT,
    latent_out: Tensor | None = None,
    rope_out: Tensor | None = None,
    w_uk: Tensor | None = None,
    decode_query: Tensor | None = None,
    query_scale: Tensor | float | None = None,
    round_latent: bool = True,
) -> None:
    """Norm `latent`, rotate `rope` and `query` [tokens, heads, nope + rope], and store the keys.

    Without `cos_sin` nothing is rotated; without `cache` nothing is stored. `latent_out` and
    `rope_out` receive the 16-bit keys. `decode_query` [decodes, heads, latent + rope] receives the
    leading tokens' query, its first part multiplied by `w_uk` [heads, nope, latent], and divided by
    `query_scale` if it is FP8. The other tokens' query is rotated in place. Without `round_latent`,
    an FP8 cache quantises the float32 norm instead of the 16-bit one. Without `weight`, `latent`
    is taken as normed already.
    """
    arguments.tensor("latent", latent)
    _ROPE_STORE(
        query=query,
        latent=latent,
        rope=rope,
        weight=weight,
        eps=eps,
        positions=positions,
        cos_sin=cos_sin,
        neox=neox,
        cache=cache,
        slots=slots,
        layout=layout_name(layout),
        scale=arguments.scale("scale", scale, latent.device),
        ue8m0=ue8m0,
        latent_out=latent_out,
        rope_out=rope_out,
        w_uk=w_uk,
        decode_query=decode_query,
        query_scale=arguments.scale("query_scale", query_scale, latent.device),
        fast_math=fast_math,
        ownership=arguments.ownership(ownership),
        round_latent=round_latent,
    )


def _build(
    query: Tensor,
    latent: Tensor,
    rope: Tensor,
    weight: Tensor | None,
    eps: float,
    positions: Tensor,
    cos_sin: Tensor | None,
    neox: bool,
    cache: Tensor | None,
    slots: Tensor | None,
    layout: str,
    scale: Tensor | None,
    ue8m0: bool,
    latent_out: Tensor | None,
    rope_out: Tensor | None,
    w_uk: Tensor | None,
    decode_query: Tensor | None,
    query_scale: Tensor | None,
    fast_math: bool,
    ownership: Sequence[int],
    round_latent: bool,
) -> Built:
    store = store_of(cache, slots, layout, scale, ue8m0, fast_math, ownership)
    rotary = None if cos_sin is None else Rotary(positions, cos_sin, neox)
    decode = None
    if decode_query is not None:
        if w_uk is None:
            raise checks.mismatch("w_uk", "a tensor, since decode_query is given", None)
        decode = Decode(w_uk, decode_query, query_scale)
    call = RopeStore(
        latent=latent,
        rope=rope,
        store=store,
        weight=weight,
        eps=eps,
        rotary=rotary,
        query=query,
        decode=decode,
        latent_out=latent_out,
        rope_out=rope_out,
        round_latent=round_latent,
    )
    check_rope_store(call)
    return Built(call, size=latent.shape[0])


_ROPE_STORE = TorchOp(
    "rope_store",
    op=OP,
    build=_build,
    mutates=["query", "cache", "latent_out", "rope_out", "decode_query"],
)
