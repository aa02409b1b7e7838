"""The torch.library ops: each checks its arguments, allocates, and calls a back end.

They are defined through Library.impl, which costs far less a call than `custom_op`.
An output that was not asked for is an empty tensor.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mlafuse.formats import Activation, CacheLayout, Ownership, Quant
from mlafuse.ops import backends, calls, checks, quantiser, replay

LIBRARY = torch.library.Library("mlafuse", "FRAGMENT")


def shortcut(name: str, body: Callable[..., Any]) -> None:
    """Let calls of an op on ordinary tensors go straight to `body`, in compiled code too.

    The trip through the dispatcher and back into Python costs as much as the op itself. Whatever
    traces, by a tensor subclass or a mode, still takes it.
    """
    overload = getattr(torch.ops.mlafuse, name).default
    dispatch = overload._op

    def call(*arguments: Any, **keywords: Any) -> Any:
        if keywords or type(arguments[0]) is not Tensor or torch._C._len_torch_dispatch_stack():
            return dispatch(*arguments, **keywords)
        return body(*arguments)

    overload._op = call


def define(schema: str, body: Callable[..., Any]) -> None:
    """`body`'s first argument says whether to compute, or only to check and allocate."""
    name = LIBRARY.define(schema, tags=(torch.Tag.needs_exact_strides,))
    op = replay.replaying(partial(body, True), lambda device: backends.for_device(device))
    LIBRARY.impl(name, op, "CompositeExplicitAutograd")
    torch.library.register_fake(f"mlafuse::{name}", partial(body, False), lib=LIBRARY)
    shortcut(name, op)


def _norm_quant(
    real: bool,
    x: Tensor,
    weight: Tensor,
    eps: float,
    form_name: str,
    residual: Tensor | None,
    scale: Tensor | None,
    keep_normed: bool,
    fp8_dtype: torch.dtype,
    in_place: bool = False,
) -> tuple[Tensor, ...]:
    form = Activation.parse(form_name)
    checks.norm_quant(x, weight, eps, form, residual, scale, fp8_dtype)
    size, quantised, scales = x.shape, None, None
    if form.quant != Quant.NONE:
        quantised = quantiser.empty_values(form, x, fp8_dtype)
        if form.quant != Quant.FP8_STATIC:
            scales = quantiser.empty_scales(form, size[0], size[1], x.device)
    normed = x.new_empty(size) if keep_normed else None
    total = residual if in_place or residual is None else x.new_empty(size)
    if real and size[0]:
        form = form.for_tokens(size[0])
        rule = quantiser.for_activation(form, fp8_dtype)
        used = (scale, None) if scales is None else (scales, scale)
        call = calls.NormQuant(
            x, weight, eps, form, rule, residual, total, normed, quantised, *used
        )
        backends.for_device(x.device).norm_quant(call)
    outputs = (quantised, scales, normed) if in_place else (quantised, scales, normed, total)
    return tuple([x.new_empty(0) if each is None else each for each in outputs])


def store_of(
    cache: Tensor | None,
    slots: Tensor | None,
    layout_name: str,
    scale: Tensor | None,
    ue8m0: bool,
    fast_math: bool,
    ownership: Sequence[int],
) -> calls.Store | None:
    """The cache arguments of an op, as one value."""
    if cache is None:
        return None
    if slots is None:
        raise checks.mismatch("slots", "a tensor, since cache is given", None)
    layout = CacheLayout(layout_name)
    scale = scale if layout == CacheLayout.FP8 else None
    rule = quantiser.for_cache(layout, cache.dtype, ue8m0, fast_math)
    return calls.Store(cache, slots, layout, scale, rule, Ownership(*ownership))


def _run(real: bool, call: calls.RopeStore) -> None:
    checks.rope_store(call)
    if real and call.latent.shape[0]:
        backends.for_device(call.latent.device).rope_store(call)


def _store_kv(
    real: bool,
    cache: Tensor,
    slots: Tensor,
    latent: Tensor,
    rope: Tensor,
    layout: str,
    scale: Tensor | None,
    ue8m0: bool,
    fast_math: bool = False,
    ownership: Sequence[int] = (),
) -> None:
    store = store_of(cache, slots, layout, scale, ue8m0, fast_math, ownership)
    _run(real, calls.RopeStore(latent, rope, store))


def _rope_store(
    real: bool,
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
    fast_math: bool = False,
    ownership: Sequence[int] = (),
    round_latent: bool = True,
) -> None:
    store = store_of(cache, slots, layout, scale, ue8m0, fast_math, ownership)
    rotary = None if cos_sin is None else calls.Rotary(positions, cos_sin, neox)
    decode = None
    if decode_query is not None:
        if w_uk is None:
            raise checks.mismatch("w_uk", "a tensor, since decode_query is given", None)
        decode = calls.Decode(w_uk, decode_query, query_scale)
    outputs = latent_out, rope_out, round_latent
    _run(real, calls.RopeStore(latent, rope, store, weight, eps, rotary, query, decode, *outputs))


def _indexer(
    real: bool,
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
) -> tuple[Tensor, Tensor]:
    call = calls.Indexer(
        *(query, key, weights, norm_weight, norm_bias, eps, softmax_scale),
        rotary=calls.Rotary(positions, cos_sin, neox),
        hadamard=hadamard,
        quantiser=quantiser.for_indexer(fp8_dtype, ue8m0),
        cache=cache,
        slots=slots,
        selection=selection,
        query_out=query.new_empty(query.shape, dtype=fp8_dtype),
        weights_out=query.new_empty(query.shape[:2], dtype=torch.float32),
    )
    checks.indexer(call)
    if real and query.shape[0]:
        backends.for_device(query.device).indexer(call)
    return call.query_out, call.weights_out


def _concat_k(real: bool, nope: Tensor, rope: Tensor) -> Tensor:
    checks.concat_k(nope, rope)
    tokens, heads, width = nope.shape
    out = nope.new_empty(tokens, heads, width + rope.shape[1])
    if real and tokens:
        backends.for_device(nope.device).concat_k(nope, rope, out)
    return out


def _gather_kv(real: bool, cache: Tensor, table: Tensor, starts: Tensor, out: Tensor) -> None:
    call = calls.Gather(cache, table, starts, out)
    checks.gather_kv(call)
    if real and table.numel() and cache.numel():
        backends.for_device(cache.device).gather_kv(call)


_NORM = (
    "(Tensor x, Tensor weight, float eps, str form, {} residual, Tensor? scale, bool keep_normed,"
    " ScalarType fp8_dtype)"
)
# Both return the quantised values, their dynamic scales and the 16-bit norm. The first also
# returns x + residual; the second leaves that in `residual`.
define(f"norm_quant{_NORM.format('Tensor?')} -> (Tensor, Tensor, Tensor, Tensor)", _norm_quant)
define(
    f"add_norm_quant{_NORM.format('Tensor(a!)')} -> (Tensor, Tensor, Tensor)",
    partial(_norm_quant, in_place=True),
)
define(
    "store_kv(Tensor(a!) cache, Tensor slots, Tensor latent, Tensor rope, str layout,"
    " Tensor? scale, bool ue8m0, bool fast_math=False, int[] ownership=[]) -> ()",
    _store_kv,
)
define(
    "rope_store(Tensor(a!) query, Tensor latent, Tensor rope, Tensor? weight, float eps,"
    " Tensor positions, Tensor? cos_sin, bool neox, Tensor(b!)? cache, Tensor? slots, str layout,"
    " Tensor? scale, bool ue8m0, Tensor(c!)? latent_out, Tensor(d!)? rope_out, Tensor? w_uk,"
    " Tensor(e!)? decode_query, Tensor? query_scale, bool fast_math=False,"
    " int[] ownership=[], bool round_latent=True) -> ()",
    _rope_store,
)
define(
    "indexer(Tensor query, Tensor key, Tensor weights, Tensor norm_weight, Tensor norm_bias,"
    " float eps, float softmax_scale, Tensor positions, Tensor cos_sin, bool neox, bool hadamard,"
    " bool ue8m0, ScalarType fp8_dtype, Tensor(a!)? cache, Tensor? slots, Tensor(b!)? selection)"
    " -> (Tensor, Tensor)",
    _indexer,
)
define("concat_k(Tensor nope, Tensor rope) -> Tensor", _concat_k)
define("gather_kv(Tensor cache, Tensor table, Tensor starts, Tensor(a!) out) -> ()", _gather_kv)
