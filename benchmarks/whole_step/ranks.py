"""The models, each as the share of it that one tensor-parallel rank holds."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from whole_step import cases

_SHARDED = (
    "num_attention_heads",
    "num_key_value_heads",
    "intermediate_size",
    "moe_intermediate_size",
)
_VOCABULARY_MULTIPLE = 64
# Leaves room for the tokens that a request generates after the longest prompt.
SPARE_TOKENS = 1024
# What a request adds to the cache over all of its cases.
_GENERATED_TOKENS = 256
# How often a prefill is timed by the clock, and traced. It is also rehearsed once.
TIMED_PREFILLS, TRACED_PREFILLS = 3, 2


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

    @property
    def sparse(self) -> bool:
        """Whether an indexer selects the tokens that attention reads."""
        return "index_topk" in self.published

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
        runs = 1 + TIMED_PREFILLS + TRACED_PREFILLS
        return usual + self.longest_request + runs * sum(case.tokens for case in self.prefills)

    def config(self) -> dict[str, Any]:
        """The config.json with which one GPU does this rank's work, less the all-reduces."""
        shares = {key: self.published[key] // self.world_size for key in _SHARDED}
        # The published special tokens can lie outside this rank's vocabulary.
        tokens = {"vocab_size": self.vocabulary, "eos_token_id": 1, "pad_token_id": None}
        return {**self.published, **shares, **tokens}


_BLOCK_FP8 = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}
_COMMON = {
    "attention_bias": False,
    "attention_dropout": 0.0,
    "ep_size": 1,
    "first_k_dense_replace": 3,
    "hidden_act": "silu",
    "initializer_range": 0.02,
    "kv_lora_rank": 512,
    "moe_intermediate_size": 2048,
    "moe_layer_freq": 1,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "num_experts_per_tok": 8,
    "num_nextn_predict_layers": 1,
    "qk_rope_head_dim": 64,
    "routed_scaling_factor": 2.5,
    "scoring_func": "sigmoid",
    "tie_word_embeddings": False,
    "topk_method": "noaux_tc",
    "use_cache": True,
}
_DEEPSEEK_R1 = _COMMON | {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "torch_dtype": "bfloat16",
    "transformers_version": "4.46.3",
    "bos_token_id": 0,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "max_position_embeddings": 163840,
    "n_group": 8,
    "num_attention_heads": 128,
    "num_hidden_layers": 61,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "rms_norm_eps": 1e-6,
    "rope_scaling": {
        "type": "yarn",
        "factor": 40,
        "beta_fast": 32,
        "beta_slow": 1,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "original_max_position_embeddings": 4096,
    },
    "rope_theta": 10000,
    "topk_group": 4,
    "v_head_dim": 128,
    "vocab_size": 129280,
    "quantization_config": _BLOCK_FP8,
}
_DEEPSEEK_V3_2 = _DEEPSEEK_R1 | {
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v32",
    "transformers_version": "4.44.2",
    "index_head_dim": 128,
    "index_n_heads": 64,
    "index_topk": 2048,
    "quantization_config": _BLOCK_FP8 | {"scale_fmt": "ue8m0"},
}
# The published list also names the norms, which no host quantises, and the MTP layer.
_GLM_UNQUANTISED = [
    "lm_head",
    "model.embed_tokens",
    *(f"model.layers.{layer}.self_attn.indexers_proj" for layer in range(78)),
    *(f"model.layers.{layer}.mlp.gate" for layer in range(3, 78)),
]
_GLM_5_1 = _COMMON | {
    "architectures": ["GlmMoeDsaForCausalLM"],
    "model_type": "glm_moe_dsa",
    "dtype": "bfloat16",
    "transformers_version": "5.4.0",
    "head_dim": 64,
    "hidden_size": 6144,
    "index_head_dim": 128,
    "index_n_heads": 32,
    "index_topk": 2048,
    "indexer_rope_interleave": True,
    "intermediate_size": 12288,
    "max_position_embeddings": 202752,
    "n_group": 1,
    "num_attention_heads": 64,
    "num_hidden_layers": 78,
    "num_key_value_heads": 64,
    "pretraining_tp": 1,
    "q_lora_rank": 2048,
    "qk_head_dim": 256,
    "qk_nope_head_dim": 192,
    "rms_norm_eps": 1e-5,
    "rope_interleave": True,
    "rope_parameters": {"rope_theta": 1000000, "rope_type": "default"},
    "topk_group": 1,
    "v_head_dim": 256,
    "vocab_size": 154880,
    "quantization_config": _BLOCK_FP8 | {"modules_to_not_convert": _GLM_UNQUANTISED},
}

_LONG_CONTEXTS = (8192, 32768)
_PREFIX_TOKENS = 28672
RANKS = {
    "r1": Rank(
        title="DeepSeek-R1",
        published=_DEEPSEEK_R1,
        context_tokens=1024,
        batch_sizes=(1, 4, 16, 64),
        long_contexts=_LONG_CONTEXTS,
    ),
    # A sparse model's context exceeds index_topk, or the indexer would have nothing to select.
    "glm-5.1": Rank(
        title="GLM-5.1",
        published=_GLM_5_1,
        context_tokens=4096,
        batch_sizes=(1, 4, 16),
        long_contexts=_LONG_CONTEXTS,
        prefix_tokens=_PREFIX_TOKENS,
    ),
    "v3.2": Rank(
        title="DeepSeek-V3.2",
        published=_DEEPSEEK_V3_2,
        context_tokens=4096,
        batch_sizes=(1, 4, 16),
        prefix_tokens=_PREFIX_TOKENS,
    ),
    "r1-mtp": Rank(
        title="DeepSeek-R1, MTP",
        published=_DEEPSEEK_R1,
        context_tokens=1024,
        batch_sizes=(1, 4),
        draft_tokens=3,
    ),
}
