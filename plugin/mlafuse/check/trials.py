"""Trials: a kernel against the reference, on scratch buffers.

An op picks among its kernels by batch, dtype and layout, and a trial takes both sides of each such
switch. It does so in two passes. The brief one has small batches, and is read back and compared on
the CPU. The full one has all the rest. It stays on the GPU, reference included, since a CPU would
need seconds for it.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlafuse import ops
from mlafuse.check.formats import dequantise, empty_cache, index_keys, read_cache, relative_error
from mlafuse.formats import Activation, CacheLayout, MlaShape, Ownership, Quant, ScaleLayout
from mlafuse.formats.batches import BATCHES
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
# The norms' brief pass. Kernels and quantisers change at 32 and 64 tokens.
_BATCHES = (3, 67)
_SEPARATE_BATCHES = tuple(each for each in BATCHES if each > MAX_TOKENS)
_FUSED_BATCHES = tuple(each for each in BATCHES if each <= MAX_TOKENS)
# A norm wider than this has its last switch at 384 tokens, so a smaller batch saves memory.
_NARROW, _WIDE_TOKENS = 2048, 389
# With the largest batch, past `rope_store`'s last switch at 2^17 heads over all tokens. An odd
# number leaves a thread that takes two heads with one.
_MANY_HEADS = 65
_ABSORBED_VALUES = 1 << 21  # of 16-bit queries, beyond which a GEMM multiplies by W_UK
_CONCAT_VALUES = 1 << 21  # from which a thread of `concat_k` moves several vectors
_PERIOD = 65521  # Drawing more values is slow. As it is prime, no two rows repeat each other.
_SCALES = {Quant.FP8_STATIC: 0.03, Quant.NVFP4: 17.33}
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


@dataclasses.dataclass
class Bench:
    """Makes the same inputs on any device, and leaves the global generator alone."""

    device: torch.device
    dtype: torch.dtype
    fp8: torch.dtype
    full: bool = False  # which of the two passes this is

    def __post_init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def random(self, *size: int, dtype: torch.dtype | None = None) -> Tensor:
        count = math.prod(size)
        draws = min(count, _PERIOD)
        values = torch.randn(draws, generator=self._generator, dtype=self.dtype, device="cpu")
        values = values.to(dtype or self.dtype).to(self.device)
        if count > draws:
            values = values.view(torch.uint8).repeat(count // draws + 1).view(values.dtype)
        return values[:count].view(size)

    def shuffled(self, count: int) -> Tensor:
        """Every index under `count`, once."""
        return torch.randperm(count, generator=self._generator, device="cpu").to(self.device)

    def read(self, tensor: Tensor) -> Tensor:
        """A result, on the device where this pass compares it."""
        if self.full:
            return tensor
        # Copied as it lies, so that no kernel of torch's is loaded for our sake.
        storage, place = tensor.untyped_storage().cpu(), tensor.storage_offset()
        empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
        return empty.set_(storage, place, tensor.shape, tensor.stride())

    def tensor(self, values: Sequence[float]) -> Tensor:
        dtype = torch.int64 if isinstance(values[0], int) else torch.float32
        return torch.tensor(values, dtype=dtype, device=self.device)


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

    def passes(self, device: torch.device) -> tuple[bool, ...]:
        """The value of `Bench.full` in each pass. Kernels that a CPU emulates get the brief one."""
        is_brief = self.run in (_every_fp8, _every_fp4, _indexer) or device.type == "cpu"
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
        home = device if full or self.run is _decode_prologue else torch.device("cpu")
        results = []
        for each, where in (backend, device), (Backend.REFERENCE, home):
            with backends.using(each, where):
                results.append(self.run(Bench(where, *types, full=full), *self.shapes))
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
    yield Trial("bfloat16", _every_fp8)
    yield Trial("bfloat16", _every_fp4)
    for name in _FORMS:
        yield Trial("bfloat16", _norm_quant, (7168, Activation.parse(name)))
    # Each dtype, kind of scale and range of widths has kernels of its own.
    for dtype, widths in ("bfloat16", (1536, 16384)), ("float16", (1536, 7168, 16384)):
        for width, name in itertools.product(widths, ("fp8-group128:column", "fp8-token", "mxfp4")):
            yield Trial(dtype, _norm_quant, (width, Activation.parse(name)))
    for dtype in "bfloat16", "float16":
        for layout in CacheLayout:
            yield Trial(dtype, _rope_store, (_DEEPSEEK, layout))
            yield Trial(dtype, _store_kv, (_DEEPSEEK, layout))
        yield Trial(dtype, _rope_store, (_GLM_5, CacheLayout.FP8))
        yield Trial(dtype, _concat_k, (_DEEPSEEK,))
        yield Trial(dtype, _gather_kv, (_DEEPSEEK,))
        yield Trial(dtype, _indexer, (64,))
    # These heads fit no tile, so a GEMM makes the absorbed query.
    yield Trial("float16", _rope_store, (MlaShape(5, 768, 256, 72, 32, 64), CacheLayout.FP8))
    for hidden, few in _PROJECTED if projections else ():
        many = dataclasses.replace(few, num_heads=_ROUNDS_HEADS)
        for shape, form in itertools.product((few, many), map(Activation, QUANTS)):
            yield Trial("bfloat16", _decode_prologue, (hidden, shape, CacheLayout.FP8, form, form))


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


def _norm_cases(bench: Bench, width: int) -> list[tuple[int, torch.dtype]]:
    """Batches, each with the dtype of the norm's weight."""
    if not bench.full:
        return [(tokens, bench.dtype) for tokens in _BATCHES]
    batches = [each if width <= _NARROW else min(each, _WIDE_TOKENS) for each in _SEPARATE_BATCHES]
    return [(batches[-1], bench.dtype), *((tokens, torch.float32) for tokens in batches)]


def _norm_quant(bench: Bench, width: int, form: Activation) -> list[Tensor]:
    results = []
    scale = bench.tensor([_SCALES[form.quant]]) if form.quant in _SCALES else None
    for tokens, weight_dtype in _norm_cases(bench, width):
        x, residual = bench.random(tokens, width), bench.random(tokens, width)
        weight = bench.random(width, dtype=weight_dtype)
        values, scales = ops.norm_quant(
            x, weight, 1e-6, form, residual, scale=scale, fp8_dtype=bench.fp8
        )
        values = bench.read(values)
        results += [values if scales is None else dequantise(values, bench.read(scales), form)]
        results += [bench.read(residual)]
    if bench.full:  # as a q norm runs: with no residual, and a 16-bit copy
        x, weight = bench.random(_SEPARATE_BATCHES[0], width), bench.random(width)
        values, scales, normed = ops.norm_quant(
            x, weight, 1e-6, form, scale=scale, keep_normed=True, fp8_dtype=bench.fp8
        )
        results += [values if scales is None else dequantise(values, scales, form), normed]
    return results


def _norm(bench: Bench, width: int) -> list[Tensor]:
    results = []
    for tokens, weight_dtype in _norm_cases(bench, width):
        x, weight = bench.random(tokens, width), bench.random(width, dtype=weight_dtype)
        results.append(bench.read(ops.norm_quant(x, weight, 1e-6, "none")[0]))
    return results


def _w_uk(bench: Bench, shape: MlaShape, by_column: bool) -> Tensor:
    """Row by row as vLLM keeps it, or column by column as SGLang does."""
    heads, nope, width = shape.num_heads, shape.qk_nope_head_dim, shape.kv_lora_rank
    return bench.random(heads, width, nope).mT if by_column else bench.random(heads, nope, width)


class _RopeCase(NamedTuple):
    tokens: int
    decodes: int
    fp8_query: bool = False
    by_column: bool = False
    float_table: bool = False
    neox: bool = False


def _rope_store(bench: Bench, shape: MlaShape, layout: CacheLayout) -> list[Tensor]:
    if bench.full:
        shape = dataclasses.replace(shape, num_heads=_MANY_HEADS)
        middle, large = BATCHES[-2:]
        beyond = min(_ABSORBED_VALUES // (_MANY_HEADS * shape.qk_nope_head_dim) + 1, large)
        cases = [
            # Too many decodes for Triton's product, and for the native one's first kernel.
            _RopeCase(tokens=middle, decodes=middle, fp8_query=True, float_table=True),
            _RopeCase(tokens=middle, decodes=middle, fp8_query=True, by_column=True),
            _RopeCase(tokens=large, decodes=beyond, float_table=True),
        ]
    else:
        cases = [
            _RopeCase(tokens=7, decodes=3, fp8_query=True),
            _RopeCase(tokens=7, decodes=3, by_column=True, float_table=True, neox=True),
            _RopeCase(tokens=7, decodes=0, neox=True),
        ]
    return [each for case in cases for each in _rope_store_case(bench, shape, layout, case)]


def _rope_store_case(
    bench: Bench, shape: MlaShape, layout: CacheLayout, case: _RopeCase
) -> list[Tensor]:
    heads, width, rope = shape.num_heads, shape.kv_lora_rank, shape.qk_rope_head_dim
    tokens, nope, blocks = case.tokens, shape.qk_nope_head_dim, case.tokens // 4 + 1
    w_uk = _w_uk(bench, shape, case.by_column) if case.decodes else None
    query, keys = bench.random(tokens, heads, nope + rope), bench.random(tokens, width + rope)
    cache = empty_cache(layout, blocks, 4, width, rope, bench.dtype, bench.fp8).to(bench.device)
    outputs = bench.random(tokens, width), bench.random(tokens, rope)
    query_dtype = bench.fp8 if case.fp8_query else bench.dtype
    decode_query = query.new_empty(case.decodes, heads, width + rope, dtype=query_dtype)
    table = bench.random(tokens, rope, dtype=torch.float32 if case.float_table else None)
    ops.rope_store(
        *(query, keys[:, :width], keys[:, width:], bench.random(width), 1e-6),
        positions=bench.shuffled(tokens),
        cos_sin=table if rope else None,
        neox=case.neox,
        cache=cache,
        # One token has a slot of -1, and the last has none.
        slots=bench.tensor(range(tokens - 3, -2, -1)),
        layout=layout,
        scale=bench.tensor([0.3]),
        ue8m0=case.decodes > 0,
        latent_out=outputs[0],
        rope_out=outputs[1],
        w_uk=w_uk,
        decode_query=decode_query if case.decodes else None,
        query_scale=bench.tensor([0.3]) if case.fp8_query else None,
        round_latent=case.decodes > 0,
    )
    return [
        *read_cache(bench.read(cache), layout, width),
        *map(bench.read, outputs),
        *bench.read(query).split([nope, rope], -1),
        *(bench.read(decode_query).split([width, rope], -1) if case.decodes else ()),
    ]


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
    results = []
    # The kernels differ with the number of tokens, and with who has the input norm. Over the two
    # passes, each batch meets both entries, both layouts of W_UK and both dtypes of the table.
    for index, tokens in enumerate(_FUSED_BATCHES):
        has_norm = (index < 2) != bench.full
        by_column = (index == 1) != bench.full
        fp8_query = bench.full and tokens == _FUSED_BATCHES[-1]
        x, residual = bench.random(tokens, hidden), bench.random(tokens, hidden)
        cache = empty_cache(layout, 4, 4, width, rope, bench.dtype, bench.fp8).to(bench.device)
        query = x.new_empty(tokens, heads, width + rope, dtype=bench.fp8 if fp8_query else None)
        places = bench.tensor(range(tokens))
        ops.decode_prologue(
            *(x, a_proj, norms[1], q_b_proj, norms[2]),
            input_norm=norms[0] if has_norm else None,
            residual=residual if has_norm else None,
            positions=places,
            cos_sin=bench.random(MAX_TOKENS, rope, dtype=torch.float32 if by_column else None),
            neox=by_column,
            cache=cache,
            slots=places,
            layout=layout,
            w_uk=_w_uk(bench, shape, by_column),
            decode_query=query,
            query_scale=bench.tensor([8.0]) if fp8_query else None,
        )
        results += [bench.read(residual), *read_cache(bench.read(cache), layout, width)]
        results += bench.read(query).split([width, rope], -1)
    return results


def _indexer(bench: Bench, heads: int) -> list[Tensor]:
    results: list[Tensor] = []
    tokens, floats = 4, torch.float32
    # The RoPE style, the transform, and the dtype of the table and of the heads' weights.
    for neox, hadamard, dtype in (False, False, None), (True, True, None), (True, False, floats):
        cache = torch.zeros(2, 4, TOKEN_BYTES, dtype=torch.uint8, device="cpu").to(bench.device)
        selection = torch.zeros(tokens, 8, dtype=torch.int32, device="cpu").to(bench.device)
        outputs = ops.indexer(
            bench.random(tokens, heads, WIDTH),
            bench.random(tokens, WIDTH),
            bench.random(tokens, heads, dtype=dtype),
            bench.tensor([1 + i % 5 / 8 for i in range(WIDTH)]),
            bench.tensor([i % 7 / 8 for i in range(WIDTH)]),
            1e-6,
            softmax_scale=WIDTH**-0.5,
            positions=bench.tensor([5, 0, 1, 7]),
            cos_sin=bench.random(8, ROPE_WIDTH, dtype=dtype),
            neox=neox,
            hadamard=hadamard,
            ue8m0=dtype is None,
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
    heads, nope, rope = shape.num_heads, shape.qk_nope_head_dim, shape.qk_rope_head_dim
    tokens = _CONCAT_VALUES // (heads * (nope + rope)) + 1 if bench.full else 5
    keys_and_values = bench.random(tokens, heads, nope + shape.v_head_dim)
    return [bench.read(ops.concat_k(keys_and_values[..., :nope], bench.random(tokens, rope)))]


def _store_kv(bench: Bench, shape: MlaShape, layout: CacheLayout) -> list[Tensor]:
    width, rope = shape.kv_lora_rank, shape.qk_rope_head_dim
    # The large batch leaves its last block short of a team.
    tokens = BATCHES[-1] - 1 if bench.full else 7
    cache = empty_cache(layout, tokens + 1, 1, width, rope, bench.dtype, bench.fp8)
    cache, keys = cache.to(bench.device), bench.random(tokens, width + rope)
    slots = bench.shuffled(tokens) if bench.full else bench.tensor([0, 2, 3, 4, 8, 10, 14])
    ops.store_kv(
        *(cache, slots, keys[:, :width], keys[:, width:], layout),
        scale=bench.tensor([0.3]) if bench.full else None,
        ue8m0=bench.full,
        fast_math=True,
        ownership=Ownership(reserved=1, ranks=1 if bench.full else 2),
    )
    return list(read_cache(bench.read(cache), layout, width))


def _gather_kv(bench: Bench, shape: MlaShape) -> list[Tensor]:
    # Beyond 4,224 rows, fewer lanes share each.
    pages, page_size = (80, 64) if bench.full else (6, 2)
    size = pages, page_size, shape.kv_lora_rank + shape.qk_rope_head_dim
    cache, half = bench.random(*size, dtype=bench.fp8), pages // 2 * page_size
    listed = [list(range(first, pages, 2)) for first in (1, 0)]
    table, results = torch.tensor(listed, dtype=torch.int32, device=bench.device), []
    # With as many live tokens as slots, the table is not read.
    for starts in [0, half - 1, 2 * half - page_size - 2], [0, half, 2 * half]:
        out = bench.random(*size)
        ops.gather_kv(cache, table, bench.tensor(starts), out)
        results.append(bench.read(out))
    return results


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
