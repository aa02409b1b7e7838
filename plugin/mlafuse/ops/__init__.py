"""The fused ops. They trace under torch.compile, replay in CUDA graphs and accept zero tokens."""

from typing import Any

import torch
from torch import Tensor

from mlafuse.errors import unknown
from mlafuse.formats import Activation, CacheLayout, Ownership, Quant
from mlafuse.ops import library, prologue, registry  # noqa: F401  (they define torch.ops.mlafuse)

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
def _fp8_dtype(device: torch.device) -> torch.dtype:
    return getattr(torch, library.gpu_of(device).fp8_dtype)


def _layout_name(layout: CacheLayout | str) -> str:
    name = layout.value if isinstance(layout, CacheLayout) else layout
    if name not in _LAYOUTS:
        raise unknown("layout", name, _LAYOUTS)
    return name


def _as_scale(scale: Tensor | float | None, device: torch.device) -> Tensor | None:
    if isinstance(scale, float | int):
        return torch.full((1,), scale, dtype=torch.float32, device=device)
    return scale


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
    name = str(format)
    plain, scale = name == "none", _as_scale(scale, x.device)
    op = torch.ops.mlafuse.norm_quant if residual is None else torch.ops.mlafuse.add_norm_quant
    fp8_dtype = fp8_dtype or _fp8_dtype(x.device)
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
    name, scale = _layout_name(layout), _as_scale(scale, latent.device)
    torch.ops.mlafuse.store_kv.default(
        cache, slots, latent, rope, name, scale, ue8m0, fast_math, list(ownership)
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
    scale: Tensor | None = None,
    ue8m0: bool = True,
    fast_math: bool = False,
    ownership: Ownership = _EVERY_SLOT,
    latent_out: Tensor | None = None,
    rope_out: Tensor | None = None,
    w_uk: Tensor | None = None,
    decode_query: Tensor | None = None,
    query_scale: Tensor | None = None,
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
    torch.ops.mlafuse.rope_store.default(
        *(query, latent, rope, weight, eps),
        *(positions, cos_sin, neox),
        *(cache, slots, _layout_name(layout), scale, ue8m0),
        *(latent_out, rope_out),
        *(w_uk, decode_query, query_scale),
        *(fast_math, list(ownership)),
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
    scale: Tensor | None = None,
    ue8m0: bool = True,
    fast_math: bool = False,
    ownership: Ownership = _EVERY_SLOT,
    latent_out: Tensor | None = None,
    rope_out: Tensor | None = None,
    w_uk: Tensor,
    decode_query: Tensor,
    query_scale: Tensor | None = None,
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
    torch.ops.mlafuse.decode_prologue.default(
        *(x, residual, *(input_norm or (None, 0.0)), normed_out, *a_proj[:2], str(a_proj[2])),
        *(*q_norm, q_latent_out, *q_b_proj[:2], str(q_b_proj[2]), *kv_norm),
        *(positions, cos_sin, neox),
        *(cache, slots, _layout_name(layout), scale, ue8m0, fast_math, list(ownership)),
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
    return torch.ops.mlafuse.indexer.default(
        *(query, key, weights, norm_weight, norm_bias, eps, softmax_scale),
        *(positions, cos_sin, neox, hadamard),
        *(ue8m0, fp8_dtype or _fp8_dtype(query.device)),
        *(cache, slots, selection),
    )


def concat_k(nope: Tensor, rope: Tensor) -> Tensor:
    """Prefill's keys: `nope` [tokens, heads, width], with `rope` [tokens, rope] after each head."""
    return torch.ops.mlafuse.concat_k.default(nope, rope)


def gather_kv(cache: Tensor, table: Tensor, starts: Tensor, out: Tensor) -> None:
    """Widen the live rows of the FP8 `cache` [pages, page_size, row] into the same rows of `out`.

    `table` [requests, pages] lists each request's pages, and `starts` [requests + 1] holds the
    running sum of their lengths, from 0. Other rows of `out` keep their values, unless that sum
    reaches the number of slots: then every row is widened, which is less work.
    """
    torch.ops.mlafuse.gather_kv.default(cache, table, starts, out)
