"""The hook for `hyper_connection`, and with it for DeepSeek-V4's `input_norm_quant`.

The decoder layer calls vLLM's boundary as a function of its module, so that name is replaced. Each
boundary is known by its projection's weights, and one without our mark stays the host's.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from mlafuse import ops
from mlafuse.formats import Activation, Quant, mxfp4
from mlafuse.fusions import Fusion
from mlafuse.fusions.hyper.limits import HOOK_TOKENS
from mlafuse.fusions.window_projections import limits as projection_limits
from mlafuse.hosts.vllm.blocks import norms
from mlafuse.plan import LayerPlan
from mlafuse.prove.edits import Edits

# Whether each of vLLM's functions may overwrite the residual.
_BOUNDARIES = {
    "mhc_fused_post_pre_tilelang": False,
    "mhc_fused_post_pre_tilelang_reuse_residual": True,
}
_PLAIN = Activation(Quant.NONE)


class _Reader(NamedTuple):
    """What follows a boundary: our kernel up to `fused_tokens`, and above that a GEMM of `form`."""

    fused_tokens: int
    form: Activation = _PLAIN


def _boundary(host: Callable[..., Any], in_place: bool, *inputs: Any, **options: Any) -> Any:
    x, residual, post_mix, res_mix, fn, scale, base, rms_eps, hc_eps, _, alpha, iterations = inputs
    reader = getattr(fn, "mlafuse_reader", None)
    if reader is None or len(x) > HOOK_TOKENS:
        return host(*inputs, **options)
    is_ours = len(x) <= reader.fused_tokens
    made = ops.hyper_connection(
        x,
        residual,
        post_mix,
        res_mix,
        fn=fn,
        hc_scale=scale,
        hc_base=base,
        norm_weight=options["norm_weight"],
        rms_eps=rms_eps,
        hc_eps=hc_eps,
        norm_eps=options["norm_eps"],
        sinkhorn_iterations=iterations,
        post_multiplier=alpha,
        format=_PLAIN if is_ours else reader.form,
        out=residual if in_place else None,
        settled=True,
        overlap_next=is_ours,
    )
    if made.quantised is not None:  # A step that makes a new tensor drops these.
        made.normed.mlafuse_pair = made.quantised, made.scales  # type: ignore[attr-defined]
    return made[:4]


def _latents(attention: Any, key: Any, x: Tensor) -> Tensor:
    if pair := getattr(x, "mlafuse_pair", None):
        x = norms.Normed(*pair, x.dtype, x.shape, key)
    return type(attention)._fused_wqa_wkv_gemm(attention, x)


def fuse_boundaries(decoder: Any, plan: LayerPlan, edits: Edits) -> None:
    """Hook the boundaries before a layer's attention and before its experts."""
    module, attention = sys.modules[type(decoder).__module__], decoder.attn
    for name, in_place in _BOUNDARIES.items():
        if getattr(host := getattr(module, name), "func", None) is not _boundary:
            edits.set(module, **{name: partial(_boundary, host, in_place)})
    form = plan.fusions[Fusion.INPUT_NORM_QUANT].emits
    if form:
        key = norms.invite(attention.fused_wqa_wkv, form, edits)
        edits.set(attention, _fused_wqa_wkv_gemm=partial(_latents, attention, key))
    projected = projection_limits.MAX_TOKENS if plan.has(Fusion.WINDOW_PROJECTIONS) else 0
    routed = mxfp4.MAX_TOKENS if plan.has(Fusion.MXFP4_MOE_BLOCK) else 0
    edits.set(decoder.hc_attn_fn, mlafuse_reader=_Reader(projected, form or _PLAIN))
    edits.set(decoder.hc_ffn_fn, mlafuse_reader=_Reader(routed))
