"""`input_projections` and `window_query`: the prologue of DeepSeek-V4's attention."""

import torch
from torch import Tensor

from mlafuse.formats import Activation, Ownership, Quant, indexer
from mlafuse.formats.cache import V4_LATENT, V4_MAGNITUDE_FLOOR, V4_ROPE
from mlafuse.fusions.linear.call import Linear
from mlafuse.fusions.rope_store.call import RopeStore, Store, check_rope_store
from mlafuse.fusions.store_kv.op import v4_store
from mlafuse.fusions.window_projections import launch, reference
from mlafuse.fusions.window_projections.call import (
    IndexQuery,
    InputProjections,
    WindowQuery,
    weights_of,
)
from mlafuse.fusions.window_projections.limits import HEAD_WIDTH
from mlafuse.runtime import arguments, checks, quantiser
from mlafuse.runtime.op import Op
from mlafuse.runtime.registry import Built, TorchOp
from mlafuse.runtime.rotary import Rotary

INPUT_OP = Op(
    name="input_projections",
    entry="input_projections",
    reference=reference.input_projections,
    launch=launch.input_projections,
    triton=None,
)
OP = Op(
    name="window_query",
    entry="window_query",
    reference=reference.window_query,
    launch=launch.window_query,
    triton=None,
)

Projection = tuple[Tensor, Tensor | None, Activation | Quant | str]


def input_projections(
    x: Tensor,
    wqa_wkv: Projection,
    *,
    compressor: Tensor | None = None,
    index_compressor: Tensor | None = None,
    index_weights_proj: Tensor | None = None,
    settled: bool = False,
    overlap_next: bool = False,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """The normed `x` [tokens, hidden] through each of these weights [outputs, hidden].

    `wqa_wkv` is FP8 weights, a scale in float32 or UE8M0 for each 128 x 128 of them, and the format
    fp8-group128. The others have the dtype of `x`. The results come in the order of the weights,
    with None for those that are absent. The compressors' are float32, and the others like `x`.

    With `settled` the caller promises that no kernel which may still be running writes the
    weights. They are then read while that kernel ends. `overlap_next` lets the next kernel start
    early. Set it only before `window_query`.
    """
    arguments.tensor("x", x)
    arguments.projection("wqa_wkv", wqa_wkv)
    latents, scores, index_scores, index_weights = _INPUT_PROJECTIONS(
        x=x,
        weight=wqa_wkv[0],
        scale=wqa_wkv[1],
        form=str(wqa_wkv[2]),
        compressor=compressor,
        index_compressor=index_compressor,
        index_weights_proj=index_weights_proj,
        settled=settled,
        overlap_next=overlap_next,
    )
    return (
        latents,
        None if compressor is None else scores,
        None if index_compressor is None else index_scores,
        None if index_weights_proj is None else index_weights,
    )


def window_query(
    latents: Tensor,
    q_norm: Tensor,
    kv_norm: Tensor,
    eps: float,
    wq_b: Projection,
    *,
    positions: Tensor,
    cos_sin: Tensor,
    padded_heads: int = 0,
    cache: Tensor | None = None,
    slots: Tensor | None = None,
    index_wq_b: Projection | None = None,
    index_weights: Tensor | None = None,
    index_softmax_scale: float = indexer.WIDTH**-0.5,
    settled: bool = False,
    overlap_next: bool = False,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """From `latents` [tokens, q latent + 512] to the query, the key and the indexer's query.

    `q_norm` and `kv_norm` are the latents' RMSNorm weights. `eps` serves them and the heads' norm,
    which has no weight. RoPE turns interleaved pairs in a head's last 64 values, by the float32
    table `cos_sin`. The projections, and `settled`, are as in `input_projections`.

    The first result is the query [tokens, heads, 512], padded to `padded_heads` with zeros. The
    keys go to `slots` of `cache`, as `store_kv` writes fp8_ds_v4. With `index_wq_b` the other
    results are the indexer's FP8 query [tokens, index heads, 128] and its float32 head weights:
    `index_weights` times each head's scale and `index_softmax_scale`, over the root of the heads.

    `overlap_next` lets the next kernel start early. Set it only before one of mlafuse's.
    """
    arguments.tensor("latents", latents)
    arguments.projection("wq_b", wq_b)
    if index_wq_b is not None:
        arguments.projection("index_wq_b", index_wq_b)
    query, index_query, head_weights = _WINDOW_QUERY(
        latents=latents,
        q_norm=q_norm,
        kv_norm=kv_norm,
        eps=eps,
        weight=wq_b[0],
        scale=wq_b[1],
        form=str(wq_b[2]),
        positions=positions,
        cos_sin=cos_sin,
        padded_heads=padded_heads,
        cache=cache,
        slots=slots,
        index_weight=index_wq_b[0] if index_wq_b else None,
        index_scale=index_wq_b[1] if index_wq_b else None,
        index_form=str(index_wq_b[2]) if index_wq_b else "none",
        index_weights=index_weights,
        index_softmax_scale=index_softmax_scale,
        settled=settled,
        overlap_next=overlap_next,
    )
    return (query, index_query, head_weights) if index_wq_b else (query, None, None)


def _groups_of(name: str, weight: Tensor, width: int = 1) -> int:
    """How many outputs of `width` these weights make."""
    if weight.dim() != 2 or not weight.shape[0] or weight.shape[0] % width:
        rows = "outputs" if width == 1 else f"heads x {width}"
        raise checks.mismatch(name, f"shape [{rows}, inputs], not empty", list(weight.shape))
    return weight.shape[0] // width


def _side(name: str, weight: Tensor | None, *, x: Tensor, dtype: torch.dtype) -> Linear | None:
    if weight is None:
        return None
    rows = _groups_of(name, weight)
    checks.projection(name, weight, None, quant=Quant.NONE, x=x, rows=rows)
    return Linear(x, weight, None, Quant.NONE, out=x.new_empty(x.shape[0], rows, dtype=dtype))


def _build_inputs(
    x: Tensor,
    weight: Tensor,
    scale: Tensor | None,
    form: str,
    compressor: Tensor | None,
    index_compressor: Tensor | None,
    index_weights_proj: Tensor | None,
    settled: bool,
    overlap_next: bool,
) -> Built:
    checks.expect("x", x, ("tokens", "hidden"), checks.HALVES, x.device)
    rows = _groups_of("wqa_wkv", weight)
    weights = weights_of("wqa_wkv", weight, scale, form, x=x, rows=rows)
    projections = (
        weights.times(x, out=x.new_empty(x.shape[0], rows)),
        _side("compressor", compressor, x=x, dtype=torch.float32),
        _side("index_compressor", index_compressor, x=x, dtype=torch.float32),
        _side("index_weights_proj", index_weights_proj, x=x, dtype=x.dtype),
    )
    call = InputProjections(*projections, settled=settled, overlap_next=overlap_next)
    results = tuple(linear.out if linear else x.new_empty(0) for linear in projections)
    return Built(call, size=x.shape[0], result=results)


def _store_of(cache: Tensor | None, slots: Tensor | None, *, kv_latent: Tensor) -> Store | None:
    if cache is None:
        return None
    if slots is None:
        raise checks.mismatch("slots", "a tensor, since cache is given", None)
    store = v4_store(cache, slots, ue8m0=True, ownership=Ownership(), floor=V4_MAGNITUDE_FLOOR)
    check_rope_store(RopeStore(kv_latent[:, :V4_LATENT], kv_latent[:, V4_LATENT:], store))
    return store


def _index_of(
    projection: tuple[Tensor, Tensor | None, str],
    weights: Tensor | None,
    softmax_scale: float,
    *,
    q_latent: Tensor,
) -> IndexQuery:
    if weights is None:
        raise checks.mismatch("index_weights", "a tensor, since index_wq_b is given", None)
    size = q_latent.shape[0], _groups_of("index_wq_b", projection[0], indexer.WIDTH)
    checks.expect("index_weights", weights, size, (q_latent.dtype,), q_latent.device)
    if not abs(softmax_scale) <= checks.FLOAT32.max:
        raise checks.mismatch("index_softmax_scale", "a finite number", softmax_scale)
    return IndexQuery(
        wq_b=weights_of("index_wq_b", *projection, x=q_latent, rows=size[1] * indexer.WIDTH),
        weights=weights,
        quantiser=quantiser.for_indexer(torch.float8_e4m3fn, ue8m0=True),
        softmax_scale=softmax_scale,
        query_out=q_latent.new_empty(*size, indexer.WIDTH, dtype=torch.float8_e4m3fn),
        weights_out=q_latent.new_empty(size, dtype=torch.float32),
    )


def _build_query(
    latents: Tensor,
    q_norm: Tensor,
    kv_norm: Tensor,
    eps: float,
    weight: Tensor,
    scale: Tensor | None,
    form: str,
    positions: Tensor,
    cos_sin: Tensor,
    padded_heads: int,
    cache: Tensor | None,
    slots: Tensor | None,
    index_weight: Tensor | None,
    index_scale: Tensor | None,
    index_form: str,
    index_weights: Tensor | None,
    index_softmax_scale: float,
    settled: bool,
    overlap_next: bool,
) -> Built:
    device, dtype = latents.device, (latents.dtype,)
    checks.expect("latents", latents, ("tokens", "width"), checks.HALVES, device)
    checks.expect("q_norm", q_norm, ("q_latent",), dtype, device)
    checks.expect("kv_norm", kv_norm, (HEAD_WIDTH,), dtype, device)
    tokens, q_width = latents.shape[0], q_norm.shape[0]
    checks.expect("latents", latents, (tokens, q_width + HEAD_WIDTH), dtype, device)
    checks.epsilon("eps", eps)
    checks.expect("positions", positions, (tokens,), checks.INDEX_DTYPES, device, dense=False)
    checks.expect("cos_sin", cos_sin, ("positions", V4_ROPE), (torch.float32,), device)
    if not cos_sin.shape[0]:
        raise checks.mismatch("cos_sin", "one row or more", list(cos_sin.shape))
    heads, q_latent = _groups_of("wq_b", weight, HEAD_WIDTH), latents[:, :q_width]
    if padded_heads and padded_heads < heads:
        raise checks.mismatch("padded_heads", f"0, or at least the {heads} heads", padded_heads)
    index = None
    if index_weight is not None:
        projection = index_weight, index_scale, index_form
        index = _index_of(projection, index_weights, index_softmax_scale, q_latent=q_latent)
    elif index_weights is not None:
        raise checks.mismatch("index_wq_b", "a projection, since index_weights is given", None)
    call = WindowQuery(
        latents=latents,
        q_norm=q_norm,
        kv_norm=kv_norm,
        eps=eps,
        wq_b=weights_of("wq_b", weight, scale, form, x=q_latent, rows=heads * HEAD_WIDTH),
        rotary=Rotary(positions, cos_sin, neox=False),
        query=latents.new_empty(tokens, padded_heads or heads, HEAD_WIDTH),
        store=_store_of(cache, slots, kv_latent=latents[:, q_width:]),
        indexing=index,
        settled=settled,
        overlap_next=overlap_next,
    )
    if index:
        return Built(call, size=tokens, result=(call.query, index.query_out, index.weights_out))
    return Built(call, size=tokens, result=(call.query, latents.new_empty(0), latents.new_empty(0)))


_INPUT_PROJECTIONS = TorchOp(
    "input_projections",
    op=INPUT_OP,
    build=_build_inputs,
    returns=tuple[Tensor, Tensor, Tensor, Tensor],
)
_WINDOW_QUERY = TorchOp(
    "window_query",
    op=OP,
    build=_build_query,
    mutates=["cache"],
    returns=tuple[Tensor, Tensor, Tensor],
)
