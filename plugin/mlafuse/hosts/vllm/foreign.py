"""Finds what another plugin, or a later vLLM, has put where a fusion would pass it by."""

import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any

from vllm.model_executor.layers.mla import MLAModules, MultiHeadLatentAttentionWrapper

from mlafuse.plan import Obstacle
from mlafuse.settings import Fusion

# Each of these is either carried out by our forward pass, or has an obstacle of its own.
_KNOWN_ARGUMENTS = {
    *("self", "hidden_size", "num_heads", "scale", "qk_nope_head_dim", "qk_rope_head_dim"),
    *("v_head_dim", "q_lora_rank", "kv_lora_rank", "mla_modules", "cache_config", "quant_config"),
    *("prefix", "skip_topk", "non_causal_multi_token_decode", "fuse_qkv_rmsnorm"),
    *("allow_short_prefill_indexer_scoring_skip", "shardq_eligible"),
    *("kv_a_layernorm", "kv_b_proj", "rotary_emb", "o_proj", "fused_qkv_a_proj", "q_proj"),
    *("kv_a_proj_with_mqa", "q_a_layernorm", "q_b_proj", "indexer", "is_sparse", "g_proj"),
    *("topk_indices_buffer", "indexer_rotary_emb", "index_group_builder"),
    *("positions", "hidden_states", "llama_4_scaling", "skip_o_proj"),
}


def unknown_arguments(fusions: frozenset[Fusion]) -> Iterator[Obstacle]:
    """An obstacle for each argument of the MLA wrapper whose effect we cannot know."""
    wrapper = MultiHeadLatentAttentionWrapper
    for function in (wrapper.__init__, MLAModules, wrapper.forward):
        for name in sorted(inspect.signature(function).parameters.keys() - _KNOWN_ARGUMENTS):
            yield Obstacle(f"the MLA wrapper has the unknown argument {name}", fusions)


def taken(fusions: frozenset[Fusion], owner: Any, *methods: str) -> Iterator[Obstacle]:
    """An obstacle if foreign code runs in `owner`'s forward pass or in one of these methods."""
    functions = [getattr(owner, name, None) for name in ("forward", "_forward_method", *methods)]
    for hooks in ("_forward_pre_hooks", "_forward_hooks"):
        functions += getattr(owner, hooks, {}).values()
    for package in sorted(set(map(_package, filter(None, functions))) - {"vllm", "mlafuse"}):
        yield Obstacle(f"{package} has hooked {type(owner).__name__}", fusions)


def _package(function: Any) -> str:
    """Where the code was written. `functools.wraps` makes `__module__` name what it replaces."""
    while isinstance(function, partial):
        function = function.func
    scope = getattr(function, "__globals__", {"__name__": type(function).__module__})
    return str(scope["__name__"]).partition(".")[0]
