"""How `hyper_connection` is tried, so that every kernel behind it runs."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from mlafuse.formats import Activation, Quant, ScaleLayout
from mlafuse.fusions.hyper import limits
from mlafuse.fusions.hyper.op import OP, hyper_connection
from mlafuse.fusions.hyper.spec import HYPER_CONNECTION
from mlafuse.hardware import Gpu
from mlafuse.plan import LayerPlan, Plan
from mlafuse.runtime.readback import dequantise
from mlafuse.runtime.scratch import Scratch
from mlafuse.runtime.trial import Trial

_ITERATIONS = 20  # of DeepSeek-V4
_PLAIN = Activation(Quant.NONE)
_FORMS = (
    _PLAIN,
    Activation(Quant.FP8_GROUP128, ScaleLayout.TMA),
    Activation(Quant.FP8_GROUP128, ScaleLayout.PACKED, ue8m0=True),
)
# Tiles of several tokens in float32. Then enough for every cluster to take three rounds.
_FULL_BATCHES = (limits.FLOAT_TOKENS - 1, 389)


def _random_floats(scratch: Scratch, *size: int, spread: float = 1.0) -> Tensor:
    """Scratch draws in 16 bits, so a second draw fills the lower bits."""
    coarse, fine = (scratch.random(*size, dtype=torch.float32) for _ in range(2))
    return (coarse + fine / 100) * spread


def random_arguments(
    scratch: Scratch, *, tokens: int, hidden: int, iterations: int = _ITERATIONS
) -> dict[str, Any]:
    """Arguments whose logits are of the order of 1, so that every weight counts."""
    streams = limits.STREAMS
    logits, width = streams * (streams + 2), streams * hidden
    return {
        "x": scratch.random(tokens, hidden),
        "residual": scratch.random(tokens, streams, hidden),
        "post_mix": _random_floats(scratch, tokens, streams, 1),
        "res_mix": _random_floats(scratch, tokens, streams, streams, spread=0.5),
        "fn": _random_floats(scratch, logits, width, spread=width**-0.5),
        "hc_scale": scratch.tensor([0.7, 1.1, 1.6]),
        "hc_base": _random_floats(scratch, logits),
        "norm_weight": scratch.random(hidden),
        "rms_eps": 1e-6,
        "hc_eps": 1e-6,
        "norm_eps": 1e-6,
        "sinkhorn_iterations": iterations,
    }


def try_hyper_connection(
    scratch: Scratch, hidden: int, iterations: int, form: Activation
) -> list[Tensor]:
    """A large batch overwrites its residual, as a host's may."""
    results: list[Tensor] = []
    for tokens in _FULL_BATCHES if scratch.full else (2,):
        given = random_arguments(scratch, tokens=tokens, hidden=hidden, iterations=iterations)
        out = given["residual"] if tokens > limits.FLOAT_TOKENS else None
        made = hyper_connection(**given, format=form, out=out)
        results += map(scratch.read, (made.residual, made.post_mix, made.res_mix, made.normed))
        if made.quantised is not None and made.scales is not None:
            results += [dequantise(scratch.read(made.quantised), scratch.read(made.scales), form)]
    return results


def every_kernel(gpu: Gpu) -> Iterator[Trial]:
    """The trials of `mlafuse check`."""
    if gpu.architecture == limits.ARCHITECTURE:
        for hidden, form in zip(limits.HIDDEN_SIZES, _FORMS, strict=True):
            yield Trial(OP, "bfloat16", try_hyper_connection, (hidden, _ITERATIONS, form))


def of_layer(plan: Plan, planned: LayerPlan) -> Iterator[tuple[str, Trial]]:
    """The trials that a planned layer needs, each beside a fusion that rests on it."""
    layer = planned.layer
    if layer.hyper and planned.has(HYPER_CONNECTION.name):
        readers = (*layer.inputs, *(layer.mlp.projections if layer.mlp else ()))
        forms = [reader.form for reader in readers if reader.form.quant == Quant.FP8_GROUP128]
        for form in dict.fromkeys(forms or [_PLAIN]):
            shapes = layer.hidden_size, layer.hyper.sinkhorn_iterations, form
            yield HYPER_CONNECTION.name, Trial(OP, "bfloat16", try_hyper_connection, shapes)
