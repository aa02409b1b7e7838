"""The fused ops. They trace under torch.compile, replay in CUDA graphs and accept zero tokens."""

from typing import Any

import torch
from torch import Tensor

from mlafuse.errors import unknown
from mlafuse.formats import Activation, CacheLayout, Ownership, Quant
from mlafuse.ops import arguments, library, prologue, registry  # noqa: F401  (they define the ops)
from mlafuse.ops.checks import mismatch

__all__ = [
    "concat_k",
    "decode_prologue",
    "gather_kv",
    "indexer",
    "norm_quant",
    "rope_store",
    "store_kv",
]

_LAYOUTS = tuple(layout.value for layout in CacheLayout)
_EVERY_SLOT = Ownership()


@torch.compiler.assume_constant_result
def _own_fp8_dtype(device: torch.device) -> torch.dtype:
    return getattr(torch, library.gpu_of(device).fp8_dtype)


def _fp8_dtype(given: torch.dtype | None, device: torch.device) -> torch.dtype:
    if given is None:
        return _own_fp8_dtype(device)
    if not isinstance(given, torch.dtype):
        raise mismatch("fp8_dtype", "a torch.dtype or None", type(given).__name__)
    return given


def _layout_name(layout: CacheLayout | str) -> str:
    name = layout.value if isinstance(layout, CacheLayout) else layout
    if name not in _LAYOUTS:
        raise unknown("layout", name, _LAYOUTS)
    return name


def norm_quant(
    x: Tensor,
    weight: Tensor,
    eps: float,
    format: Activation | Quant | str,
    residual: Tensor | None = None,
    *,
    scale: Tensor | float | None = None,
    keep_normed: bool = False,
    fp8_dtype: torch.dtype | None = None,
) -> tuple[Any, ...]:
    """RMSNorm of `x` [tokens, width], quantised: returns the values and their scales.

    A `residual` is added first, and receives the sum. `scale` is for, and is returned by,
    fp8-static. For nvfp4 it is the global scale, which multiplies the blocks' scales; the default
    is 1. `keep_normed` appends the 16-bit norm. The format none returns that norm and None.
    `fp8_dtype` defaults to the GPU's own; the microscaling formats disregard it.
    """
    arguments.tensors(x=x, weight=weight)
    arguments.optional_tensors(residual=residual)
    arguments.number("eps", eps)
    arguments.flags(keep_normed=keep_normed)
    name, scale = str(format), arguments.scale("scale", scale, x.device)
    plain = name == "none" or name.startswith("none:")
    op = torch.ops.mlafuse.norm_quant if residual is None else torch.ops.mlafuse.add_norm_quant
    fp8_dtype = _fp8_dtype(fp8_dtype, x.device)
    values, scales, normed, *_ = op.default(
        x, weight, eps, name, residual, scale, keep_normed or plain, fp8_dtype
    )
    result = (
        (normed, None) if plain else (values, scale if name.startswith("fp8-static") else scales)
    )
    return (*result, normed) if keep_normed else result


def store_kv(
    cache: Tensor,
    slots: Tensor,
    latent: Tensor,
    rope: Tensor,
    layout: CacheLayout | str,
    scale: Tensor | float | None = None,
    *,
    ue8m0: bool = True,
    fast_math: bool = False,
    ownership: Ownership = _EVERY_SLOT,
) -> None:
    """Write token i's `latent` and `rope` to slot `slots[i]` of `cache` [blocks, block_size, row].

    Slots outside the cache are skipped, as are rows past the end of `slots`. Only the fp8 layout
    divides by `scale`. With `ue8m0`, fp8_ds_mla's scales are powers of two; with `fast_math` they
    are computed as SGLang does. Slots that `ownership` does not give this cache are skipped too.
    """
    arguments.tensors(cache=cache, slots=slots, latent=latent, rope=rope)
    arguments.flags(ue8m0=ue8m0, fast_math=fast_math)
    name, scale = _layout_name(layout), arguments.scale("scale", scale, latent.device)
    torch.ops.mlafuse.store_kv.default(
        cache, slots, latent, rope, name, scale, ue8m0, fast_math, arguments.ownership(ownership)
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
    ownership: Ownership = _EVERY_SLOT,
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
    arguments.tensors(query=query, latent=latent, rope=rope, positions=positions)
    arguments.optional_tensors(
        weight=weight,
        cos_sin=cos_sin,
        cache=cache,
        slots=slots,
        latent_out=latent_out,
        rope_out=rope_out,
        w_uk=w_uk,
        decode_query=decode_query,
    )
    arguments.number("eps", eps)
    arguments.flags(neox=neox, ue8m0=ue8m0, fast_math=fast_math, round_latent=round_latent)
    scale = arguments.scale("scale", scale, latent.device)
    query_scale = arguments.scale("query_scale", query_scale, latent.device)
    torch.ops.mlafuse.rope_store.default(
        *(query, latent, rope, weight, eps),
        *(positions, cos_sin, neox),
        *(cache, slots, _layout_name(layout), scale, ue8m0),
        *(latent_out, rope_out),
        *(w_uk, decode_query, query_scale),
        *(fast_math, arguments.ownership(ownership)),
        round_latent,
    )


def decode_prologue(
    x: Tensor,
    a_proj: tuple[Tensor, Tensor | None, Activation | Quant | str],
    q_norm: tuple[Tensor, float],
    q_b_proj: tuple[Tensor, Tensor | None, Activation | Quant | str],
    kv_norm: tuple[Tensor, float],
    *,
    input_norm: tuple[Tensor, float] | None = None,
    residual: Tensor | None = None,
    positions: Tensor,
    cos_sin: Tensor | None,
    neox: bool = False,
    cache: Tensor | None = None,
    slots: Tensor | None = None,
    layout: CacheLayout | str = CacheLayout.PLAIN,
    scale: Tensor | float | None = None,
    ue8m0: bool = True,
    fast_math: bool = False,
    ownership: Ownership = _EVERY_SLOT,
    latent_out: Tensor | None = None,
    rope_out: Tensor | None = None,
    w_uk: Tensor,
    decode_query: Tensor,
    query_scale: Tensor | float | None = None,
    round_latent: bool = True,
    normed_out: Tensor | None = None,
    q_latent_out: Tensor | None = None,
) -> None:
    """A small decode batch from `x` [tokens, hidden] to attention, projections included.

    A norm is its weight and epsilon. Without `input_norm`, `x` is normed already; with it, a
    `residual` is added first, and receives the sum. A projection is its weight [outputs, inputs],
    the weight's scales, and the format of its input: fp8-group128 with a scale for each 128 x 128
    weights, fp8-token with one for each output, or none with None. `a_proj` makes the q latent,
    the kv latent and the RoPE key. `normed_out` and `q_latent_out` receive the first two norms.
    The rest is as in `rope_store`, except that tokens past `decode_query` get no query.
    """
    arguments.tensors(x=x, positions=positions, w_uk=w_uk, decode_query=decode_query)
    arguments.optional_tensors(
        residual=residual,
        cos_sin=cos_sin,
        cache=cache,
        slots=slots,
        latent_out=latent_out,
        rope_out=rope_out,
        normed_out=normed_out,
        q_latent_out=q_latent_out,
    )
    arguments.projection("a_proj", a_proj)
    arguments.projection("q_b_proj", q_b_proj)
    arguments.norm("q_norm", q_norm)
    arguments.norm("kv_norm", kv_norm)
    if input_norm is not None:
        arguments.norm("input_norm", input_norm)
    arguments.flags(neox=neox, ue8m0=ue8m0, fast_math=fast_math, round_latent=round_latent)
    scale = arguments.scale("scale", scale, x.device)
    query_scale = arguments.scale("query_scale", query_scale, x.device)
    torch.ops.mlafuse.decode_prologue.default(
        *(x, residual, *(input_norm or (None, 0.0)), normed_out, *a_proj[:2], str(a_proj[2])),
        *(*q_norm, q_latent_out, *q_b_proj[:2], str(q_b_proj[2]), *kv_norm),
        *(positions, cos_sin, neox),
        *(cache, slots, _layout_name(layout), scale, ue8m0),
        *(fast_math, arguments.ownership(ownership)),
        *(latent_out, rope_out, round_latent),
        *(w_uk, decode_query, query_scale),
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
    arguments.tensors(query=query, key=key, weights=weights, positions=positions, cos_sin=cos_sin)
    arguments.tensors(norm_weight=norm_weight, norm_bias=norm_bias)
    arguments.optional_tensors(cache=cache, slots=slots, selection=selection)
    arguments.number("eps", eps)
    arguments.number("softmax_scale", softmax_scale)
    arguments.flags(neox=neox, hadamard=hadamard, ue8m0=ue8m0)
    return torch.ops.mlafuse.indexer.default(
        *(query, key, weights, norm_weight, norm_bias, eps, softmax_scale),
        *(positions, cos_sin, neox, hadamard),
        *(ue8m0, _fp8_dtype(fp8_dtype, query.device)),
        *(cache, slots, selection),
    )


def concat_k(nope: Tensor, rope: Tensor) -> Tensor:
    """Prefill's keys: `nope` [tokens, heads, width], with `rope` [tokens, rope] after each head."""
    arguments.tensors(nope=nope, rope=rope)
    return torch.ops.mlafuse.concat_k.default(nope, rope)


def gather_kv(cache: Tensor, table: Tensor, starts: Tensor, out: Tensor) -> None:
    """Widen the live rows of the FP8 `cache` [pages, page_size, row] into the same rows of `out`.

    `table` [requests, pages] lists each request's pages, and `starts` [requests + 1] holds the
    running sum of their lengths, from 0. Other rows of `out` keep their values, unless that sum
    reaches the number of slots: then every row is widened, which is less work.
    """
    arguments.tensors(cache=cache, table=table, starts=starts, out=out)
    torch.ops.mlafuse.gather_kv.default(cache, table, starts, out)
