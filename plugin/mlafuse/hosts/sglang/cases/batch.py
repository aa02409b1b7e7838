"""A made-up batch, and the scratch state in which one layer can run it beside the real pool."""

import contextlib
import math
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from sglang.srt.layers.layer_boundary import get_attn_tp_context
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.runtime_context import get_schedule
from sglang.srt.state_capturer import indexer_topk
from torch import Tensor

from mlafuse.formats import CacheLayout
from mlafuse.formats.projections import MAX_TOKENS
from mlafuse.hosts.sglang import backends, describe
from mlafuse.prove.edits import Edits
from mlafuse.prove.proof import Kinds, activations, bring_weights
from mlafuse.runtime.readback import read_cache

_KERNEL_PAGE = 64  # FlashMLA and the indexer view any pool in such pages.


@dataclass(frozen=True, eq=False)
class Batch:
    """`tokens` tokens for a runner: as many requests that decode, or one prompt."""

    tokens: int
    runner: Any
    is_prompt: bool = False

    def __str__(self) -> str:
        return f"{'a prompt of ' * self.is_prompt}{self.tokens} tokens"

    @property
    def may_be_projected(self) -> bool:
        """Whether `decode_prologue` could take it, indexer included."""
        return self.tokens <= MAX_TOKENS and not self.is_prompt

    @property
    def device(self) -> torch.device:
        """Where the runner's model is."""
        return describe.device_of(self.runner)

    @property
    def backend(self) -> Any:
        """The runner's attention back end, which leads the layer to its pool."""
        return backends.instances(self.runner)[0]

    @property
    def capacity(self) -> int:
        """The slots of a scratch cache: whole pages, with room for slot 0."""
        page = math.lcm(self.runner.token_to_kv_pool.page_size, _KERNEL_PAGE)
        return (self.tokens // page + 1) * page

    def cut(self, most: int) -> "Batch":
        """The same with at most so many tokens."""
        return replace(self, tokens=min(self.tokens, most))

    def rows(self, width: int, seed: int) -> Tensor:
        """A random row for each token, in the model's dtype."""
        like = torch.empty(0, dtype=self.runner.model_config.dtype, device=self.device)
        return activations(self.tokens, width, like, seed)

    def slots(self) -> Tensor:
        """Descending, and with the second token as padding, which SGLang sends to slot 0."""
        slots = torch.arange(self.tokens, 0, -1, device=self.device)
        slots[1:2] = 0
        return slots

    def selection(self, mark: int) -> Tensor:
        """Stands for the tokens that an indexer selects. `mark` tells where it came from."""
        return torch.full((self.tokens, 1), mark, dtype=torch.int32, device=self.device)

    def for_host(self) -> Any:
        """The ForwardBatch, with positions scattered over all that the engine allows."""
        slots, requests = self.slots(), 1 if self.is_prompt else self.tokens
        lengths = torch.full((requests,), self.tokens // requests, device="cpu")
        counted = torch.arange(1, self.tokens + 1, device=self.device)
        config = self.runner.model_config
        limit = min(config.context_len, config.hf_text_config.max_position_embeddings)
        return ForwardBatch(
            forward_mode=ForwardMode.EXTEND if self.is_prompt else ForwardMode.DECODE,
            batch_size=requests,
            input_ids=slots,
            req_pool_indices=counted[:requests],
            seq_lens=torch.full_like(counted[:requests], self.tokens // requests),
            seq_lens_cpu=lengths,
            seq_lens_sum=self.tokens,
            out_cache_loc=slots,
            positions=counted * 7919 % limit,
            extend_prefix_lens_cpu=[0] if self.is_prompt else None,
        )

    def lend_cache(self, scratch: Edits) -> Tensor:
        """Until `scratch` closes, every layer of the pool has this zeroed buffer for its own."""
        pool = self.runner.token_to_kv_pool
        size = self.capacity, 1, pool.kv_cache_dim
        cache = torch.zeros(size, dtype=pool.store_dtype, device=self.device)
        scratch.set(pool, kv_buffer=[cache] * pool.layer_num, layer_transfer_counter=None)
        return cache

    def cached(self, cache: Tensor, layout: CacheLayout) -> dict[str, Tensor]:
        """What the slots hold. Nothing reads slot 0, which some of SGLang's writers fill."""
        pool, rows = self.runner.token_to_kv_pool, cache[1:]
        if layout == CacheLayout.DS_MLA:
            parts = read_cache(rows, layout, pool.kv_lora_rank)
        else:
            row = rows[:, 0].view(pool.dtype)
            parts = row[:, : pool.kv_lora_rank], row[:, pool.kv_lora_rank :]
        return dict(zip(("cached latent", "cached RoPE key"), parts, strict=True))

    @contextlib.contextmanager
    def running(self, modules: Iterable[torch.nn.Module] = ()) -> Iterator[Edits]:
        """A forward context for `modules`, and an undo log for whatever else a case must swap.

        Steps that SGLang compiles at their first call run as plain PyTorch.
        """
        with Edits() as scratch:
            scratch.enter_context(forward_context(ForwardContext(self.backend)))
            scratch.enter_context(torch.compiler.set_stance("force_eager"))
            scratch.callback(get_attn_tp_context().clear_attn_inputs)
            scratch.set(indexer_topk, get_global_indexer_capturer=lambda: None)
            scratch.set(
                self.backend,
                prefill_attention_backend_str=self.runner.prefill_attention_backend_str,
                decode_attention_backend_str=self.runner.decode_attention_backend_str,
            )
            bring_weights(modules, self.device, scratch)
            yield scratch


def most_tokens() -> int:
    """The largest batch that this engine will see."""
    schedule = get_schedule()
    limits = schedule.chunked_prefill_size or 0, schedule.max_running_requests or 0
    return max(limits) if min(limits) > 0 else sys.maxsize


def batches(kinds: Kinds, kind: Any, runner: Any) -> list[Batch]:
    """What `kinds` asks for, up to `most_tokens`."""
    sizes = dict.fromkeys(min(tokens, most_tokens()) for tokens in kinds.batches(kind))
    return [Batch(tokens, runner) for tokens in sizes]
