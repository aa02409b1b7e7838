"""`sparse_attention` in plain PyTorch."""

import torch

from mlafuse.fusions.attention.reference import attend, slots_of
from mlafuse.fusions.prefill.call import SparseAttention

_TOKENS_AT_ONCE = 16


def sparse_attention(call: SparseAttention) -> None:
    """Each token attends to its own selection alone."""
    (tokens, _, latent), starts = call.absorbed.shape, call.context.starts
    assert starts is not None
    token = torch.arange(tokens, device=starts.device)
    context = call.context._replace(owners=(starts[1:] <= token[:, None]).sum(1))
    slots = slots_of(context, tokens=tokens, page_size=call.cache.shape[1])
    slots = slots.where(token[:, None] < starts[-1], -1)
    for first in range(0, tokens, _TOKENS_AT_ONCE):
        some = slice(first, first + _TOKENS_AT_ONCE)
        call.out[some] = attend(
            torch.cat([call.absorbed[some], call.rotated[some]], 2),
            call.cache,
            slots[some],
            layout=call.layout,
            latent=latent,
            softmax_scale=call.softmax_scale,
        )
