"""`concat_k` in plain PyTorch. This file is its specification."""

import torch

from mlafuse.fusions.concat_k.call import ConcatK


def concat_k(call: ConcatK) -> None:
    """Every head gets the token's one RoPE part."""
    nope, rope, out = call
    torch.cat([nope, rope[:, None].expand(-1, nope.shape[1], -1)], -1, out=out)
