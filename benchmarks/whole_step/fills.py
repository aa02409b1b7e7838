"""Random values for the tensors that PyTorch cannot simply draw."""

import torch
from torch import Tensor

FP8_SPREAD = 64.0  # the standard deviation of `fp8`
_E8M0_BIAS = 127


def fp8(values: Tensor, generator: torch.Generator) -> None:
    """Experts go a few at a time, to keep the 16-bit copy small."""
    limit = torch.finfo(values.dtype).max
    for chunk in values.split(16) if values.dim() == 3 else [values]:
        wide = torch.empty_like(chunk, dtype=torch.bfloat16)
        chunk.copy_(wide.normal_(std=FP8_SPREAD, generator=generator).clamp_(-limit, limit))


def scales(values: Tensor, generator: torch.Generator, *, mean: float) -> None:
    """Scales differ from one another, so that reading the wrong one shows. A byte is UE8M0."""
    if values.element_size() > 1:
        values.uniform_(0.5 * mean, 1.5 * mean, generator=generator)
        return
    wide = torch.empty_like(values, dtype=torch.float32)
    scales(wide, generator, mean=mean)
    values.view(torch.uint8).copy_(wide.log2_().round_().add_(_E8M0_BIAS))


def routes(table: Tensor, generator: torch.Generator, *, experts: int) -> None:
    """For a layer that routes by token id: each token's experts, none of them twice."""
    scores = torch.rand(
        len(table), experts, generator=generator, dtype=torch.float32, device=table.device
    )
    table.copy_(scores.topk(table.shape[1]).indices)
