"""Runs each chosen kernel once against the reference, at the model's shapes, on scratch buffers."""

import dataclasses
import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from mlafuse import ops
from mlafuse.check.formats import dequantise, empty_cache, index_keys, read_cache, relative_error
from mlafuse.errors import StartupError
from mlafuse.formats import Activation, CacheLayout, MlaShape, Ownership, Quant, ScaleLayout
from mlafuse.formats.indexer import ROPE_WIDTH, TOKEN_BYTES, WIDTH
from mlafuse.formats.shape import norm_refusal
from mlafuse.ops import backends, library
from mlafuse.plan import Launch, Layer, MoeChoice, Plan, decide
from mlafuse.plan.facts import Pattern
from mlafuse.plan.summary import summary
from mlafuse.settings import Backend, Fusion, Settings

# Sums in another order move a few FP8 values by one step, which stays far below this. Another
# rounding of the scales would exceed it, since it moves most values.
_TOLERANCE = 0.01
# Kernels and quantisers change at 32 and 64 tokens.
_BATCHES = (3, 67)
_PATTERN_FORMS = {
    Pattern.STATIC: Activation(Quant.FP8_STATIC),
    Pattern.TOKEN: Activation(Quant.FP8_TOKEN),
    Pattern.GROUP: Activation(Quant.FP8_GROUP128, ScaleLayout.TMA),
    Pattern.PACKED: Activation(Quant.FP8_GROUP128, ScaleLayout.PACKED, ue8m0=True),
    Pattern.MXFP8: Activation(Quant.MXFP8, ScaleLayout.SWIZZLED),
    Pattern.MXFP4: Activation(Quant.MXFP4),
    Pattern.NVFP4: Activation(Quant.NVFP4, ScaleLayout.SWIZZLED),
}


def proven_plan(
    layers: Sequence[Layer],
    launch: Launch,
    settings: Settings,
    device: torch.device,
    moe: MoeChoice | None,
    log: logging.Logger,
) -> Plan:
    """The plan for `device`, without the native kernels if one of them misses."""
    planner = partial(decide, layers, library.gpu_of(device), launch, settings, moe=moe)
    kernels = backends.installed_kernels()
    plan = planner(kernels)
    if plan.backend == Backend.NATIVE and (failure := first_miss(plan, device)):
        if settings.strict:
            raise StartupError(f"MLAFUSE_STRICT=1, and {failure}")
        log.warning("mlafuse stands down: %s", failure)
        plan = planner(dataclasses.replace(kernels, failure=failure))
    if settings.strict and not plan.fuses_anything:
        raise StartupError(f"MLAFUSE_STRICT=1, and nothing is fused.\n{summary(plan)}")
    return plan


@dataclasses.dataclass
class _Bench:
    """Makes the same inputs on any device, and leaves the global generator alone."""

    device: torch.device
    dtype: torch.dtype
    fp8: torch.dtype

    def __post_init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def random(self, *size: int) -> Tensor:
        values = torch.randn(size, generator=self._generator, dtype=self.dtype, device="cpu")
        return values.to(self.device)

    def tensor(self, values: Sequence[float]) -> Tensor:
        dtype = torch.int64 if isinstance(values[0], int) else torch.float32
        return torch.tensor(values, dtype=dtype, device=self.device)


def first_miss(plan: Plan, device: torch.device) -> str | None:
    """Which kernel disagrees with the reference on the CPU, and by how much."""
    fp8 = getattr(torch, plan.gpu.fp8_dtype)
    for dtype, trial, *shapes in dict.fromkeys(_trials(plan)):
        what = f"{trial.__name__.lstrip('_')}({', '.join(map(str, shapes))})"
        want = trial(_Bench(torch.device("cpu"), getattr(torch, dtype), fp8), *shapes)
        try:
            got = trial(_Bench(device, getattr(torch, dtype), fp8), *shapes)
        except RuntimeError as error:
            return f"the start-up check of {what} failed: {error}"
        for pair in zip(got, want, strict=True):
            if not (miss := relative_error(*pair)) <= _TOLERANCE:
                return f"the start-up check of {what} is off by {miss:.1%}"
    return None


_Trial = tuple[str, Callable[..., list[Tensor]], *tuple[object, ...]]


def _trials(plan: Plan) -> Iterator[_Trial]:
    forms = [_PATTERN_FORMS[name] for name, verdict in plan.patterns.items() if verdict.enabled]
    for each in plan.layers:
        layer, fusions = each.layer, each.fusions
        for form in filter(None, [fusions[Fusion.INPUT_NORM_QUANT].emits, *forms]):
            takes = not norm_refusal("x", layer.hidden_size, form.quant.span)
            if takes and layer.dtype in ("bfloat16", "float16"):
                yield layer.dtype, _norm_quant, layer.hidden_size, form
        if not layer.mla:
            continue
        if fusions[Fusion.INPUT_NORM].enabled:
            yield layer.dtype, _norm_quant, layer.hidden_size, Activation(Quant.NONE)
        if emitted := fusions[Fusion.Q_NORM_QUANT].emits:
            yield layer.dtype, _norm_quant, layer.mla.shape.q_lora_rank, emitted
        elif layer.bundle and fusions[Fusion.ROPE_STORE].enabled:  # its hook does the q norm too
            yield layer.dtype, _norm, layer.mla.shape.q_lora_rank
        if fusions[Fusion.ROPE_STORE].enabled:
            yield layer.dtype, _rope_store, layer.mla.shape, layer.mla.cache.layout
        if fusions[Fusion.CONCAT_K].enabled:
            yield layer.dtype, _concat_k, layer.mla.shape
        if layer.mla.indexer and fusions[Fusion.INDEXER].enabled:
            yield layer.dtype, _indexer, layer.mla.indexer.num_heads
        if plan.launch.pooled and fusions[Fusion.STORE_KV].enabled:
            yield layer.dtype, _store_kv, layer.mla.shape, layer.mla.cache.layout
        if plan.launch.pooled and fusions[Fusion.GATHER_KV].enabled:
            yield layer.dtype, _gather_kv, layer.mla.shape


def _norm_quant(bench: _Bench, width: int, form: Activation) -> list[Tensor]:
    results = []
    scale = bench.tensor([0.03]) if form.quant == Quant.FP8_STATIC else None
    for tokens in _BATCHES:
        x, residual = bench.random(tokens, width), bench.random(tokens, width)
        values, scales = ops.norm_quant(
            x, bench.random(width), 1e-6, form, residual, scale=scale, fp8_dtype=bench.fp8
        )
        values = values.cpu() if scales is None else dequantise(values.cpu(), _to_cpu(scales), form)
        results += [values, residual.cpu()]
    return results


def _norm(bench: _Bench, width: int) -> list[Tensor]:
    return [ops.norm_quant(bench.random(3, width), bench.random(width), 1e-6, "none")[0].cpu()]


def _to_cpu(tensor: Tensor) -> Tensor:
    """Copied as it lies, so that no kernel of torch's is loaded for our sake."""
    storage = tensor.untyped_storage().cpu()
    return torch.empty(0, dtype=tensor.dtype, device="cpu").set_(
        storage, 0, tensor.shape, tensor.stride()
    )


def _rope_store(bench: _Bench, shape: MlaShape, layout: CacheLayout) -> list[Tensor]:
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


def _indexer(bench: _Bench, heads: int) -> list[Tensor]:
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
            cache=cache,
            slots=bench.tensor([6, -1, 0]),
            selection=selection,
            fp8_dtype=bench.fp8,
        )
        keys, scales = index_keys(cache.cpu())
        results += [keys.view(bench.fp8).float() * scales[:, None]]
        results += [each.cpu() for each in (*outputs, selection)]
    return results


def _concat_k(bench: _Bench, shape: MlaShape) -> list[Tensor]:
    nope = shape.qk_nope_head_dim
    keys_and_values = bench.random(5, shape.num_heads, nope + shape.v_head_dim)
    return [
        ops.concat_k(keys_and_values[..., :nope], bench.random(5, shape.qk_rope_head_dim)).cpu()
    ]


def _store_kv(bench: _Bench, shape: MlaShape, layout: CacheLayout) -> list[Tensor]:
    width, rope = shape.kv_lora_rank, shape.qk_rope_head_dim
    cache = empty_cache(layout, 8, 1, width, rope, bench.dtype, bench.fp8).to(bench.device)
    keys, slots = bench.random(7, width + rope), bench.tensor([0, 2, 3, 4, 8, 10, 14])
    parts, ownership = (keys[:, :width], keys[:, width:]), Ownership(reserved=1, ranks=2)
    ops.store_kv(cache, slots, *parts, layout, ue8m0=False, fast_math=True, ownership=ownership)
    return list(read_cache(cache.cpu(), layout, width))


def _gather_kv(bench: _Bench, shape: MlaShape) -> list[Tensor]:
    size = 6, 2, shape.kv_lora_rank + shape.qk_rope_head_dim
    cache, out = bench.random(*size).cpu().to(bench.fp8).to(bench.device), bench.random(*size)
    table = torch.tensor([[4, 1], [2, 5]], dtype=torch.int32, device=bench.device)
    ops.gather_kv(cache, table, bench.tensor([0, 3, 4]), out)
    return [out.cpu()]
