"""`gather_kv` in plain PyTorch. This file is its specification."""

import torch

from mlafuse.fusions.gather_kv.call import Gather


def gather_kv(call: Gather) -> None:
    """Live rows, widened. With as many live tokens as slots, every row."""
    cache, table, starts, out = call
    pages, page_size, _ = cache.shape
    tokens = torch.arange(table.shape[1] * page_size, device=cache.device)
    page = table[:, tokens // page_size].long()
    live = (tokens < starts.diff()[:, None]) & (page >= 0) & (page < pages)
    # Selecting the live ones would synchronise, so the others mark a spare slot.
    slots = torch.where(live, page * page_size + tokens % page_size, pages * page_size)
    marked = (starts[-1] >= pages * page_size).repeat(pages * page_size + 1)
    marked.index_fill_(0, slots.flatten(), True)
    out.copy_(torch.where(marked[:-1].view(pages, page_size, 1), cache.to(out.dtype), out))
