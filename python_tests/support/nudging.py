"""Stock's own noise, where no flag gives it other kernels for every step.

The embedding is changed by as much as two roundings of it differ. The roundings that follow then
fall otherwise too, as they do under another kernel that is just as precise.
"""

import torch

from teacher_forcing import prompt_scores

# Two roundings differ by a root mean square of 1 / sqrt(6) of the last place.
_ONE_IN = 6


def nudge(embedding):
    """Flip the last bit of some of these bfloat16 values, in place."""
    flips = torch.randint(_ONE_IN, embedding.shape, generator=torch.Generator().manual_seed(0)) == 0
    embedding.view(torch.int16).bitwise_xor_(flips.to(embedding.device, torch.int16))


def nudge_vllm(llm):
    """The same for a running engine's embedding. This runs in the engine's process."""
    with torch.inference_mode():
        llm.apply_model(lambda model: nudge(model.model.embed_tokens.weight.data))
    # The cache is not emptied while a step of the last request is still in flight.
    assert any(prompt_scores(llm, [[1, 2]]) and llm.reset_prefix_cache() for _ in range(4))
