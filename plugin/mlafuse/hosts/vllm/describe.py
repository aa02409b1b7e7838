"""Built layers and the engine's configuration, as facts for the guards."""

from collections.abc import Iterator
from typing import Any

import torch
from vllm import envs
from vllm._aiter_ops import rocm_aiter_ops
from vllm.config import CompilationMode
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper
from vllm.model_executor.models.utils import extract_layer_index

from mlafuse.formats import MlaShape
from mlafuse.hosts.vllm import describe_sparse, quantisers
from mlafuse.hosts.vllm.attention import FusedAttention
from mlafuse.hosts.vllm.linears import describe_projection
from mlafuse.plan import Launch, Layer, Mla, Obstacle, vllm_sparse
from mlafuse.plan import vllm as rules
from mlafuse.plan.vllm import Feature
from mlafuse.settings import Fusion

# Between their input norm and the MLA wrapper, these touch the hidden state in no way.
_PLAIN_DECODERS = ("DeepseekV2DecoderLayer", "Glm4MoeLiteDecoderLayer")
# These differ only in how they fill their table.
_PLAIN_ROTARIES = (
    rotary_embedding.RotaryEmbedding,
    rotary_embedding.DeepseekScalingRotaryEmbedding,
    rotary_embedding.YaRNScalingRotaryEmbedding,
)


def describe_launch(config: Any, model: torch.nn.Module) -> Launch:
    """How the engine was started."""
    compilation = config.compilation_config
    traced = compilation.mode == CompilationMode.STOCK_TORCH_COMPILE or any(
        not getattr(module, "do_not_compile", True) for module in model.modules()
    )
    compiled = (
        traced
        and compilation.mode == CompilationMode.VLLM_COMPILE
        and compilation.backend == "inductor"
        and compilation.ir_enable_torch_wrap
    )
    parallel, offload = config.parallel_config, config.offload_config
    context_ranks = parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
    present = {
        Feature.DATA_PARALLEL: parallel.data_parallel_size > 1,
        Feature.CONTEXT_PARALLEL: context_ranks > 1,
        Feature.SEQUENCE_PARALLEL_MOE: parallel.use_sequence_parallel_moe,
        Feature.SPECULATION: config.speculative_config is not None,
        Feature.KV_CONNECTOR: config.kv_transfer_config is not None,
        Feature.MICRO_BATCHES: parallel.use_ubatching,
        Feature.LORA: config.lora_config is not None,
        Feature.OFFLOAD: offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
        Feature.BATCH_INVARIANT: envs.VLLM_BATCH_INVARIANT,
        Feature.AITER: rocm_aiter_ops.is_enabled(),
    }
    obstacles = rules.feature_obstacles([each for each, on in present.items() if on], compiled)
    if traced and not compiled:
        obstacles += (Obstacle("vLLM traces this model without its FX passes", rules.NORMS),)
    return Launch("vllm", compiled, quantisers.available(), obstacles)


def decoder_layers(model: torch.nn.Module) -> Iterator[tuple[int, Any]]:
    """This rank's decoder layers, each with its index in the whole model."""
    for name, module in model.named_modules():
        numbers = [int(part) for part in name.split(".") if part.isdigit()]
        if numbers and hasattr(module, "self_attn") and hasattr(module, "input_layernorm"):
            wrapper = wrapper_of(module)
            yield extract_layer_index(wrapper.prefix) if wrapper else numbers[-1], module


def wrapper_of(decoder: Any) -> Any:
    """The layer's MLA wrapper, if it has one."""
    modules = decoder.self_attn.modules()
    return next(
        (each for each in modules if isinstance(each, MultiHeadLatentAttentionWrapper)), None
    )


def input_linears(decoder: Any) -> dict[str, Any]:
    """The projections that read the input norm, the query's first."""
    owner = wrapper_of(decoder) or decoder.self_attn
    names = ("fused_qkv_a_proj", "qkv_proj", "q_a_proj", "q_proj", "kv_a_proj_with_mqa")
    linears = {name: each for name in names if (each := getattr(owner, name, None)) is not None}
    if describe_sparse.attention_of(decoder) and owner.indexer is not None:
        linears["wk_weights_proj"] = owner.indexer.wk_weights_proj
    return linears


def describe_layer(decoder: Any, index: int, config: Any, compiled: bool = True) -> Layer:
    """One decoder layer."""
    wrapper, dtype = wrapper_of(decoder), config.model_config.dtype
    obstacles = [*_norm_obstacles(decoder.input_layernorm, Fusion.INPUT_NORM_QUANT, compiled)]
    sparse, mla = describe_sparse.attention_of(decoder), None
    if sparse:
        mla = describe_sparse.describe_mla(sparse)
        obstacles += describe_sparse.obstacles(decoder, index, mla, _name(dtype), config)
        obstacles += _norm_obstacles(sparse.q_a_layernorm, Fusion.Q_NORM_QUANT, False)
        obstacles += _norm_obstacles(sparse.kv_a_layernorm, Fusion.ROPE_STORE, False)
    elif wrapper:
        obstacles += _attention_obstacles(wrapper, config, compiled)
        if not compiled and type(decoder).__name__ not in _PLAIN_DECODERS:
            reason = f"the input norm of an uncompiled {type(decoder).__name__} is not hooked"
            obstacles.append(Obstacle(reason, frozenset({Fusion.INPUT_NORM_QUANT})))
    elif any(isinstance(each, MLAAttention) for each in decoder.self_attn.modules()):
        obstacles.append(_foreign(decoder.self_attn, compiled))
    return Layer(
        index=index,
        hidden_size=config.model_config.get_hidden_size(),
        dtype=_name(dtype),
        inputs=tuple(describe_projection(*each) for each in input_linears(decoder).items()),
        mla=_describe_mla(wrapper) if wrapper else mla,
        obstacles=tuple(obstacles),
        bundle=vllm_sparse.BUNDLE if sparse else frozenset(),
    )


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _describe_mla(wrapper: Any) -> Mla:
    shape = MlaShape(*(getattr(wrapper, field) for field in MlaShape.__dataclass_fields__))
    q_b_proj = describe_projection("q_b_proj", wrapper.q_b_proj) if wrapper.q_lora_rank else None
    return Mla(shape, rules.cache_of(wrapper.mla_attn.kv_cache_dtype), q_b_proj)


def _foreign(module: Any, compiled: bool) -> Obstacle:
    reason = f"{type(module).__name__} is not a class that mlafuse hooks"
    return Obstacle(reason, rules.LAYER_HOOKS if compiled else frozenset(Fusion))


def _is_plain(norm: Any) -> bool:
    plain = type(norm) is RMSNorm and norm.has_weight and norm.variance_size_override is None
    return bool(plain)


def _norm_obstacles(norm: Any, fusion: Fusion, compiled: bool) -> Iterator[Obstacle]:
    # The pass judges a norm by its ops, whatever its class.
    if not compiled and not _is_plain(norm):
        yield Obstacle(f"{type(norm).__name__} is not a plain RMSNorm", frozenset({fusion}))


def _attention_obstacles(wrapper: Any, config: Any, compiled: bool) -> Iterator[Obstacle]:
    attention, rotary, dtype = wrapper.mla_attn, wrapper.rotary_emb, config.model_config.dtype
    if wrapper.is_sparse:
        yield rules.SPARSE
    if type(wrapper) not in (MultiHeadLatentAttentionWrapper, FusedAttention):
        yield _foreign(wrapper, compiled)
    if type(attention) is not MLAAttention:
        yield _foreign(attention, compiled)
    yield from rules.attention_obstacles(attention.attn_backend.get_name())
    if wrapper.q_lora_rank:
        yield from _norm_obstacles(wrapper.q_a_layernorm, Fusion.Q_NORM_QUANT, compiled)
    if wrapper.fuse_qkv_rmsnorm:
        yield Obstacle(
            "the model has its own kernel for the latent norms", frozenset({Fusion.Q_NORM_QUANT})
        )
    if getattr(config.model_config.hf_text_config, "llama_4_scaling", None):
        yield rules.LLAMA_4_SCALING
    yield from rules.cache_obstacles(attention.kv_cache_dtype, _name(dtype))
    kv_norm = wrapper.kv_a_layernorm
    faults = {
        "the attention output is gated": wrapper.g_proj is not None,
        "the layer reads another layer's cache": attention.kv_sharing_target_layer_name,
        "the kv norm is not a plain RMSNorm in the model's dtype": (
            not _is_plain(kv_norm) or kv_norm.weight.dtype != dtype
        ),
        f"{type(rotary).__name__} is not a RoPE that mlafuse knows": rotary is not None
        and (type(rotary) not in _PLAIN_ROTARIES or rotary.rotary_dim != wrapper.qk_rope_head_dim),
        "the cache has more than one scale": attention._k_scale.numel() * attention._q_scale.numel()
        != 1,
    }
    yield from (Obstacle(reason, rules.AROUND_ATTENTION) for reason, on in faults.items() if on)
