"""Trials: a kernel against the reference, on scratch buffers."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlafuse import ops
from mlafuse.check.formats import dequantise, empty_cache, index_keys, read_cache, relative_error
from mlafuse.formats import Activation, CacheLayout, MlaShape, Ownership, Quant, ScaleLayout
from mlafuse.formats.indexer import ROPE_WIDTH, TOKEN_BYTES, WIDTH
from mlafuse.formats.projections import BLOCK, MAX_TOKENS, QUANTS
from mlafuse.formats.shape import norm_refusal
from mlafuse.ops import backends, library
from mlafuse.plan import LayerPlan, Plan
from mlafuse.plan.facts import Pattern
from mlafuse.settings import Backend, Fusion

# Sums in another order move a few FP8 values by one step, which stays far below this. Another
# rounding of the scales would exceed it, since it moves most values.
_TOLERANCE = 0.01
_CHAINED_TOLERANCE = 0.04  # a value that a GEMM's rounding moves is quantised again, twice over
_FP4_TOLERANCE = 0.03  # its steps are four times as large
# Kernels and quantisers change at 32 and 64 tokens.
_BATCHES = (3, 67)
_PERIOD = 65521  # Drawing more values is slow. As it is prime, no two rows repeat each other.
_SCALES = {Quant.FP8_STATIC: 0.03, Quant.NVFP4: 17.33}
_FORMS = (
    *("none", "fp8-static", "fp8-token", "fp8-token:fast_token", "fp8-group64:column:floored"),
    *("fp8-group128", "fp8-group128:tma:ue8m0:swap_ab", "fp8-group128:packed:ue8m0:fast_group"),
    *("mxfp8", "mxfp8:swizzled", "mxfp4", "nvfp4:swizzled"),
)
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


@dataclasses.dataclass
class Bench:
    """Makes the same inputs on any device, and leaves the global generator alone."""

    device: torch.device
    dtype: torch.dtype
    fp8: torch.dtype

    def __post_init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def random(self, *size: int, dtype: torch.dtype | None = None) -> Tensor:
        count = math.prod(size)
        draws = min(count, _PERIOD)
        values = torch.randn(draws, generator=self._generator, dtype=self.dtype, device="cpu")
        values = values.to(dtype or self.dtype)
        return values.repeat(count // _PERIOD + 1)[:count].view(size).to(self.device)

    def tensor(self, values: Sequence[float]) -> Tensor:
        dtype = torch.int64 if isinstance(values[0], int) else torch.float32
        return torch.tensor(values, dtype=dtype, device=self.device)


class Trial(NamedTuple):
    """`run` calls an op on `shapes` in a model of `dtype`, and returns the results on the CPU."""

    dtype: str
    run: Callable[..., list[Tensor]]
    shapes: tuple[Any, ...] = ()

    def __str__(self) -> str:
        names = (
            "x".join(map(str, dataclasses.astuple(each))) if isinstance(each, MlaShape) else each
            for each in self.shapes
        )
        return f"{self.run.__name__.lstrip('_')}({', '.join(map(str, names))})"

    @property
    def tolerance(self) -> float:
        """The relative error that a right kernel stays within."""
        if self.run in (_every_fp8, _every_fp4, _concat_k, _gather_kv):
            return 0.0
        if self.run is _decode_prologue:
            return _CHAINED_TOLERANCE
        coarse = any(isinstance(each, Activation) and each.quant.is_fp4 for each in self.shapes)
        return _FP4_TOLERANCE if coarse else _TOLERANCE

    def error(self, backend: Backend, device: torch.device) -> float:
        """The largest relative error of a result, against the reference."""
        types = getattr(torch, self.dtype), getattr(torch, library.gpu_of(device).fp8_dtype)
        # Whole projections would take the CPU seconds.
        results, home = [], device if self.run is _decode_prologue else torch.device("cpu")
        for each, where in (backend, device), (Backend.REFERENCE, home):
            with backends.using(each, where):
                results.append(self.run(Bench(where, *types), *self.shapes))
        errors = [relative_error(*pair) for pair in zip(*results, strict=True)]
        return float(torch.tensor(errors, device="cpu").max())  # which keeps NaN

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
    yield Trial("bfloat16", _every_fp8)
    yield Trial("bfloat16", _every_fp4)
    for name in _FORMS:
        yield Trial("bfloat16", _norm_quant, (7168, Activation.parse(name)))
    for width, name in (1536, "fp8-group128:column"), (16384, "fp8-token"), (2048, "mxfp4"):
        yield Trial("float16", _norm_quant, (width, Activation.parse(name)))
    shape = MlaShape(16, 1536, 512, 128, 64, 128)
    for layout in CacheLayout:
        yield Trial("bfloat16", _rope_store, (shape, layout))
        yield Trial("bfloat16", _store_kv, (shape, layout))
    for form in map(Activation, QUANTS if projections else ()):
        yield Trial("bfloat16", _decode_prologue, (7168, shape, CacheLayout.FP8, form, form))
    # These heads fit no tile, so a GEMM makes the absorbed query.
    yield Trial("float16", _rope_store, (MlaShape(5, 768, 256, 72, 32, 64), CacheLayout.FP8))
    for dtype in "bfloat16", "float16":
        yield Trial(dtype, _concat_k, (shape,))
        yield Trial(dtype, _gather_kv, (shape,))
        yield Trial(dtype, _indexer, (64,))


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
            yield _norm_quant, layer.hidden_size, form
    if not mla:
        return
    shape, layout = mla.shape, mla.cache.layout
    if emitted := fusions[Fusion.Q_NORM_QUANT].emits:
        yield _norm_quant, shape.q_lora_rank, emitted
    elif Fusion.PROJECTIONS in fused or (layer.bundle and Fusion.ROPE_STORE in fused):
        yield _norm, shape.q_lora_rank  # their hooks do the q norm too
    forms = [each.form for each in (*layer.inputs[:1], mla.q_b_proj) if each]
    others = {
        Fusion.ROPE_STORE: (_rope_store, shape, layout),
        Fusion.PROJECTIONS: (_decode_prologue, layer.hidden_size, shape, layout, *forms),
        Fusion.CONCAT_K: (_concat_k, shape),
        Fusion.INDEXER: (_indexer, mla.indexer and mla.indexer.num_heads),
        Fusion.STORE_KV: (_store_kv, shape, layout),
        Fusion.GATHER_KV: (_gather_kv, shape),
    }
    yield from (others[name] for name in others if name in fused)


def _norm_quant(bench: Bench, width: int, form: Activation) -> list[Tensor]:
    results = []
    scale = bench.tensor([_SCALES[form.quant]]) if form.quant in _SCALES else None
    for tokens in _BATCHES:
        x, residual = bench.random(tokens, width), bench.random(tokens, width)
        values, scales = ops.norm_quant(
            x, bench.random(width), 1e-6, form, residual, scale=scale, fp8_dtype=bench.fp8
        )
        values = values.cpu() if scales is None else dequantise(values.cpu(), _to_cpu(scales), form)
        results += [values, residual.cpu()]
    return results


def _norm(bench: Bench, width: int) -> list[Tensor]:
    return [ops.norm_quant(bench.random(3, width), bench.random(width), 1e-6, "none")[0].cpu()]


def _to_cpu(tensor: Tensor) -> Tensor:
    """Copied as it lies, so that no kernel of torch's is loaded for our sake."""
    storage = tensor.untyped_storage().cpu()
    return torch.empty(0, dtype=tensor.dtype, device="cpu").set_(
        storage, 0, tensor.shape, tensor.stride()
    )


def _rope_store(bench: Bench, shape: MlaShape, layout: CacheLayout) -> list[Tensor]:
    heads, width, nope, rope = (
        shape.num_heads,
        shape.kv_lora_rank,
        shape.qk_nope_head_dim,
        shape.qk_rope_head_dim,
    )
    results: list[Tensor] = []
    tokens, decodes = 7, 3
    for neox, query_dtype in (False, bench.fp8), (True, bench.dtype):
        # Row by row as vLLM keeps it, then column by column as SGLang does.
        w_uk = bench.random(heads, width, nope).mT if neox else bench.random(heads, nope, width)
        query, keys = bench.random(tokens, heads, nope + rope), bench.random(tokens, width + rope)
        cache = empty_cache(layout, 2, 4, width, rope, bench.dtype, bench.fp8).to(bench.device)
        outputs = bench.random(tokens, width), bench.random(tokens, rope)
        decode_query = query.new_empty(decodes, heads, width + rope, dtype=query_dtype)
        ops.rope_store(
            *(query, keys[:, :width], keys[:, width:], bench.random(width), 1e-6),
            positions=bench.tensor([5, 0, 1, 2, 3, 4, 7]),
            cos_sin=bench.random(8, rope) if rope else None,
            neox=neox,
            cache=cache,
            slots=bench.tensor([6, -1, 0, 1, 3, 4]),
            layout=layout,
            scale=bench.tensor([0.3]),
            latent_out=outputs[0],
            rope_out=outputs[1],
            w_uk=w_uk,
            decode_query=decode_query,
            query_scale=bench.tensor([0.3]) if query_dtype == bench.fp8 else None,
        )
        results += read_cache(cache.cpu(), layout, width)
        results += [each.cpu() for each in (query, *outputs)]
        results += decode_query.cpu().split([width, rope], -1)
    return results


def _decode_prologue(
    bench: Bench, hidden: int, shape: MlaShape, layout: CacheLayout, *forms: Activation
) -> list[Tensor]:
    heads, nope, width = shape.num_heads, shape.qk_nope_head_dim, shape.kv_lora_rank
    rank, rope = shape.q_lora_rank or 0, shape.qk_rope_head_dim

    def projection(rows: int, columns: int, form: Activation) -> tuple[Tensor, Any, Activation]:
        if form.quant == Quant.NONE:
            return bench.random(rows, columns), None, form
        size = (-(-rows // BLOCK), columns // BLOCK) if form.quant.group_size else (rows,)
        scales = bench.tensor([0.5 + i % 7 / 8 for i in range(math.prod(size))]).view(size)
        return bench.random(rows, columns, dtype=bench.fp8), scales, form

    a_proj = projection(rank + width + rope, hidden, forms[0])
    q_b_proj = projection(heads * (nope + rope), rank, forms[1])
    norms = [(bench.random(each), 1e-6) for each in (hidden, rank, width)]
    w_uk, results = bench.random(heads, nope, width), []
    # The kernels differ with the number of tokens, and with who has the input norm.
    for tokens, input_norm in (1, norms[0]), (MAX_TOKENS - 3, None):
        x, residual = bench.random(tokens, hidden), bench.random(tokens, hidden)
        cache = empty_cache(layout, 4, 4, width, rope, bench.dtype, bench.fp8).to(bench.device)
        query, places = x.new_empty(tokens, heads, width + rope), bench.tensor(range(tokens))
        ops.decode_prologue(
            *(x, a_proj, norms[1], q_b_proj, norms[2]),
            input_norm=input_norm,
            residual=input_norm and residual,
            positions=places,
            cos_sin=bench.random(MAX_TOKENS, rope),
            cache=cache,
            slots=places,
            layout=layout,
            w_uk=w_uk,
            decode_query=query,
        )
        results += [residual.cpu(), *read_cache(cache.cpu(), layout, width)]
        results += query.cpu().split([width, rope], -1)
    return results


def _indexer(bench: Bench, heads: int) -> list[Tensor]:
    results: list[Tensor] = []
    tokens = 4
    for neox in False, True:
        cache = torch.zeros(2, 4, TOKEN_BYTES, dtype=torch.uint8, device="cpu").to(bench.device)
        selection = torch.zeros(tokens, 8, dtype=torch.int32, device="cpu").to(bench.device)
        outputs = ops.indexer(
            bench.random(tokens, heads, WIDTH),
            bench.random(tokens, WIDTH),
            bench.random(tokens, heads),
            bench.tensor([1 + i % 5 / 8 for i in range(WIDTH)]),
            bench.tensor([i % 7 / 8 for i in range(WIDTH)]),
            1e-6,
            softmax_scale=WIDTH**-0.5,
            positions=bench.tensor([5, 0, 1, 7]),
            cos_sin=bench.random(8, ROPE_WIDTH),
            neox=neox,
            hadamard=neox,
            cache=cache,
            slots=bench.tensor([6, -1, 0]),
            selection=selection,
            fp8_dtype=bench.fp8,
        )
        keys, scales = index_keys(cache.cpu())
        results += [keys.view(bench.fp8).float() * scales[:, None]]
        results += [each.cpu() for each in (*outputs, selection)]
    return results


def _concat_k(bench: Bench, shape: MlaShape) -> list[Tensor]:
    nope = shape.qk_nope_head_dim
    keys_and_values = bench.random(5, shape.num_heads, nope + shape.v_head_dim)
    return [
        ops.concat_k(keys_and_values[..., :nope], bench.random(5, shape.qk_rope_head_dim)).cpu()
    ]


def _store_kv(bench: Bench, shape: MlaShape, layout: CacheLayout) -> list[Tensor]:
    width, rope = shape.kv_lora_rank, shape.qk_rope_head_dim
    cache = empty_cache(layout, 8, 1, width, rope, bench.dtype, bench.fp8).to(bench.device)
    keys, slots = bench.random(7, width + rope), bench.tensor([0, 2, 3, 4, 8, 10, 14])
    parts, ownership = (keys[:, :width], keys[:, width:]), Ownership(reserved=1, ranks=2)
    ops.store_kv(cache, slots, *parts, layout, ue8m0=False, fast_math=True, ownership=ownership)
    return list(read_cache(cache.cpu(), layout, width))


def _gather_kv(bench: Bench, shape: MlaShape) -> list[Tensor]:
    size = 6, 2, shape.kv_lora_rank + shape.qk_rope_head_dim
    cache, out = bench.random(*size).cpu().to(bench.fp8).to(bench.device), bench.random(*size)
    table = torch.tensor([[4, 1], [2, 5]], dtype=torch.int32, device=bench.device)
    ops.gather_kv(cache, table, bench.tensor([0, 3, 4]), out)
    return [out.cpu()]


def _every_value(bench: Bench) -> Tensor:
    """All 65,536 bit patterns, with NaNs made zero."""
    values = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16, device="cpu").view(bench.dtype)
    return torch.where(values.isnan(), 0, values)


def _every_fp8(bench: Bench) -> list[Tensor]:
    cache = empty_cache(CacheLayout.FP8, 128, 1, 512, 64, bench.dtype, bench.fp8).to(bench.device)
    latent = _every_value(bench).view(128, 512).to(bench.device)
    ops.store_kv(cache, bench.tensor(range(128)), latent, latent[:, :64], CacheLayout.FP8)
    return [cache.cpu().view(torch.uint8)]


def _every_fp4(bench: Bench) -> list[Tensor]:
    """Ones norm to their weight. Beside a 6, all values under 7 meet a scale of 1."""
    values = _every_value(bench).view(-1, 16)
    weights = torch.cat([values, torch.full_like(values, 6)], 1).view(-1, 16384)
    ones = torch.ones_like(weights[:1]).to(bench.device)
    results = [ops.norm_quant(ones, each, 0.0, Quant.MXFP4) for each in weights.to(bench.device)]
    return [each.cpu() for pair in results for each in pair]
