"""One call of `hyper_connection`, and the checks that hold for every back end."""

from typing import NamedTuple

import torch
from torch import Tensor

from mlafuse.formats import Activation, Quant
from mlafuse.runtime.checks import FLOAT32, HALVES, epsilon, expect, mismatch, writable

FP8 = torch.float8_e4m3fn
_FORMATS = (Quant.NONE, Quant.FP8_GROUP128)
_MAX_ITERATIONS = 1000


class State(NamedTuple):
    """What passes from one boundary to the next, beside the sublayer between them."""

    residual: Tensor  # [tokens, streams, hidden]
    post_mix: Tensor  # [tokens, streams, 1]: how much of the sublayer's output each stream gets
    res_mix: Tensor  # [tokens, from, to]: how much of each old stream goes to each new one


class Mixer(NamedTuple):
    """What makes the mixes. `fn` has rows for the pre mix, the post mix and the residual mix."""

    fn: Tensor
    scale: Tensor  # one for each mix
    base: Tensor  # one for each row of `fn`
    rms_eps: float
    eps: float
    post_multiplier: float
    iterations: int


class HyperConnection(NamedTuple):
    """`x` and `before` make `after`, whose streams are collapsed to `normed` and quantised."""

    x: Tensor
    before: State
    mixer: Mixer
    norm_weight: Tensor
    norm_eps: float
    form: Activation
    after: State
    normed: Tensor
    quantised: Tensor | None
    scales: Tensor | None
    settled: bool
    overlap_next: bool


def check_streams(x: Tensor, state: State, out: Tensor | None) -> None:
    """Vet the tensors that have a row for each token."""
    device, floats = x.device, (torch.float32,)
    expect("x", x, ("tokens", "hidden"), HALVES, device)
    tokens, hidden = x.shape
    expect("residual", state.residual, (tokens, "streams", hidden), (x.dtype,), device)
    streams = state.residual.shape[1]
    if not streams or not hidden:
        raise mismatch("residual", "streams that are not empty", list(state.residual.shape))
    size = (tokens, streams) if state.post_mix.dim() == 2 else (tokens, streams, 1)
    expect("post_mix", state.post_mix, size, floats, device)
    expect("res_mix", state.res_mix, (tokens, streams, streams), floats, device)
    if out is not None:
        expect("out", out, state.residual.shape, (x.dtype,), device)
        writable("out", out)


def check_mixer(mixer: Mixer, residual: Tensor) -> None:
    """Vet what makes the mixes of `residual`."""
    (_, streams, hidden), device, floats = residual.shape, residual.device, (torch.float32,)
    logits = streams * (streams + 2)
    expect("fn", mixer.fn, (logits, streams * hidden), floats, device)
    expect("hc_scale", mixer.scale, (3,), floats, device)
    expect("hc_base", mixer.base, (logits,), floats, device)
    epsilon("rms_eps", mixer.rms_eps)
    # It keeps every element of Sinkhorn's matrix from zero, and so bounds the divisors.
    if not FLOAT32.eps**2 <= mixer.eps <= 1:
        raise mismatch("hc_eps", f"a number from {FLOAT32.eps**2:.1e} to 1", mixer.eps)
    if not abs(mixer.post_multiplier) <= FLOAT32.max:
        expected = "a number that is finite in float32"
        raise mismatch("post_multiplier", expected, mixer.post_multiplier)
    if not 1 <= mixer.iterations <= _MAX_ITERATIONS:
        raise mismatch("sinkhorn_iterations", f"1 to {_MAX_ITERATIONS}", mixer.iterations)


def check_norm(x: Tensor, weight: Tensor, eps: float, form: Activation) -> None:
    """Vet the norm of rows like `x`, and its quantiser."""
    hidden, group = x.shape[1], form.quant.span or 1
    expect("norm_weight", weight, (hidden,), (x.dtype,), x.device)
    epsilon("norm_eps", eps)
    if form.quant not in _FORMATS:
        raise mismatch("format", " or ".join(_FORMATS), form.quant)
    if hidden % group:
        raise mismatch("x", f"a width that is a multiple of {group} for {form}", hidden)
