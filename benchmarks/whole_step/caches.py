"""KV caches that overlap in memory, so that many engines fit a GPU with all their prompts cached.

A layer then attends to rows that other layers wrote, which are as random as its own. The layers do
not simply take turns on a few caches, as they do on the experts: a short context would stay in L2.
"""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

# The memory of this many layers holds them all.
_SPAN = 5
# Its multiples spread evenly, and each lies far from the few before it.
_GOLDEN_RATIO = (5**0.5 - 1) / 2


def overlapping(
    models: Sequence[Tensor], *, device: torch.device | str, page_length: int = 1
) -> list[Tensor]:
    """Zeros with the layouts of `models`, one a layer, which may be on the meta device.

    Those of one layout share memory, and each starts at a page of its own. `page_length` is a
    page's extent in the first dimension.
    """
    alike = defaultdict(list)
    for index, model in enumerate(models):
        alike[model.shape, model.stride(), model.dtype].append(index)
    caches = {}
    for (shape, strides, dtype), indices in alike.items():
        span, page = min(len(indices), _SPAN), page_length * strides[0]
        memory = torch.zeros(span * shape[0] * strides[0], dtype=dtype, device=device)
        spare_pages = (span - 1) * shape[0] // page_length
        for turn, index in enumerate(indices):
            first_page = int(turn * _GOLDEN_RATIO % 1 * spare_pages)
            caches[index] = memory.as_strided(shape, strides, storage_offset=first_page * page)
    return [caches[index] for index in range(len(models))]
