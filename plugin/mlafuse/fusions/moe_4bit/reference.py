"""`int4_moe_block` and `mxfp4_moe_block` in plain PyTorch."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import silu

from mlafuse.formats import int4, mxfp4
from mlafuse.fusions.moe.call import Mlp
from mlafuse.fusions.moe.reference import dequantised, finish, route
from mlafuse.fusions.moe_4bit.call import (
    Block,
    InterleavedMxfp4Experts,
    Mxfp4Experts,
    TiledMxfp4Experts,
)

# In one of FlashInfer's words, the bits of four pairs' first codes, from mantissa to sign. The
# second code of a pair lies 16 bits higher.
_INTERLEAVED_BITS = (6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (13, 10, 11, 14)


def _nibbles(words: Tensor) -> Tensor:
    return words[..., None] >> torch.arange(0, 32, 4, device=words.device) & 15


def _by_output(scales: Tensor) -> Tensor:
    """[outputs, groups, 1] in float32. Of each 64 outputs, 8 i + quad is stored at 8 quad + i."""
    return scales.float().unflatten(1, (-1, 8, 8)).mT.flatten(1).T[..., None]


def _untiled(tiles: Tensor) -> Tensor:
    """The codes in Marlin's tiles, as [outputs, groups, 32]."""
    # An input is 16 rows + 8 later + 2 pair + odd.
    # An output is 64 block + 16 band + 8 lower + quad.
    rows, block, quad, pair, band, odd, lower, later = range(8)
    nibbles = _nibbles(tiles).view(len(tiles), -1, 8, 4, 4, 2, 2, 2)
    codes = nibbles.permute(block, band, lower, quad, rows, later, pair, odd)
    return codes.reshape(tiles.shape[1] // 2, -1, int4.GROUP)


def _magnitudes(codes: Tensor) -> Tensor:
    """Of e2m1 codes."""
    exponents, mantissas = codes >> 1 & 3, codes & 1
    return torch.where(exponents > 0, (2 + mantissas) << exponents, 2 * mantissas) / 4


def _scaled(codes: Tensor, exponents: Tensor) -> Tensor:
    """[outputs, inputs] from e2m1 codes [outputs, groups, 32] and each group's e8m0 exponent."""
    values = torch.where(codes > 7, -1, 1) * _magnitudes(codes)
    return (values * (exponents - 127.0).exp2()).flatten(1)


def widened_int4(tiles: Tensor, scales: Tensor) -> Tensor:
    """One expert's matrix [outputs, inputs] in float32."""
    return ((_untiled(tiles) - int4.ZERO) * _by_output(scales)).flatten(1)


def widened_tiled_mxfp4(tiles: Tensor, scales: Tensor) -> Tensor:
    """The same from MXFP4. Of each four scales in a row, Marlin swaps the middle two."""
    exponents = scales.view(torch.uint8).unflatten(1, (-1, 2, 2)).mT
    return _scaled(_untiled(tiles), _by_output(exponents.flatten(1)))


def widened_interleaved_mxfp4(codes: Tensor, scales: Tensor) -> Tensor:
    """The same from FlashInfer's layout."""
    halves = codes.contiguous().view(torch.int16)
    pairs = halves.new_zeros(len(_INTERLEAVED_BITS), *halves.shape)
    for nibbles, bits in zip(pairs, _INTERLEAVED_BITS, strict=True):
        for place, bit in enumerate(bits):
            nibbles |= (halves >> bit & 1) << place
    # An input is 32 group + 16 half + 8 later + 2 pair + odd.
    # An output is 16 band + 8 lower + quad.
    later, lower, band, half, quad, group, pair, odd = range(8)
    found = pairs.view(2, 2, len(codes) // 16, 2, 8, -1, 4, 2)
    found = found.permute(band, lower, quad, group, half, later, pair, odd)
    # A block of scales has 4 groups of 64 outputs: for each of a band's rows, those of every band.
    tile, block, row, band, group = range(5)
    exponents = scales.view(torch.uint8).unflatten(1, (-1, 16, 4, 4))
    exponents = exponents.permute(tile, band, row, block, group).reshape(len(codes), -1, 1)
    return _scaled(found.reshape(len(codes), -1, mxfp4.GROUP), exponents)


def widened_mxfp4(words: Tensor, scales: Tensor, factor: Tensor) -> Tensor:
    """The same from Humming's packing."""
    nibbles = _nibbles(words)
    magnitudes = _magnitudes(nibbles)
    # A word's magnitude 4 later + i has its sign in nibble 2 i + later.
    negative = (nibbles > 7).unflatten(-1, (4, 2)).mT.flatten(-2)
    # An input is 64 rows + 32 group + 16 later + 4 part + i. An output is 16 band + 8 lower + quad.
    rows, band, quad, part, group, lower, later, i = range(8)
    values = torch.where(negative, -magnitudes, magnitudes).view(len(words), -1, 8, 4, 2, 2, 2, 4)
    values = values.permute(band, lower, quad, rows, group, later, part, i)
    if factor.dim():  # Of each 32 outputs, 8 j + 2 i + odd is stored at 8 i + 2 j + odd.
        factor = factor.unflatten(0, (-1, 4, 4, 2)).transpose(1, 2).reshape(-1, 1, 1)
    scales = _by_output(scales.view(torch.uint8)).exp2() * factor.float()
    return (values.reshape(len(scales), -1, mxfp4.GROUP) * scales).flatten(1)


def _through(call: Block, x: Tensor, gate_up: Tensor, down: Tensor, gain: Tensor | float) -> Tensor:
    """Weights are never rounded. The activations between the projections are, to 16 bits."""
    gate, up = (x.float() @ gate_up.float().T).chunk(2, -1)
    activations = silu(gate.clamp(max=call.limit)) * up.clamp(-call.limit, call.limit)
    return (activations * gain).to(x.dtype).float() @ down.float().T


def _shared(call: Block) -> Tensor:
    if not (shared := call.shared):
        return torch.zeros_like(call.x, dtype=torch.float32)
    gate_up, down = shared.gate_up, shared.down
    if isinstance(shared, Mlp):
        gate_up = dequantised(gate_up, shared.gate_up_scale)
        down = dequantised(down, shared.down_scale)
    return _through(call, call.x, gate_up, down, gain=1.0)


def moe_block(call: Block) -> None:
    """The experts are summed in float32. A padded row chooses none, and gives zeros."""
    readers: dict[type, Callable[..., Tensor]] = {
        Mlp: widened_int4,
        Mxfp4Experts: widened_mxfp4,
        TiledMxfp4Experts: widened_tiled_mxfp4,
        InterleavedMxfp4Experts: widened_interleaved_mxfp4,
    }
    widened = readers[type(call.routed)]
    # PyTorch does not index e8m0.
    stored = [part.view(torch.uint8) if part.itemsize == 1 else part for part in call.routed]
    half = len(stored) // 2  # of the tensors are of the gate and the up projection
    total, (ids, gains) = _shared(call), route(call.x, call.router)
    for token, chosen in enumerate(ids):
        for gain, *expert in zip(gains[token], *(part[chosen] for part in stored), strict=True):
            gate_up, down = widened(*expert[:half]), widened(*expert[half:])
            if isinstance(call.routed, InterleavedMxfp4Experts):  # Its gate comes second.
                gate_up = gate_up.roll(call.width, 0)
            total[token] += _through(call, call.x[token], gate_up, down, gain)
    finish(total, ids, call.router)
    call.out.copy_(total)
