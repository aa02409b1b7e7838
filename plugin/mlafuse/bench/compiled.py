"""torch.compile as a peer: each op in plain PyTorch, compiled whole for any number of tokens."""

from functools import partial

import torch
from torch import Tensor

from mlafuse.formats import CacheLayout, Quant
from mlafuse.formats.cache import TILE
from mlafuse.formats.indexer import ROPE_WIDTH, WIDTH
from mlafuse.fusions.moe_sum.bench import SCALE
from mlafuse.fusions.silu_quant.spec import GROUP
from mlafuse.fusions.steps import Steps
from mlafuse.runtime import reference
from mlafuse.runtime.quantiser import FP8_DTYPES
from mlafuse.runtime.rotary import Rotary, rotate
from mlafuse.runtime.workload import EPS, PAGE, Inputs, Workload

_compile = partial(torch.compile, fullgraph=True)


def _quantised(x: Tensor, size: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    groups = x.float().unflatten(1, (-1, size))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10) / FP8_DTYPES[dtype]
    return reference.to_fp8(groups / scales, dtype).flatten(1), scales[..., 0]


def _norm_quant(
    work: Workload, x: Tensor, weight: Tensor, residual: Tensor | None
) -> tuple[Tensor, ...]:
    total = x if residual is None else x.float() + residual
    normed = reference.rms_norm(total, weight, EPS, x.dtype)
    kept = () if residual is None else (total.to(x.dtype),)
    if work.quant == Quant.NONE:
        return normed, *kept
    return *_quantised(normed, work.quant.group_size or x.shape[1], work.fp8), *kept


def _store(layout: CacheLayout, cache: Tensor, slots: Tensor, latent: Tensor, rope: Tensor) -> None:
    if layout == CacheLayout.DS_MLA:
        parts = *_quantised(latent, TILE, torch.float8_e4m3fn), rope.contiguous()
        rows = torch.cat([part.view(torch.uint8) for part in parts], 1)
    else:
        rows = torch.cat([latent, rope], 1)
    cache[slots] = reference.to_fp8(rows, cache.dtype) if layout == CacheLayout.FP8 else rows


def _keys_and_query(
    work: Workload,
    rotary: Rotary,
    target: tuple[Tensor, Tensor],
    weights: tuple[Tensor, Tensor | None],
    *tensors: Tensor,
) -> tuple[Tensor, ...]:
    (query, latent, rope), (norm_weight, w_uk) = tensors, weights
    latent = reference.rms_norm(latent, norm_weight, EPS, latent.dtype)
    rope = rotate(rope[:, None], rotary)[:, 0]
    _store(work.layout, *target, latent, rope)
    nope, turning = query.tensor_split([work.shape.qk_nope_head_dim], -1)
    rotated = rotate(turning, rotary)
    if w_uk is None:
        return latent, rope, rotated
    joined = torch.cat([torch.bmm(nope.transpose(0, 1), w_uk).transpose(0, 1), rotated], -1)
    return (reference.to_fp8(joined, work.fp8) if work.layout == CacheLayout.FP8 else joined,)


def _concat_k(nope: Tensor, rope: Tensor) -> Tensor:
    return torch.cat([nope, rope[:, None].expand(-1, nope.shape[1], -1)], -1)


def _gather(cache: Tensor, slots: Tensor, out: Tensor) -> None:
    out[slots] = cache[slots].to(out.dtype)


def _indexer(fp8: torch.dtype, rotary: Rotary, slots: Tensor, *tensors: Tensor) -> object:
    query, key, weights, norm_weight, bias, values, scales = tensors

    def prepared(heads: Tensor) -> tuple[Tensor, Tensor]:
        turning, rest = heads.float().tensor_split([ROPE_WIDTH], -1)
        rotated = torch.cat([rotate(turning, rotary), rest], -1)
        return _quantised(rotated.flatten(1), WIDTH, fp8)

    key, key_scales = prepared(
        torch.layer_norm(key.float(), (WIDTH,), norm_weight, bias, EPS)[:, None]
    )
    values[slots // PAGE, slots % PAGE] = key
    scales[slots // PAGE, slots % PAGE] = key_scales[:, 0]
    query, query_scales = prepared(query)
    return query, weights * query_scales * (WIDTH * weights.shape[1]) ** -0.5


def _silu_quant(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    gate, up = x.chunk(2, 1)
    return _quantised(torch.nn.functional.silu(gate) * up, GROUP, dtype)


def _moe_sum(routed: Tensor, shared: Tensor) -> Tensor:
    return (routed.float().sum(1) * SCALE + shared).to(shared.dtype)


class Compiled(Steps):
    """Dynamo specialises on the first batch size, and goes dynamic at the second."""

    def __init__(self, work: Workload) -> None:
        super().__init__(work)
        torch._dynamo.config.recompile_limit = 32
        self._norm_quant, self._store = _compile(_norm_quant), _compile(_store)
        self._keys_and_query = _compile(_keys_and_query)
        self._concat_k, self._gather = _compile(_concat_k), _compile(_gather)
        self._indexer = _compile(_indexer)
        self._silu_quant, self._moe_sum = _compile(_silu_quant), _compile(_moe_sum)

    def _normed(self, x: Tensor, weight: Tensor, residual: Tensor | None) -> tuple[Tensor, ...]:
        # A model's widths are constants to its compiler.
        for tensor in filter(torch.is_tensor, (x, weight, residual)):
            torch._dynamo.mark_static(tensor, tensor.dim() - 1)
        return self._norm_quant(self.work, x, weight, residual)

    def norm_quant(self, x: Tensor, weight: Tensor, residual: Tensor | None = None) -> Tensor:
        return self._normed(x, weight, residual)[0]

    def input_norm(self, given: Inputs) -> object:
        """The sum is a new tensor. Were it dropped, every call would write the same cache lines."""
        return self._normed(*given.hidden)

    def store(self, given: Inputs, latent: Tensor, rope: Tensor) -> None:
        self._store(self.work.layout, given.cache.flatten(0, 1), given.slots, latent, rope)

    def keys_and_query(self, given: Inputs, query: Tensor, latent: Tensor, rope: Tensor) -> object:
        weights = given.norm_weights[1], given.w_uk if given.decodes else None
        rotary, target = Rotary(*given.rotary, False), (given.cache.flatten(0, 1), given.slots)
        return self._keys_and_query(self.work, rotary, target, weights, query, latent, rope)

    def concat_k(self, given: Inputs) -> Tensor:
        return self._concat_k(given.own_keys, given.latents[:, -given.widths[2] :])

    def silu_quant(self, given: Inputs) -> Tensor:
        return self._silu_quant(given.gate_up, self.work.fp8)[0]

    def moe_sum(self, given: Inputs) -> Tensor:
        return self._moe_sum(*given.expert_outputs)

    def gather_kv(self, given: Inputs) -> object:
        return self._gather(given.cache.flatten(0, 1), given.slots, given.live[2].flatten(0, 1))

    def indexer(self, given: Inputs) -> object:
        """The cache's values and scales are tensors of their own, as views would be copied."""
        *tensors, table, _ = given.index
        rotary = Rotary(given.rotary[0], table, True)
        return self._indexer(self.work.fp8, rotary, given.slots, *tensors, *given.index_parts)


VARIANTS = (Compiled,)
