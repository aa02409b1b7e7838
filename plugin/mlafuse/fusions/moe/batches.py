"""The batches that the hooks give to `moe_block` and `mlp`. Larger ones stay with the host."""

import functools

import torch

from mlafuse.fusions.moe import spec
from mlafuse.runtime import library


@functools.cache
def most_tokens(device: torch.device, *, dense: bool) -> int:
    """For a dense MLP, or else for a MoE block."""
    if device.type == "cuda" and library.multiprocessors(device) < spec.ENOUGH_SMS:
        return spec.TOKENS_ON_FEW_SMS
    return spec.DENSE_TOKENS if dense else spec.MOE_TOKENS
