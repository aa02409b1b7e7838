"""The batches that the hooks give to `moe_block` and `mlp`. Larger ones stay with the host."""

import functools

import torch

from mlafuse.fusions.moe.spec import DENSE_TOKENS, MOE_TOKENS
from mlafuse.runtime import library

# The down kernel has up to 112 blocks. On fewer SMs, such as an H20's 78, only the smallest batches
# are known to win: they still take less time than the hosts' kernels do on 132.
_ENOUGH_SMS, _TOKENS_ON_FEW_SMS = 112, 4


@functools.cache
def most_tokens(device: torch.device, *, dense: bool) -> int:
    """For a dense MLP, or else for a MoE block."""
    if device.type == "cuda" and library.multiprocessors(device) < _ENOUGH_SMS:
        return _TOKENS_ON_FEW_SMS
    return DENSE_TOKENS if dense else MOE_TOKENS
