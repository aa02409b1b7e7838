"""A made-up batch, and the scratch state in which one layer can run it before vLLM has a cache."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import create_forward_context, override_forward_context
from vllm.platforms import current_platform

from mlafuse.formats import CacheLayout
from mlafuse.formats.projections import MAX_TOKENS
from mlafuse.prove.edits import Edits
from mlafuse.prove.proof import Kinds, bring_weights
from mlafuse.runtime.readback import read_cache

PAGE_SIZE = 64
# No token takes the first slots. A kernel that stored padding there would otherwise be overwritten.
_FIRST_SLOT = 2


@dataclass(frozen=True)
class Batch:
    """`tokens` tokens in the engine that has `config`. With `has_prompts`, only half decode."""

    tokens: int
    config: Any
    device: torch.device
    has_prompts: bool = False

    @property
    def decodes(self) -> int:
        """How many of the leading tokens decode."""
        return self.tokens // 2 if self.has_prompts else self.tokens

    @property
    def pages(self) -> int:
        """How many a scratch cache needs."""
        return (_FIRST_SLOT + self.tokens) // PAGE_SIZE + 1

    def cut(self, most: int) -> "Batch":
        """The same with at most so many tokens."""
        return replace(self, tokens=min(self.tokens, most))

    def like(self) -> Tensor:
        """An empty tensor of the model's dtype, on its device."""
        return torch.empty(0, dtype=self.config.model_config.dtype, device=self.device)

    def positions(self, rotary: Any) -> Tensor:
        """Scattered over all that the model and the table of `rotary` allow."""
        limit = self.config.model_config.max_model_len
        if rotary is not None:
            limit = min(limit, len(rotary.cos_sin_cache))
        return torch.arange(1, self.tokens + 1, device=self.device) * 7919 % limit

    def slots(self, offset: int = 0) -> Tensor:
        """Descending, and with the second token as padding, which must not be stored."""
        slots = torch.arange(self.tokens - 1, -1, -1, device=self.device) + _FIRST_SLOT + offset
        slots[1:2] = -1
        return slots

    def cache(self, layout: CacheLayout, latent: int, rope: int) -> Tensor:
        """Zeros, in the dtype in which vLLM allocates this layout."""
        size = self.pages, PAGE_SIZE, layout.row_bytes(latent, rope)
        cache = torch.zeros(size, dtype=torch.uint8, device=self.device)
        return cache.view(self.config.model_config.dtype) if layout == CacheLayout.PLAIN else cache

    @contextlib.contextmanager
    def running(
        self,
        modules: Iterable[torch.nn.Module],
        metadata: Mapping[str, Any] | None = None,
        slots: Mapping[str, Tensor] | None = None,
    ) -> Iterator[Edits]:
        """A forward context for `modules`, and an undo log for whatever else a case must swap.

        `set_forward_context` would ask other data-parallel ranks for their batch sizes. Ops that
        vLLM compiles at their first call run as plain PyTorch, which costs no compilation.
        """
        context = create_forward_context(metadata, self.config, slot_mapping=slots)
        with Edits() as scratch:
            scratch.enter_context(override_forward_context(context))
            scratch.enter_context(torch.compiler.set_stance("force_eager"))
            bring_weights(modules, self.device, scratch)
            yield scratch


def batches(kinds: Kinds, kind: Any, config: Any, device: torch.device) -> list[Batch]:
    """What `kinds` asks for, up to the largest batch that this engine will see.

    Those that are meant to be too large for `decode_prologue` have prompts, which it never takes.
    """
    most = config.scheduler_config.max_num_batched_tokens
    sizes = dict.fromkeys((min(size, most), size > MAX_TOKENS) for size in kinds.batches(kind))
    return [Batch(tokens, config, device, has_prompts=prompts) for tokens, prompts in sizes]


def cached(cache: Tensor, layout: CacheLayout, latent: int) -> dict[str, Tensor]:
    """What every slot holds. The FP8 layout stays FP8, as both sides use the same scale."""
    if layout == CacheLayout.DS_MLA:
        parts = read_cache(cache, layout, latent)
    else:
        rows = cache.flatten(0, 1)
        rows = rows.view(current_platform.fp8_dtype()) if layout == CacheLayout.FP8 else rows
        parts = rows[:, :latent], rows[:, latent:]
    return dict(zip(("cached latent", "cached RoPE key"), parts, strict=True))


def query_parts(name: str, query: Tensor | tuple[Tensor, Tensor], edge: int) -> dict[str, Tensor]:
    """A query, whole or in two parts, with its RoPE part apart: that is a small share of a row."""
    parts = query if isinstance(query, tuple) else (query[..., :edge], query[..., edge:])
    return dict(zip((name, f"{name}'s RoPE part"), parts, strict=True))
