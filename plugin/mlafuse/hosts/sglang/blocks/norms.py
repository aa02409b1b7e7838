"""Norm + quant. SGLang's quantised linear layers take a pair of values and scales."""

from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.layers.layernorm import RMSNorm
from torch import Tensor

from mlafuse import ops
from mlafuse.formats import Activation
from mlafuse.hosts.sglang.blocks import linears
from mlafuse.hosts.sglang.blocks.linears import Pair
from mlafuse.hosts.sglang.foreign import watched
from mlafuse.prove.edits import Edits

# Up to this many tokens, some layers multiply 16-bit input by FP8 weights, with no quantiser.
_WEIGHT_ONLY_TOKENS = 16


def norm_fault(norm: Any, which: str, dtype: torch.dtype) -> str | None:
    """Why a kernel of ours cannot stand in for this module. `which` names it."""
    plain = (
        type(norm) is RMSNorm
        and norm.has_weight
        and norm.weight.dtype == dtype
        and not (norm.cast_x_before_out_mul or norm.fp32_residual or norm.override_orig_dtype)
        and norm.variance_size_override is None
    )
    return watched(norm) if plain else f"the {which} norm is not a plain RMSNorm"


def pair_of(normed: Tensor) -> Pair | None:
    """The quantised form that travels with a shared norm's output."""
    return getattr(normed, "mlafuse_pair", None)


def with_pair(normed: Any, pair: Pair | None) -> Any:
    """`normed`, from which `pair_of` now gives `pair`."""
    normed.mlafuse_pair = pair
    return normed


def fuse_norm(
    norm: Any,
    form: Activation,
    takers: Sequence[Any],
    edits: Edits,
    shared: bool,
    shared_up_to: int,
) -> None:
    """Make `norm` emit `form` for the linear layers `takers`.

    If it is `shared` with other readers, it returns its 16-bit output with the pair attached.
    It does so too for batches of `shared_up_to` tokens, which `decode_prologue` may take.
    A fused all-reduce does the norm by itself, so takers may still get a bare tensor.
    """
    if "forward" in vars(norm):
        return
    name, host = str(form), norm.forward
    shared = shared or any(map(_has_weight_only_kernel, takers))

    def forward(x: Tensor, residual: Tensor | None = None, addition: Tensor | None = None) -> Any:
        if not x.shape[0]:  # SGLang's layer would pass an empty pair's values on as its output.
            return host(x, residual, addition)
        if residual is not None and addition is not None:
            residual = residual + addition
        scale = linears.given_scale(takers[0], form) if takers else None
        keeps = shared or x.shape[0] <= shared_up_to
        values, scales, *copy = ops.norm_quant(
            x, norm.weight, norm.variance_epsilon, name, residual, scale=scale, keep_normed=keeps
        )
        pair = linears.as_pair(form, values, scales)
        normed = with_pair(copy[0], pair) if keeps else pair
        return normed if residual is None else (normed, residual)

    for linear in takers:
        linears.invite(linear, form, edits)
        if shared or shared_up_to:
            edits.before_forward(linear, _take_the_pair)
    edits.set(norm, forward=forward)


def _has_weight_only_kernel(linear: Any) -> bool:
    return getattr(linear, "small_m_w8a16", False)


def _take_the_pair(linear: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    x, *others = arguments
    pair = pair_of(x)
    if pair is None or (_has_weight_only_kernel(linear) and len(x) <= _WEIGHT_ONLY_TOKENS):
        return arguments
    return pair, *others
