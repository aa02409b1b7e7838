"""How `norm_quant` is tried, so that every kernel behind it runs."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from mlafuse.formats import Activation, Quant, ScaleLayout
from mlafuse.formats.batches import BATCHES, SMALL_MIXED_BATCH
from mlafuse.formats.projections import MAX_TOKENS
from mlafuse.formats.shape import norm_refusal
from mlafuse.fusions.norm_quant import spec
from mlafuse.fusions.norm_quant.op import OP, norm_quant
from mlafuse.hardware import Gpu
from mlafuse.plan import LayerPlan, Plan
from mlafuse.plan.facts import Pattern
from mlafuse.runtime.readback import dequantise
from mlafuse.runtime.scratch import Scratch, every_value
from mlafuse.runtime.trial import Trial

_BRIEF_BATCHES = (3, 67)  # Kernels and quantisers change at 32 and 64 tokens.
_FP4_TOLERANCE = 0.03  # Its steps are four times as large as FP8's.
_FORMS = (
    *("none", "fp8-static", "fp8-token", "fp8-token:fast_token", "fp8-group64:column:floored"),
    *("fp8-group128", "fp8-group128:tma:ue8m0:swap_ab", "fp8-group128:packed:ue8m0:fast_group"),
    *("mxfp8", "mxfp8:swizzled", "mxfp4", "nvfp4:swizzled"),
)
_PATTERN_FORMS = {
    Pattern.STATIC: Activation(Quant.FP8_STATIC),
    Pattern.TOKEN: Activation(Quant.FP8_TOKEN),
    Pattern.GROUP: Activation(Quant.FP8_GROUP128, ScaleLayout.TMA),
    Pattern.PACKED: Activation(Quant.FP8_GROUP128, ScaleLayout.PACKED, ue8m0=True),
    Pattern.MXFP8: Activation(Quant.MXFP8, ScaleLayout.SWIZZLED),
    Pattern.MXFP4: Activation(Quant.MXFP4),
    Pattern.NVFP4: Activation(Quant.NVFP4, ScaleLayout.SWIZZLED),
}


_SEPARATE_BATCHES = (SMALL_MIXED_BATCH, *(size for size in BATCHES if size > MAX_TOKENS))
# A norm wider than this has its last switch at 384 tokens, so a smaller batch saves memory.
_NARROW, _WIDE_TOKENS = 2048, 389
_SCALES = {Quant.FP8_STATIC: 0.03, Quant.NVFP4: 17.33}


def _norm_cases(scratch: Scratch, width: int) -> list[tuple[int, torch.dtype]]:
    """Batches, each with the dtype of the norm's weight."""
    if not scratch.full:
        return [(tokens, scratch.dtype) for tokens in _BRIEF_BATCHES]
    batches = [size if width <= _NARROW else min(size, _WIDE_TOKENS) for size in _SEPARATE_BATCHES]
    return [(batches[-1], scratch.dtype), *((tokens, torch.float32) for tokens in batches)]


def try_norm_quant(scratch: Scratch, width: int, form: Activation) -> list[Tensor]:
    """A norm with a residual, quantised to `form`."""
    results = []
    scale = scratch.tensor([_SCALES[form.quant]]) if form.quant in _SCALES else None
    for tokens, weight_dtype in _norm_cases(scratch, width):
        x, residual = scratch.random(tokens, width), scratch.random(tokens, width)
        weight = scratch.random(width, dtype=weight_dtype)
        values, scales = norm_quant(
            x, weight, 1e-6, form, residual, scale=scale, fp8_dtype=scratch.fp8
        )
        values = scratch.read(values)
        results += [values if scales is None else dequantise(values, scratch.read(scales), form)]
        results += [scratch.read(residual)]
    if scratch.full:  # as a q norm runs: with no residual, and a 16-bit copy
        x, weight = scratch.random(_SEPARATE_BATCHES[0], width), scratch.random(width)
        values, scales, normed = norm_quant(
            x, weight, 1e-6, form, scale=scale, keep_normed=True, fp8_dtype=scratch.fp8
        )
        results += [values if scales is None else dequantise(values, scales, form), normed]
    return results


def try_norm(scratch: Scratch, width: int) -> list[Tensor]:
    """A norm with neither a residual nor quantisation."""
    results = []
    for tokens, weight_dtype in _norm_cases(scratch, width):
        x, weight = scratch.random(tokens, width), scratch.random(width, dtype=weight_dtype)
        results.append(scratch.read(norm_quant(x, weight, 1e-6, "none")[0]))
    return results


def try_every_fp4(scratch: Scratch) -> list[Tensor]:
    """Ones norm to their weight. Beside a 6, all values under 7 meet a scale of 1."""
    values = every_value(scratch).view(-1, 16)
    weights = torch.cat([values, torch.full_like(values, 6)], 1).view(-1, 16384)
    ones = torch.ones_like(weights[:1]).to(scratch.device)
    results = [norm_quant(ones, row, 0.0, Quant.MXFP4) for row in weights.to(scratch.device)]
    return [tensor.cpu() for pair in results for tensor in pair]


def _trial(dtype: str, width: int, form: Activation) -> Trial:
    trial = Trial(OP, dtype, try_norm_quant, (width, form))
    return trial._replace(tolerance=_FP4_TOLERANCE) if form.quant.is_fp4 else trial


def every_kernel(gpu: Gpu) -> Iterator[Trial]:
    """The trials of `mlafuse check`."""
    yield Trial(OP, "bfloat16", try_every_fp4, tolerance=0, one_pass=True)
    yield from (_trial("bfloat16", 7168, Activation.parse(name)) for name in _FORMS)
    # Each dtype, kind of scale and range of widths has kernels of its own.
    for dtype, widths in ("bfloat16", (1536, 16384)), ("float16", (1536, 7168, 16384)):
        for width, name in itertools.product(widths, ("fp8-group128:column", "fp8-token", "mxfp4")):
            yield _trial(dtype, width, Activation.parse(name))


def of_layer(plan: Plan, planned: LayerPlan) -> Iterator[tuple[str, Trial]]:
    """The trials that a planned layer needs, each beside a fusion that rests on it."""
    layer, patterns = planned.layer, plan.patterns
    searched = [_PATTERN_FORMS[name] for name in patterns if patterns[name].enabled]
    forms = list(itertools.product(plan.by_pattern, searched))
    if emitted := planned.fusions[spec.INPUT_NORM_QUANT.name].emits:
        forms.append((spec.INPUT_NORM_QUANT.name, emitted))
    if planned.has(spec.INPUT_NORM.name):
        forms.append((spec.INPUT_NORM.name, Activation(Quant.NONE)))
    name = spec.MOE_NORM_QUANT.name
    if planned.has(name) and (emitted := planned.fusions[name].emits):
        forms.append((name, emitted))
    for fusion, form in forms:
        if not norm_refusal("x", layer.hidden_size, form.quant.span):
            yield fusion, _trial(layer.dtype, layer.hidden_size, form)
    if planned.has(spec.Q_NORM_QUANT.name):
        yield spec.Q_NORM_QUANT.name, of_hooked_q_norm(planned)


def of_hooked_q_norm(planned: LayerPlan) -> Trial:
    """The trial of a layer's q norm, which is plain where `q_norm_quant` is off."""
    layer = planned.layer
    if emitted := planned.fusions[spec.Q_NORM_QUANT.name].emits:
        return _trial(layer.dtype, layer.q_lora_rank, emitted)
    return Trial(OP, layer.dtype, try_norm, (layer.q_lora_rank,))
