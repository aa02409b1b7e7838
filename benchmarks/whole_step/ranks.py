"""The models, each as the share of it that one tensor-parallel rank holds."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from whole_step import cases, published

_SHARDED = ("num_attention_heads", "moe_intermediate_size")
_SHARDED_WITH_MLA = (*_SHARDED, "num_key_value_heads", "intermediate_size")
# DeepSeek-V4 has no dense layer, and every rank holds its one key head.
_SHARDED_WITH_A_WINDOW = (*_SHARDED, "o_groups")
_VOCABULARY_MULTIPLE = 64
# Leaves room for the tokens that a request generates after the longest prompt.
SPARE_TOKENS = 1024
# What a request adds to the cache over all of its cases.
_GENERATED_TOKENS = 256
# How often a prefill is traced. It is also rehearsed once, and timed by the clock.
TRACED_PREFILLS = 2


class Trait(Enum):
    """What a model must have for a launch to make a difference."""

    DENSE = auto()
    SPARSE = auto()
    MLA = auto()
    WINDOWED = auto()
    FP8_LINEARS = auto()
    FOUR_BIT_EXPERTS = auto()


@dataclass(frozen=True)
class Rank:
    """A published config.json, the number of ranks that share it, and the cases to time."""

    title: str
    published: Mapping[str, Any]
    context_tokens: int
    batch_sizes: tuple[int, ...]
    long_contexts: tuple[int, ...] = ()  # each is timed with one request
    draft_tokens: int = 0  # of the model's MTP layer, in each step
    prefill_tokens: int = 4096
    short_prefill_tokens: int = 256
    prefix_tokens: int = 0  # If set, a prefill is also timed after this many cached tokens.
    world_size: int = 8
    only_in: str | None = None  # the one host in which it is timed

    @property
    def sparse(self) -> bool:
        """Whether an indexer selects the tokens that attention reads."""
        return "index_topk" in self.published

    @property
    def windowed(self) -> bool:
        """Whether its layers are DeepSeek-V4's, with a window and hyper-connections."""
        return "compress_ratios" in self.published

    @property
    def traits(self) -> frozenset[Trait]:
        """These decide which launches are timed."""
        method = self.published.get("quantization_config", {}).get("quant_method")
        fp4 = self.published.get("expert_dtype") == "fp4"
        found = {
            Trait.DENSE: not self.sparse,
            Trait.SPARSE: self.sparse,
            Trait.MLA: not self.windowed,
            Trait.WINDOWED: self.windowed,
            Trait.FP8_LINEARS: method == "fp8",
            Trait.FOUR_BIT_EXPERTS: fp4 or method == "compressed-tensors",
        }
        return frozenset(trait for trait, holds in found.items() if holds)

    @property
    def layers(self) -> int:
        """The depth, dense layers included."""
        return self.published["num_hidden_layers"]

    @property
    def vocabulary(self) -> int:
        """The rows of the embedding that this rank holds."""
        share = self.published["vocab_size"] // self.world_size
        return share - share % _VOCABULARY_MULTIPLE

    @property
    def prefills(self) -> list[cases.Prefill]:
        """None is timed with a draft model."""
        every = cases.prefills(
            tokens=self.prefill_tokens,
            short_tokens=self.short_prefill_tokens,
            prefix_tokens=self.prefix_tokens,
        )
        return [] if self.draft_tokens else every

    @property
    def longest_request(self) -> int:
        """The tokens that the engine allows a request."""
        prefilled = self.prefix_tokens + self.prefill_tokens
        return max(self.context_tokens, prefilled, *self.long_contexts) + SPARE_TOKENS

    @property
    def cache_tokens(self) -> int:
        """Enough that no prompt is evicted. The long ones are prefixes of the longest."""
        usual = max(self.batch_sizes) * (self.context_tokens + _GENERATED_TOKENS)
        prefilled = sum(
            (1 + case.samples + TRACED_PREFILLS) * case.tokens for case in self.prefills
        )
        return usual + self.longest_request + prefilled

    def config(self) -> dict[str, Any]:
        """The config.json with which one GPU does this rank's work, less the all-reduces."""
        sharded = _SHARDED_WITH_A_WINDOW if self.windowed else _SHARDED_WITH_MLA
        shares = {key: self.published[key] // self.world_size for key in sharded}
        # The published special tokens can lie outside this rank's vocabulary.
        tokens = {"vocab_size": self.vocabulary, "eos_token_id": 1, "pad_token_id": None}
        return {**self.published, **shares, **tokens}


_LONG_CONTEXTS = (8192, 32768)
_PREFIX_TOKENS = 28672
RANKS = {
    "r1": Rank(
        title="DeepSeek-R1",
        published=published.DEEPSEEK_R1,
        context_tokens=1024,
        batch_sizes=(1, 4, 16, 64),
        long_contexts=_LONG_CONTEXTS,
    ),
    # A sparse model's context exceeds index_topk, or the indexer would have nothing to select.
    "glm-5.1": Rank(
        title="GLM-5.1",
        published=published.GLM_5_1,
        context_tokens=4096,
        batch_sizes=(1, 4, 16),
        long_contexts=_LONG_CONTEXTS,
        prefix_tokens=_PREFIX_TOKENS,
    ),
    "v3.2": Rank(
        title="DeepSeek-V3.2",
        published=published.DEEPSEEK_V3_2,
        context_tokens=4096,
        batch_sizes=(1, 4, 16),
        prefix_tokens=_PREFIX_TOKENS,
    ),
    "r1-mtp": Rank(
        title="DeepSeek-R1, MTP",
        published=published.DEEPSEEK_R1,
        context_tokens=1024,
        batch_sizes=(1, 4),
        draft_tokens=3,
    ),
    "kimi-k2.5": Rank(
        title="Kimi-K2.5",
        published=published.KIMI_K2_5,
        context_tokens=1024,
        batch_sizes=(1, 4, 16, 32, 64),
    ),
    # Its indexer selects 512 rows of 4 tokens each, which is half of this context.
    "v4-flash": Rank(
        title="DeepSeek-V4-Flash",
        published=published.DEEPSEEK_V4_FLASH,
        context_tokens=4096,
        batch_sizes=(1, 4, 16, 32, 64),
        long_contexts=_LONG_CONTEXTS,
        prefix_tokens=_PREFIX_TOKENS,
        world_size=4,
    ),
    "v4-flash-mtp": Rank(
        title="DeepSeek-V4-Flash, MTP",
        published=published.DEEPSEEK_V4_FLASH,
        context_tokens=4096,
        batch_sizes=(1, 4, 16),
        draft_tokens=3,
        world_size=4,
        only_in="vllm",
    ),
}
