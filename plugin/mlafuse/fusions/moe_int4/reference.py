"""`int4_moe_block` in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn.functional import silu

from mlafuse.formats.int4 import GROUP, TILE_OUTPUTS, ZERO
from mlafuse.fusions.moe.reference import finish, route
from mlafuse.fusions.moe_int4.call import Block


def widened(tiles: Tensor, scales: Tensor) -> Tensor:
    """One expert's matrix [outputs, inputs] in float32."""
    outputs = scales.shape[1]
    nibbles = tiles[..., None] >> torch.arange(0, 32, 4, device=tiles.device) & 15
    # An input is 16 rows + 8 later + 2 pair + odd.
    # An output is 64 block + 16 word + 8 lower + quad.
    rows, block, quad, pair, word, odd, lower, later = range(8)
    nibbles = nibbles.view(len(tiles), outputs // TILE_OUTPUTS, 8, 4, 4, 2, 2, 2)
    codes = nibbles.permute(block, word, lower, quad, rows, later, pair, odd)
    by_output = scales.unflatten(1, (-1, 8, 8)).mT.reshape(-1, outputs).T
    return ((codes.reshape(outputs, -1, GROUP) - ZERO) * by_output.float()[..., None]).flatten(1)


def _through(x: Tensor, gate_up: Tensor, down: Tensor, gain: Tensor | float = 1.0) -> Tensor:
    """Weights are never rounded. The activations between the projections are, to 16 bits."""
    gate, up = (x.float() @ gate_up.float().T).chunk(2, -1)
    return (silu(gate) * up * gain).to(x.dtype).float() @ down.float().T


def int4_moe_block(call: Block) -> None:
    """The experts are summed in float32. A padded row chooses none, and gives zeros."""
    x, routed = call.x, call.routed
    total = _through(x, *call.shared) if call.shared else torch.zeros_like(x, dtype=torch.float32)
    ids, gains = route(x, call.router)
    for token, chosen in enumerate(ids):
        weights = zip(gains[token], *(tensor[chosen] for tensor in routed), strict=True)
        for gain, gate_up, gate_up_scale, down, down_scale in weights:
            matrices = widened(gate_up, gate_up_scale), widened(down, down_scale)
            total[token] += _through(x[token], *matrices, gain)
    finish(total, ids, call.router)
    call.out.copy_(total)
