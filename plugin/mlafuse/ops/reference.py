"""The ops in plain PyTorch. This file is their specification."""

from dataclasses import replace

import torch
from torch import Tensor

from mlafuse.formats import CacheLayout, Ownership, Quant, ScaleLayout
from mlafuse.formats.activation import SWIZZLE_ROWS
from mlafuse.formats.cache import TILE
from mlafuse.formats.indexer import ROPE_WIDTH, WIDTH
from mlafuse.ops.calls import Gather, Indexer, NormQuant, RopeStore, Rotary, Store
from mlafuse.ops.quantiser import FP8_DTYPES, LARGEST_MAGNITUDE, Arithmetic, Quantiser


def rms_norm(x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    """Computed in float32 and rounded once."""
    x = x.float()
    return (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight.float()).to(dtype)


def to_fp8(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds to nearest even and saturates."""
    return x.clamp(-FP8_DTYPES[dtype], FP8_DTYPES[dtype]).to(dtype)


def quantise(x: Tensor, group_size: int, quantiser: Quantiser) -> tuple[Tensor, Tensor]:
    """FP8 values like `x`, and one float32 scale for each group of a row."""
    groups = x.float().unflatten(-1, (-1, group_size))
    magnitude = groups.abs().nan_to_num(0).amax(-1, keepdim=True)
    magnitude = magnitude.clamp(quantiser.magnitude_floor, LARGEST_MAGNITUDE)
    # A tensor, because on a GPU torch divides by a number through its reciprocal.
    limit = torch.full_like(magnitude, quantiser.limit)
    if quantiser.arithmetic == Arithmetic.MULTIPLIER:
        multiplier = magnitude.reciprocal() * limit
        scale, values = multiplier.reciprocal(), groups * multiplier
    else:
        # A GPU's fast reciprocal may be a unit off this one, and then rounds a tie the other way.
        fast = quantiser.arithmetic >= Arithmetic.FAST_RECIPROCAL
        scale = magnitude * limit.reciprocal() if fast else magnitude / limit
        scale = scale.clamp(min=quantiser.scale_floor)
        if quantiser.power_of_two:
            scale = ((scale.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
        if quantiser.arithmetic == Arithmetic.FAST_MULTIPLIER:
            values = groups * (limit * magnitude.reciprocal())
        else:
            divides = quantiser.arithmetic == Arithmetic.DIVIDE
            values = groups / scale if divides else groups * scale.reciprocal()
    return to_fp8(values, quantiser.dtype).flatten(-2), scale.squeeze(-1)


def pack_exponents(scales: Tensor) -> Tensor:
    """Four powers of two to an int32, the first in its lowest byte; missing ones are 0."""
    exponents = (scales.view(torch.int32) >> 23).to(torch.uint8)
    words = exponents.new_zeros(scales.shape[0], (scales.shape[1] + 3) // 4, 4)
    words.flatten(1)[:, : scales.shape[1]] = exponents
    return words.view(torch.int32).squeeze(-1)


def to_fp4(x: Tensor) -> Tensor:
    """E2M1, rounded to nearest even and saturated. Of two values, the first takes the low bits."""
    size = x.abs().nan_to_num(6).clamp(max=6)
    # The codes count halves up to 2, ones up to 4, and then twos.
    above = torch.where(size < 4, size.round() + 2, (size / 2).round() + 4)
    codes = torch.where(size < 2, (size * 2).round(), above)
    codes = codes.to(torch.uint8) | x.signbit().to(torch.uint8) << 3
    return codes[..., 0::2] | codes[..., 1::2] << 4


def microscale(x: Tensor, quant: Quant, global_scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """The values of `x` in a microscaling format, and a scale of one byte for each block.

    FP4 has no NaN, so in all three a block that holds one becomes zeros under a scale of NaN.
    """
    blocks = x.float().unflatten(-1, (-1, quant.block_size))
    holds_nan = blocks.isnan().any(-1, keepdim=True)
    blocks = blocks.masked_fill(holds_nan, 0)
    magnitude = blocks.abs().amax(-1, keepdim=True)
    if quant == Quant.NVFP4:
        factor = magnitude.new_ones(1) if global_scale is None else global_scale.view(1)
        scales = to_fp8(factor * (magnitude * (1 / 6)), torch.float8_e4m3fn)
        # The hosts' kernels, and ours, take a GPU's approximate reciprocals here.
        unit = scales.float() * factor.reciprocal()
        inverse = torch.where(scales.float() == 0, 0, unit.reciprocal())
    else:
        # MXFP8 takes the least power of two under which the block fits. MXFP4 brings its largest
        # value to between 3.5 and 7. Both round the exponent up at a significand of 1.75.
        carry, largest = (0x200000, 2) if quant.is_fp4 else (0x1FFFFF, 8)
        exponents = (((magnitude.view(torch.int32) + carry) >> 23) - largest).clamp(min=0)
        scales, inverse = exponents.to(torch.uint8), ((254 - exponents) << 23).view(torch.float32)
    nan_code = 0x7F if quant == Quant.NVFP4 else 0xFF
    scales = scales.view(torch.uint8).masked_fill(holds_nan, nan_code).view(scales.dtype)
    values = (blocks * inverse).flatten(-2)
    return to_fp4(values) if quant.is_fp4 else to_fp8(values, torch.float8_e4m3fn), scales[..., 0]


def swizzle(scales: Tensor) -> Tensor:
    """Scales of one byte, padded and in the order of ScaleLayout.SWIZZLED."""
    rows, columns = scales.shape
    padding = 0, -columns % 4, 0, -rows % SWIZZLE_ROWS
    padded = torch.nn.functional.pad(scales.view(torch.uint8), padding)
    tiles = padded.view(-1, 4, 32, padded.shape[1] // 4, 4).transpose(1, 3)
    return tiles.reshape(padded.shape).view(scales.dtype)


def norm_quant(call: NormQuant) -> None:
    """The norm sees the sum before it is rounded; the quantiser sees the rounded norm."""
    x, form = call.x.float(), call.form
    if call.residual is not None and call.total is not None:
        x = x + call.residual.float()
        call.total.copy_(x)
    normed = rms_norm(x, call.weight, call.eps, call.x.dtype)
    if call.normed is not None:
        call.normed.copy_(normed)
    if call.quantised is None or call.scales is None:
        return
    if form.quant == Quant.FP8_STATIC:
        values = to_fp8(normed.float() * call.scales.reciprocal().view(1), call.quantiser.dtype)
    elif form.quant.block_size:
        values, scales = microscale(normed, form.quant, call.global_scale)
        call.scales.copy_(swizzle(scales) if form.layout == ScaleLayout.SWIZZLED else scales)
    else:
        values, scales = quantise(normed, form.quant.group_size or x.shape[1], call.quantiser)
        call.scales.copy_(pack_exponents(scales) if form.layout == ScaleLayout.PACKED else scales)
    call.quantised.copy_(values)


def rotate(x: Tensor, rotary: Rotary | None) -> Tensor:
    """RoPE on [tokens, heads, width]. A position outside the table takes its nearest row."""
    if rotary is None or not x.shape[-1]:
        return x
    positions, table, neox = rotary
    cos, sin = table[positions.clamp(0, len(table) - 1), None].float().chunk(2, -1)
    a, b = x.float().chunk(2, -1) if neox else (x[..., 0::2].float(), x[..., 1::2].float())
    pairs = a * cos - b * sin, b * cos + a * sin
    return torch.stack(pairs, -2 if neox else -1).flatten(-2).to(x.dtype)


def cache_rows(latent: Tensor, rope: Tensor, store: Store) -> Tensor:
    """Each token's row, as bytes."""
    if store.layout == CacheLayout.DS_MLA:
        fields = [*quantise(latent, TILE, store.quantiser), rope.bfloat16()]
        return torch.cat(
            [each.contiguous().view(torch.uint8) for each in fields if each.numel()], 1
        )
    row = torch.cat([latent, rope], 1)
    if store.layout == CacheLayout.FP8:
        values = row.float() if store.scale is None else row.float() / store.scale.view(1)
        row = to_fp8(values, store.quantiser.dtype)
    return row.view(torch.uint8)


def _scatter(rows: Tensor, cache: Tensor, slots: Tensor, ownership: Ownership) -> None:
    capacity = cache.shape[0] * cache.shape[1]
    if not capacity:
        return
    # Dropping the skipped tokens would synchronise. They repeat a stored token's write instead,
    # and when no token is stored, all of them write back what is there.
    reserved, ranks, rank = ownership
    stored = (slots >= reserved) & (slots < capacity * ranks) & (slots % ranks == rank)
    source = torch.where(
        stored, torch.arange(len(slots), device=slots.device), stored.int().argmax()
    )
    slots = (slots[source] // ranks).clamp(0, capacity - 1)
    where = slots // cache.shape[1], slots % cache.shape[1]
    cache[where] = torch.where(stored[source, None], rows[source], cache[where])


def rope_store(call: RopeStore) -> None:
    """Decode tokens' query goes to `decode.out`; the others' is rotated in place."""
    latent, rope = call.latent, rotate(call.rope[:, None], call.rotary)[:, 0]
    if call.weight is not None:
        plain = call.store is None or call.store.layout == CacheLayout.PLAIN
        dtype = latent.dtype if call.round_latent or plain else torch.float32
        latent = rms_norm(latent, call.weight, call.eps, dtype)
    if call.store and call.store.slots.numel():
        store, rows = call.store, cache_rows(latent, rope, call.store)
        _scatter(rows, store.cache.view(torch.uint8), store.slots, store.ownership)
    if call.latent_out is not None:
        call.latent_out.copy_(latent)
    if call.rope_out is not None:
        call.rope_out.copy_(rope)
    if call.query is None:
        return
    nope_width = call.query.shape[2] - rope.shape[1]
    rotated = rotate(call.query[..., nope_width:], call.rotary)
    decodes = len(call.decode.out) if call.decode else 0
    if call.decode:
        w_uk, out, scale = call.decode
        nope = call.query[:decodes, :, :nope_width]
        absorbed = torch.einsum("thn,hnl->thl", nope.float(), w_uk.float()).to(nope.dtype)
        rows = torch.cat([absorbed, rotated[:decodes]], -1)
        if scale is not None:
            rows = to_fp8(rows.float() * scale.reciprocal().view(1), out.dtype)
        out.copy_(rows)
    call.query[decodes:, :, nope_width:] = rotated[decodes:].clone()


def hadamard(x: Tensor) -> Tensor:
    """The orthonormal Walsh-Hadamard transform of the last dimension."""
    width = x.shape[-1]
    for bit in range(width.bit_length() - 1):
        low, high = x.unflatten(-1, (-1, 2, 1 << bit)).unbind(-2)
        x = torch.stack([low + high, low - high], -2).flatten(-3)
    return x * width**-0.5


def _index_heads(x: Tensor, call: Indexer) -> tuple[Tensor, Tensor]:
    """Float32 [tokens, heads, width], rotated and quantised, and a scale for each head."""

    def rounded(values: Tensor) -> Tensor:
        return values.to(call.query.dtype).float() if call.hadamard else values

    x = rounded(x)
    x = rounded(torch.cat([rotate(x[..., :ROPE_WIDTH], call.rotary), x[..., ROPE_WIDTH:]], -1))
    values, scales = quantise(rounded(hadamard(x)) if call.hadamard else x, WIDTH, call.quantiser)
    return values, scales.squeeze(-1)


def indexer(call: Indexer) -> None:
    """Without the Hadamard transform, nothing is rounded before FP8. With it, as in SGLang, every
    step is, and the keys' scales are never powers of two."""
    values, scales = _index_heads(call.query.float(), call)
    call.query_out.copy_(values)
    weights = call.weights.float() * scales * call.softmax_scale
    call.weights_out.copy_(weights * call.query.shape[1] ** -0.5)
    if call.selection is not None:
        call.selection.fill_(-1)
    if call.cache is None or call.slots is None or not call.slots.numel():
        return
    key = torch.layer_norm(call.key.float(), (WIDTH,), call.norm_weight, call.norm_bias, call.eps)
    rule = replace(call.quantiser, power_of_two=False) if call.hadamard else call.quantiser
    values, scales = _index_heads(key[:, None], call._replace(quantiser=rule))
    pages, rows = call.cache.flatten(1), call.cache.shape[1]
    for field, area in (values[:, 0], pages[:, : rows * WIDTH]), (scales, pages[:, rows * WIDTH :]):
        data = field.contiguous().view(torch.uint8)
        _scatter(data, area.unflatten(1, (rows, data.shape[1])), call.slots, Ownership())


def concat_k(nope: Tensor, rope: Tensor, out: Tensor) -> None:
    """Every head gets the token's one RoPE part."""
    torch.cat([nope, rope[:, None].expand(-1, nope.shape[1], -1)], -1, out=out)


def gather_kv(call: Gather) -> None:
    """Live rows, widened. With as many live tokens as slots, every row."""
    cache, table, starts, out = call
    pages, page_size, _ = cache.shape
    tokens = torch.arange(table.shape[1] * page_size, device=cache.device)
    page = table[:, tokens // page_size].long()
    live = (tokens < starts.diff()[:, None]) & (page >= 0) & (page < pages)
    # Selecting the live ones would synchronise, so the others mark a spare slot.
    slots = torch.where(live, page * page_size + tokens % page_size, pages * page_size)
    marked = (starts[-1] >= pages * page_size).repeat(pages * page_size + 1)
    marked.index_fill_(0, slots.flatten(), True)
    out.copy_(torch.where(marked[:-1].view(pages, page_size, 1), cache.to(out.dtype), out))
