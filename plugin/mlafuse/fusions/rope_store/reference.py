"""`rope_store` in plain PyTorch. This file is its specification."""

import torch
from torch import Tensor

from mlafuse.formats import CacheLayout, PageLayout
from mlafuse.formats.cache import TILE, V4_SCALE_BYTES, V4_TILE, V4_VALUE_BYTES
from mlafuse.fusions.rope_store.call import RopeStore, Store
from mlafuse.runtime.reference import quantise, rms_norm, scatter, to_fp8
from mlafuse.runtime.rotary import rotate


def cache_rows(latent: Tensor, rope: Tensor, store: Store) -> Tensor:
    """Each token's row, as bytes."""
    if store.layout == CacheLayout.DS_MLA:
        fields = [*quantise(latent, TILE, store.quantiser), rope.bfloat16()]
        return torch.cat(
            [field.contiguous().view(torch.uint8) for field in fields if field.numel()], 1
        )
    row = torch.cat([latent, rope], 1)
    if store.layout == CacheLayout.FP8:
        values = row.float() if store.scale is None else row.float() / store.scale.view(1)
        row = to_fp8(values, store.quantiser.dtype)
    return row.view(torch.uint8)


def _store_v4(latent: Tensor, rope: Tensor, store: Store) -> None:
    """Write each token's values to the front of its page, and its scales behind all the values."""
    rule, tiles = store.quantiser, latent.float().unflatten(1, (-1, V4_TILE))
    # NaN is left out of the scale, and infinity counts as the largest float32.
    largest = tiles.abs().nan_to_num(0).amax(-1, keepdim=True).clamp(min=rule.magnitude_floor)
    least_scale = largest / torch.full_like(largest, rule.limit)
    exponents = (least_scale.view(torch.int32) + 0x7FFFFF) >> 23
    codes = to_fp8(tiles / (exponents << 23).view(torch.float32), rule.dtype).flatten(1)
    values = torch.cat([codes.view(torch.uint8), rope.bfloat16().view(torch.uint8)], 1)
    scales = torch.nn.functional.pad(exponents.flatten(1), (0, 1)).to(torch.uint8)

    pages, block_size = store.cache.view(torch.uint8).flatten(1), store.cache.shape[1]
    parts = pages.split([block_size * V4_VALUE_BYTES, block_size * V4_SCALE_BYTES], 1)
    for rows, part in zip((values, scales), parts, strict=True):
        scatter(rows, part.unflatten(1, (block_size, rows.shape[1])), store.slots, store.ownership)


def rope_store(call: RopeStore) -> None:
    """Decode tokens' query goes to `decode.out`; the others' is rotated in place."""
    latent, rope = call.latent, rotate(call.rope[:, None], call.rotary)[:, 0]
    if call.weight is not None:
        plain = call.store is None or call.store.layout == CacheLayout.PLAIN
        dtype = latent.dtype if call.round_latent or plain else torch.float32
        latent = rms_norm(latent, call.weight, call.eps, dtype)
    if call.store and call.store.slots.numel():
        store = call.store
        if store.layout == PageLayout.DS_V4:
            _store_v4(latent, rope, store)
        else:
            rows = cache_rows(latent, rope, store)
            scatter(rows, store.cache.view(torch.uint8), store.slots, store.ownership)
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
