"""`hyper_connection`: from one sublayer's output to the next one's normed input."""

from typing import NamedTuple

from torch import Tensor

from mlafuse.formats import Activation, Quant
from mlafuse.fusions.hyper import launch, reference
from mlafuse.fusions.hyper.call import (
    FP8,
    HyperConnection,
    Mixer,
    State,
    check_mixer,
    check_norm,
    check_streams,
)
from mlafuse.runtime import arguments, quantiser
from mlafuse.runtime.op import Op
from mlafuse.runtime.registry import Built, TorchOp

OP = Op(
    name="hyper_connection",
    entry="hyper_connection",
    reference=reference.hyper_connection,
    launch=launch.hyper_connection,
    triton=None,
)


class Boundary(NamedTuple):
    """The op's results. The first four are those of vLLM's boundary, in its order."""

    residual: Tensor
    post_mix: Tensor
    res_mix: Tensor
    normed: Tensor
    quantised: Tensor | None
    scales: Tensor | None


def hyper_connection(
    x: Tensor,
    residual: Tensor,
    post_mix: Tensor,
    res_mix: Tensor,
    *,
    fn: Tensor,
    hc_scale: Tensor,
    hc_base: Tensor,
    norm_weight: Tensor,
    rms_eps: float,
    hc_eps: float,
    norm_eps: float,
    sinkhorn_iterations: int,
    post_multiplier: float = 2.0,
    format: Activation | Quant | str = "none",
    out: Tensor | None = None,
    settled: bool = False,
    overlap_next: bool = False,
) -> Boundary:
    """Mix a sublayer's output `x` [tokens, hidden] into `residual` [tokens, streams, hidden].

    New stream j is `post_mix`[j] times `x`, plus `res_mix`[i, j] times each old stream i. The new
    streams, normed together with `rms_eps`, are projected by `fn`, and `hc_scale` and `hc_base`
    make logits of that. These give the next `post_mix` [tokens, streams, 1], the next `res_mix`
    and the pre mix, by which the streams are collapsed to one row for the RMSNorm. With a `format`
    of fp8-group128, that norm is also returned as `norm_quant` would quantise it.

    `out` receives the new residual. It may be `residual` itself, and overlaps no input otherwise.

    With `settled` the caller promises that no kernel which may still be running writes `fn`,
    `hc_scale`, `hc_base` or `norm_weight`. They are then read while that kernel ends.
    `overlap_next` lets the next kernel start early. Set it only before another op of mlafuse.
    """
    arguments.tensor("x", x)
    name = str(format)
    op = _HYPER_CONNECTION if out is None else _HYPER_CONNECTION_OUT
    made, next_post_mix, next_res_mix, normed, quantised, scales = op(
        x=x,
        residual=residual,
        post_mix=post_mix,
        res_mix=res_mix,
        fn=fn,
        hc_scale=hc_scale,
        hc_base=hc_base,
        norm_weight=norm_weight,
        rms_eps=rms_eps,
        hc_eps=hc_eps,
        norm_eps=norm_eps,
        sinkhorn_iterations=sinkhorn_iterations,
        post_multiplier=post_multiplier,
        form=name,
        out=out,
        settled=settled,
        overlap_next=overlap_next,
    )
    plain = name.partition(":")[0] == "none"
    return Boundary(
        residual=made if out is None else out,
        post_mix=next_post_mix,
        res_mix=next_res_mix,
        normed=normed,
        quantised=None if plain else quantised,
        scales=None if plain else scales,
    )


def _build(
    x: Tensor,
    residual: Tensor,
    post_mix: Tensor,
    res_mix: Tensor,
    fn: Tensor,
    hc_scale: Tensor,
    hc_base: Tensor,
    norm_weight: Tensor,
    rms_eps: float,
    hc_eps: float,
    norm_eps: float,
    sinkhorn_iterations: int,
    post_multiplier: float,
    form: str,
    out: Tensor | None,
    settled: bool,
    overlap_next: bool,
) -> Built:
    activation, before = Activation.parse(form), State(residual, post_mix, res_mix)
    mixer = Mixer(
        fn=fn,
        scale=hc_scale,
        base=hc_base,
        rms_eps=rms_eps,
        eps=hc_eps,
        post_multiplier=post_multiplier,
        iterations=sinkhorn_iterations,
    )
    check_streams(x, before, out)
    check_mixer(mixer, residual)
    check_norm(x, norm_weight, norm_eps, activation)
    (tokens, streams, hidden), quantised, scales = residual.shape, None, None
    if activation.quant != Quant.NONE:
        quantised = quantiser.empty_values(activation, x, FP8)
        scales = quantiser.empty_scales(activation, tokens, hidden, x.device)
    if isinstance(tokens, int):  # A traced graph serves every batch, and launches nothing.
        activation = activation.for_tokens(tokens)
    after = State(
        residual=x.new_empty(residual.shape) if out is None else out,
        post_mix=res_mix.new_empty(tokens, streams, 1),
        res_mix=res_mix.new_empty(res_mix.shape),
    )
    call = HyperConnection(
        x=x,
        before=before,
        mixer=mixer,
        norm_weight=norm_weight,
        norm_eps=norm_eps,
        form=activation,
        after=after,
        normed=x.new_empty(x.shape),
        quantised=quantised,
        scales=scales,
        settled=settled,
        overlap_next=overlap_next,
    )
    made = after.residual if out is None else None
    outputs = made, after.post_mix, after.res_mix, call.normed, quantised, scales
    result = tuple(x.new_empty(0) if output is None else output for output in outputs)
    return Built(call, size=tokens, result=result)


# Both return the fields of a Boundary. The second leaves the new residual in `out` instead.
_RESULTS = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]
_HYPER_CONNECTION = TorchOp("hyper_connection", op=OP, build=_build, returns=_RESULTS)
_HYPER_CONNECTION_OUT = TorchOp(
    "hyper_connection_out", op=OP, build=_build, mutates=["out"], returns=_RESULTS
)
