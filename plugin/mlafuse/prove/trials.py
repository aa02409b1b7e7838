"""Trials: which kernels run against the reference, and how far they may differ.

A trial has two passes. The brief one has small batches, and is read back and compared on the CPU.
The full one has all the rest. It stays on the GPU, reference included, since a CPU would need
seconds for it.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlafuse.check import exercises
from mlafuse.check.formats import relative_error
from mlafuse.check.scratch import Bench
from mlafuse.formats import Activation, CacheLayout, MlaShape, Quant, ScaleLayout
from mlafuse.formats.projections import QUANTS
from mlafuse.formats.shape import norm_refusal
from mlafuse.fusions import Fusion
from mlafuse.ops import backends, library
from mlafuse.plan import LayerPlan, Plan
from mlafuse.plan.facts import Pattern
from mlafuse.settings import Backend

# Sums in another order move a few FP8 values by one step, which stays far below this. Another
# rounding of the scales would exceed it, since it moves most values.
_TOLERANCE = 0.01
_CHAINED_TOLERANCE = 0.04  # a value that a GEMM's rounding moves is quantised again, twice over
_FP4_TOLERANCE = 0.03  # its steps are four times as large
_EXACT = (exercises.every_fp8, exercises.every_fp4, exercises.concat_k, exercises.gather_kv)
_ONE_PASS = (exercises.every_fp8, exercises.every_fp4, exercises.indexer)  # no batch changes these
# The norms' brief pass. Kernels and quantisers change at 32 and 64 tokens.
_BATCHES = (3, 67)
_FORMS = (
    *("none", "fp8-static", "fp8-token", "fp8-token:fast_token", "fp8-group64:column:floored"),
    *("fp8-group128", "fp8-group128:tma:ue8m0:swap_ab", "fp8-group128:packed:ue8m0:fast_group"),
    *("mxfp8", "mxfp8:swizzled", "mxfp4", "nvfp4:swizzled"),
)
_DEEPSEEK = MlaShape(16, 1536, 512, 128, 64, 128)
_GLM_5 = MlaShape(8, 2048, 512, 192, 64, 256)
# The hidden size and shape of each model that has fused projections.
_PROJECTED = ((7168, _DEEPSEEK), (6144, _GLM_5), (2048, MlaShape(5, 768, 512, 192, 64, 256)))
_ROUNDS_HEADS = 20  # so many that a cluster of the q projection takes several
_PLAIN = Activation(Quant.NONE)
_PATTERN_FORMS = {
    Pattern.STATIC: Activation(Quant.FP8_STATIC),
    Pattern.TOKEN: Activation(Quant.FP8_TOKEN),
    Pattern.GROUP: Activation(Quant.FP8_GROUP128, ScaleLayout.TMA),
    Pattern.PACKED: Activation(Quant.FP8_GROUP128, ScaleLayout.PACKED, ue8m0=True),
    Pattern.MXFP8: Activation(Quant.MXFP8, ScaleLayout.SWIZZLED),
    Pattern.MXFP4: Activation(Quant.MXFP4),
    Pattern.NVFP4: Activation(Quant.NVFP4, ScaleLayout.SWIZZLED),
}


class Trial(NamedTuple):
    """`run` calls an op on `shapes` in a model of `dtype`, and returns what it made."""

    dtype: str
    run: Callable[..., list[Tensor]]
    shapes: tuple[Any, ...] = ()

    def __str__(self) -> str:
        names = (
            "x".join(map(str, dataclasses.astuple(each))) if isinstance(each, MlaShape) else each
            for each in self.shapes
        )
        return f"{self.run.__name__}({', '.join(map(str, names))})"

    @property
    def tolerance(self) -> float:
        """The relative error that a right kernel stays within."""
        if self.run in _EXACT:
            return 0.0
        if self.run is exercises.decode_prologue:
            return _CHAINED_TOLERANCE
        coarse = any(isinstance(each, Activation) and each.quant.is_fp4 for each in self.shapes)
        return _FP4_TOLERANCE if coarse else _TOLERANCE

    def passes(self, device: torch.device) -> tuple[bool, ...]:
        """The value of `Bench.full` in each pass. Kernels that a CPU emulates get the brief one."""
        is_brief = self.run in _ONE_PASS or device.type == "cpu"
        return (False,) if is_brief else (False, True)

    def error(self, backend: Backend, device: torch.device) -> float:
        """The largest relative error of a result, against the reference."""
        errors = [
            each for full in self.passes(device) for each in self._errors(backend, device, full)
        ]
        return float(torch.tensor(errors, device="cpu").max())  # which keeps NaN

    def _errors(self, backend: Backend, device: torch.device, full: bool) -> list[float]:
        types = getattr(torch, self.dtype), getattr(torch, library.gpu_of(device).fp8_dtype)
        # Whole projections would take the CPU seconds, however small the batch.
        home = device if full or self.run is exercises.decode_prologue else torch.device("cpu")
        results = []
        for each, where in (backend, device), (Backend.REFERENCE, home):
            with backends.using(each, where):
                results.append(self.run(Bench(where, *types, full, _BATCHES), *self.shapes))
        return [relative_error(*pair) for pair in zip(*results, strict=True)]

    def miss(self, backend: Backend, device: torch.device) -> str | None:
        """How the kernel fails, if it does."""
        try:
            error = self.error(backend, device)
        except Exception as problem:  # Triton's compiler has errors of many kinds.
            return f"failed: {type(problem).__name__}: {problem}"
        return None if error <= self.tolerance else f"is off by {error:.1%}"


def every_kernel(projections: bool) -> Iterator[Trial]:
    """Trials of every op in every format, mostly at DeepSeek-V3's shapes.

    Few back ends have the fused `projections`.
    """
    yield Trial("bfloat16", exercises.every_fp8)
    yield Trial("bfloat16", exercises.every_fp4)
    for name in _FORMS:
        yield Trial("bfloat16", exercises.norm_quant, (7168, Activation.parse(name)))
    # Each dtype, kind of scale and range of widths has kernels of its own.
    for dtype, widths in ("bfloat16", (1536, 16384)), ("float16", (1536, 7168, 16384)):
        for width, name in itertools.product(widths, ("fp8-group128:column", "fp8-token", "mxfp4")):
            yield Trial(dtype, exercises.norm_quant, (width, Activation.parse(name)))
    for dtype in "bfloat16", "float16":
        for layout in CacheLayout:
            yield Trial(dtype, exercises.rope_store, (_DEEPSEEK, layout))
            yield Trial(dtype, exercises.store_kv, (_DEEPSEEK, layout))
        yield Trial(dtype, exercises.rope_store, (_GLM_5, CacheLayout.FP8))
        yield Trial(dtype, exercises.concat_k, (_DEEPSEEK,))
        yield Trial(dtype, exercises.gather_kv, (_DEEPSEEK,))
        yield Trial(dtype, exercises.indexer, (64,))
    # These heads fit no tile, so a GEMM makes the absorbed query.
    yield Trial(
        "float16", exercises.rope_store, (MlaShape(5, 768, 256, 72, 32, 64), CacheLayout.FP8)
    )
    for hidden, few in _PROJECTED if projections else ():
        many = dataclasses.replace(few, num_heads=_ROUNDS_HEADS)
        for shape, form in itertools.product((few, many), map(Activation, QUANTS)):
            yield Trial(
                "bfloat16", exercises.decode_prologue, (hidden, shape, CacheLayout.FP8, form, form)
            )


def of_plan(plan: Plan) -> Iterator[Trial]:
    """A trial of every kernel that `plan` can launch. With Triton, they compile every variant."""
    forms = [_PATTERN_FORMS[name] for name, verdict in plan.patterns.items() if verdict.enabled]
    for each in plan.layers:
        if each.layer.dtype in ("bfloat16", "float16"):
            runs = _of_layer(each, forms)
            yield from (Trial(each.layer.dtype, run, tuple(shapes)) for run, *shapes in runs)


def _of_layer(plan: LayerPlan, patterns: Sequence[Activation]) -> Iterator[tuple[Any, ...]]:
    layer, mla, fusions = plan.layer, plan.layer.mla, plan.fusions
    fused = {name for name in fusions if fusions[name].enabled}
    plain = _PLAIN if Fusion.INPUT_NORM in fused else None
    for form in filter(None, [fusions[Fusion.INPUT_NORM_QUANT].emits, *patterns, plain]):
        if not norm_refusal("x", layer.hidden_size, form.quant.span):
            yield exercises.norm_quant, layer.hidden_size, form
    if not mla:
        return
    shape, layout = mla.shape, mla.cache.layout
    if emitted := fusions[Fusion.Q_NORM_QUANT].emits:
        yield exercises.norm_quant, shape.q_lora_rank, emitted
    elif Fusion.PROJECTIONS in fused or (layer.needs and Fusion.ROPE_STORE in fused):
        yield exercises.norm, shape.q_lora_rank  # their hooks do the q norm too
    forms = [each.form for each in (*layer.inputs[:1], mla.q_b_proj) if each]
    others = {
        Fusion.ROPE_STORE: (exercises.rope_store, shape, layout),
        Fusion.PROJECTIONS: (exercises.decode_prologue, layer.hidden_size, shape, layout, *forms),
        Fusion.CONCAT_K: (exercises.concat_k, shape),
        Fusion.INDEXER: (exercises.indexer, mla.indexer and mla.indexer.num_heads),
        Fusion.STORE_KV: (exercises.store_kv, shape, layout),
        Fusion.GATHER_KV: (exercises.gather_kv, shape),
    }
    yield from (others[name] for name in others if name in fused)
