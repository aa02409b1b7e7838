"""A built-in MLA layer, computed with the fused ops and, step by step, without them."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention

from mlafuse import ops
from mlafuse.formats import Activation, CacheLayout, Quant
from mlafuse.formats.cache import TILE
from mlafuse.runtime.quantiser import FP8_DTYPES
from mlafuse.runtime.readback import dequantise, empty_cache, read_cache
from mlafuse.runtime.scratch import Scratch

# A quarter of DeepSeek-V3's widths before the latents, and its own after them.
HIDDEN, Q_RANK, LATENT, HEADS, NOPE, ROPE, VALUE = 1792, 384, 512, 4, 128, 64, 128
TOKENS, EPS, STATIC_SCALE, CACHE_SCALE = 40, 1e-6, 0.02, 0.05


class Layer:
    """Random weights and one sequence. Both forward passes return three tensors: the residual,
    attention as prefill computes it, and attention as decode computes it from the cache."""

    def __init__(
        self,
        form: Activation,
        layout: CacheLayout,
        dtype: torch.dtype,
        fp8: torch.dtype,
        device: torch.device,
    ) -> None:
        random = Scratch(device, dtype, fp8).random
        self.form, self.layout, self.dtype, self.fp8, self.device = form, layout, dtype, fp8, device
        self.x, self.residual = random(TOKENS, HIDDEN), random(TOKENS, HIDDEN)
        self.input_norm, self.q_norm, self.kv_norm = (
            1 + random(width, spread=0.2) for width in (HIDDEN, Q_RANK, LATENT)
        )
        self.a_proj = random(Q_RANK + LATENT + ROPE, HIDDEN, spread=HIDDEN**-0.5)
        self.q_b_proj = random(HEADS * (NOPE + ROPE), Q_RANK, spread=Q_RANK**-0.5)
        self.kv_b_proj = random(HEADS, NOPE + VALUE, LATENT, spread=LATENT**-0.5)
        self.positions = torch.arange(TOKENS, device=device)
        frequencies = 1e4 ** -torch.linspace(0, 1, ROPE // 2, device=device)
        angles = self.positions[:, None] * frequencies
        self.cos_sin = torch.cat([angles.cos(), angles.sin()], -1)

    def fused(self) -> tuple[Tensor, Tensor, Tensor]:
        """With the ops."""
        residual = self.residual.clone()
        latents = self._project(self._norm_quant(self.x, self.input_norm, residual), self.a_proj)
        q_latent, latent, rope = latents.split([Q_RANK, LATENT, ROPE], -1)
        query = self._project(self._norm_quant(q_latent, self.q_norm), self.q_b_proj)
        query = query.view(TOKENS, HEADS, NOPE + ROPE)
        cache = empty_cache(self.layout, 5, 8, LATENT, ROPE, self.dtype, self.fp8).to(self.device)
        absorbed = query.new_empty(TOKENS, HEADS, LATENT + ROPE)
        normed, rotated = torch.empty_like(latent), torch.empty_like(rope)
        inputs = query, latent, rope, self.kv_norm, EPS
        rope_store = partial(
            ops.rope_store, *inputs, positions=self.positions, cos_sin=self.cos_sin
        )
        rope_store(
            cache=cache,
            slots=self.positions.flip(0),
            layout=self.layout,
            scale=torch.tensor(CACHE_SCALE, device=self.device),
            w_uk=self.kv_b_proj[:, :NOPE],
            decode_query=absorbed,
        )
        rope_store(latent_out=normed, rope_out=rotated)
        nope, values = self._expand(normed)
        stored = torch.cat(read_cache(cache, self.layout, LATENT), -1).flip(0)
        stored *= CACHE_SCALE if self.layout == CacheLayout.FP8 else 1
        return (
            residual,
            _attend(query, ops.concat_k(nope, rotated), values),
            _decode(absorbed, stored),
        )

    def unfused(self) -> tuple[Tensor, Tensor, Tensor]:
        """In plain PyTorch."""
        residual = self.x.float() + self.residual.float()
        latents = self._project(self._rounded(self._norm(residual, self.input_norm)), self.a_proj)
        q_latent, latent, rope = latents.split([Q_RANK, LATENT, ROPE], -1)
        query = self._project(self._rounded(self._norm(q_latent, self.q_norm)), self.q_b_proj)
        q_nope, q_rope = query.view(TOKENS, HEADS, NOPE + ROPE).split([NOPE, ROPE], -1)
        q_rope, rope = self._rotate(q_rope), self._rotate(rope[:, None])
        latent = self._norm(latent, self.kv_norm)
        nope, values = self._expand(latent)
        keys = torch.cat([nope, rope.expand(-1, HEADS, -1)], -1)
        if self.layout == CacheLayout.FP8:
            latent, rope = (_through(part, CACHE_SCALE, self.fp8) for part in (latent, rope))
        elif self.layout == CacheLayout.DS_MLA:
            latent = _through_groups(latent, TILE, True, torch.float8_e4m3fn)
        absorbed = torch.einsum("thn,hnl->thl", q_nope.float(), self.kv_b_proj[:, :NOPE].float())
        return (
            residual.to(self.dtype),
            _attend(torch.cat([q_nope, q_rope], -1), keys, values),
            _decode(torch.cat([absorbed, q_rope], -1), torch.cat([latent, rope[:, 0]], -1)),
        )

    def _norm_quant(self, x: Tensor, weight: Tensor, residual: Tensor | None = None) -> Tensor:
        scale = STATIC_SCALE if self.form.quant == Quant.FP8_STATIC else None
        values, scales = ops.norm_quant(x, weight, EPS, self.form, residual, scale=scale)
        return values if scales is None else dequantise(values, scales, self.form)

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return rms_norm(x.float(), weight.shape, weight.float(), EPS).to(self.dtype)

    def _rounded(self, x: Tensor) -> Tensor:
        """`x` as the projection sees it after quantisation."""
        quant = self.form.quant
        if quant == Quant.NONE:
            return x
        if quant == Quant.FP8_STATIC:
            return _through(x, STATIC_SCALE, self.fp8)
        return _through_groups(x, quant.group_size or x.shape[1], self.form.ue8m0, self.fp8)

    def _project(self, x: Tensor, weight: Tensor) -> Tensor:
        return linear(x.float(), weight.float()).to(self.dtype)

    def _expand(self, latent: Tensor) -> tuple[Tensor, ...]:
        heads = self._project(latent, self.kv_b_proj.flatten(0, 1)).view(TOKENS, HEADS, -1)
        return tuple(heads.split([NOPE, VALUE], -1))

    def _rotate(self, x: Tensor) -> Tensor:
        pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)).contiguous())
        turned = pairs * torch.complex(*self.cos_sin[:, None].chunk(2, -1))
        return torch.view_as_real(turned).flatten(-2).to(self.dtype)


def _through(x: Tensor, scale: Tensor | float, fp8: torch.dtype) -> Tensor:
    return (x.float() / scale).clamp(-FP8_DTYPES[fp8], FP8_DTYPES[fp8]).to(fp8).float() * scale


def _through_groups(x: Tensor, size: int, ue8m0: bool, fp8: torch.dtype) -> Tensor:
    groups = x.float().unflatten(1, (-1, size))
    scales = groups.abs().amax(-1, keepdim=True) / FP8_DTYPES[fp8]
    return _through(groups, scales.log2().ceil().exp2() if ue8m0 else scales, fp8).flatten(1)


def _attend(query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    q, k, v = (tensor.float().transpose(0, 1) for tensor in (query, keys, values))
    return scaled_dot_product_attention(q, k, v, is_causal=True, scale=(NOPE + ROPE) ** -0.5)


def _decode(absorbed: Tensor, stored: Tensor) -> Tensor:
    keys = stored[:, None].expand(-1, HEADS, -1)
    return _attend(absorbed, keys, keys[..., :LATENT])
