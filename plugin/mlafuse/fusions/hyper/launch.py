"""`hyper_connection` on the native back end."""

from typing import NamedTuple

from torch import Tensor

from mlafuse.formats import ScaleLayout
from mlafuse.fusions.hyper import limits
from mlafuse.fusions.hyper.call import FP8, HyperConnection
from mlafuse.runtime import library
from mlafuse.runtime.checks import name_of
from mlafuse.runtime.layout import Pointer
from mlafuse.runtime.op import Launch, Target
from mlafuse.runtime.quantiser import for_activation
from mlafuse.runtime.structs import QuantiserParams, View, aligned, quantiser, require, view


class Params(NamedTuple):
    """csrc's HyperConnection."""

    x: View
    residual: View
    post_mix: View
    res_mix: View
    fn: View
    next_residual: View
    next_post_mix: View
    next_res_mix: View
    normed: View
    quantised: View
    scales: View
    scale: Pointer
    base: Pointer
    norm_weight: Pointer
    quantiser: QuantiserParams
    rms_epsilon: float
    mix_epsilon: float
    norm_epsilon: float
    post_multiplier: float
    iterations: int
    tokens: int
    hidden: int
    in_float: bool
    packed_scales: bool
    settled: bool
    overlap_next: bool
    tile_tokens: int = 0


def _post_mix(mix: Tensor) -> View:
    """A token's values are one row, whether or not the tensor has a last dimension of 1."""
    aligned("post_mix", mix[..., 0] if mix.dim() == 3 else mix)
    return View(mix, outer=mix.stride(0))


def hyper_connection(call: HyperConnection, target: Target) -> Launch:
    """Vet what only kernels care about, and fill their parameters."""
    x, before, after, mixer, scales = call.x, call.before, call.after, call.mixer, call.scales
    tokens, streams, hidden = before.residual.shape
    architecture = library.architecture_of(x.device, emulated=limits.ARCHITECTURE)
    facts = {"architecture": architecture, "dtype": name_of(x.dtype)}
    require(limits.refusal(**facts, streams=streams, hidden=hidden))
    quantises = scales is not None
    params = Params(
        x=view("x", x),
        residual=view("residual", before.residual),
        post_mix=_post_mix(before.post_mix),
        res_mix=view("res_mix", before.res_mix),
        fn=view("fn", mixer.fn),
        next_residual=view("out", after.residual),
        next_post_mix=_post_mix(after.post_mix),
        next_res_mix=view("res_mix", after.res_mix),
        normed=view("normed", call.normed),
        quantised=view("quantised", call.quantised),
        scales=View() if scales is None else View(scales, scales.stride(0), scales.stride(1)),
        scale=mixer.scale,
        base=mixer.base,
        norm_weight=aligned("norm_weight", call.norm_weight),
        quantiser=quantiser(for_activation(call.form, FP8)) if quantises else QuantiserParams(),
        rms_epsilon=mixer.rms_eps,
        mix_epsilon=mixer.eps,
        norm_epsilon=call.norm_eps,
        post_multiplier=mixer.post_multiplier,
        iterations=mixer.iterations,
        tokens=tokens,
        hidden=hidden,
        in_float=tokens <= limits.FLOAT_TOKENS,
        packed_scales=call.form.layout == ScaleLayout.PACKED,
        settled=call.settled,
        overlap_next=call.overlap_next,
    )
    return Launch(params)
