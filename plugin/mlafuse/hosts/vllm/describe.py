"""Built layers and the engine's configuration, as facts for the guards."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from vllm import envs
from vllm._aiter_ops import rocm_aiter_ops
from vllm.config import CompilationMode
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper
from vllm.model_executor.models.utils import extract_layer_index

from mlafuse.formats import MlaShape
from mlafuse.fusions import AROUND_ATTENTION, Fusion
from mlafuse.hosts.vllm import foreign
from mlafuse.hosts.vllm.blocks import (
    describe_decode,
    describe_mlp,
    describe_sparse,
    describe_windowed,
    linears,
    moe,
)
from mlafuse.hosts.vllm.blocks.attention import FusedAttention
from mlafuse.hosts.vllm.blocks.linears import describe_projection
from mlafuse.hosts.vllm.blocks.norms import is_plain
from mlafuse.hosts.vllm.passes import quantisers
from mlafuse.hosts.vllm.rules import launch as rules
from mlafuse.hosts.vllm.rules import sparse as sparse_rules
from mlafuse.hosts.vllm.rules import windowed as windowed_rules
from mlafuse.hosts.vllm.rules.families import PLAIN_DECODERS
from mlafuse.hosts.vllm.rules.launch import Feature
from mlafuse.hosts.vllm.seams import HOST
from mlafuse.model.layer import Layer, Mla, Projection
from mlafuse.model.obstacles import Obstacle, only
from mlafuse.plan import Launch, MoeChoice
from mlafuse.plan.patterns import needs_hook
from mlafuse.runtime.checks import name_of

# These differ only in how they fill their table.
_PLAIN_ROTARIES = (
    rotary_embedding.RotaryEmbedding,
    rotary_embedding.DeepseekScalingRotaryEmbedding,
    rotary_embedding.YaRNScalingRotaryEmbedding,
)
_CONCAT_K = frozenset({Fusion.CONCAT_K})
_STORES = ("update_kv_cache", "do_kv_cache_update")
_INPUT_NORM = frozenset({Fusion.INPUT_NORM_QUANT})


@dataclass(frozen=True)
class Description:
    """What a worker has loaded."""

    launch: Launch
    layers: dict[Any, Layer]  # by decoder layer, those of the draft last
    moe: MoeChoice | None
    attention_backend: str | None
    # A multimodal wrapper's language model, and a draft, may have a copy of the engine's config.
    compiled_under: list[Any]
    modules: dict[str, Any]  # of the model and its draft, by name
    changed: tuple[Obstacle, ...]  # the seams in use whose code is not as recorded


@dataclass(eq=False)
class HalfLayer:
    """One attention and its input norm, of a decoder layer that has two, as LongCat's do."""

    self_attn: Any
    input_layernorm: Any


def describe(model: torch.nn.Module, draft: torch.nn.Module | None, config: Any) -> Description:
    """A model and its speculative draft. Nothing is changed."""
    launch = _launch(config, model)
    named = dict(model.named_modules())
    if draft is not None:
        named |= dict(draft.named_modules(prefix="draft"))
    modules = list(named.values())
    backends = [
        module.attn_backend.get_name() for module in modules if isinstance(module, MLAAttention)
    ]
    layers = _layers(model, draft, config, launch)
    backends += [windowed_rules.BACKEND for layer in layers.values() if layer.windowed]
    hooks_norms = not all(_by_pass(layer.inputs, layer.mla, launch) for layer in layers.values())
    return Description(
        launch,
        layers,
        moe.chosen(model),
        next(iter(backends), None),
        [module.vllm_config for module in modules if _is_traced(module)],
        named,
        HOST.changed(_scopes(modules, launch.compiled, hooks_norms)),
    )


def _scopes(modules: list[Any], compiled: bool, hooks_norms: bool) -> set[str]:
    """The scopes of the seams in use, as seams.py names them."""
    parts = list(modules)
    for module in modules:
        parts += [getattr(module, "impl", None), linears.kernel_of(module)]
        parts += *linears.steps_of(module), *describe_mlp.parts_of(module)
    names = {ancestor.__name__ for kind in set(map(type, parts)) for ancestor in kind.__mro__}
    hooked = {f"hooked {name}" for name in names if hooks_norms}
    return names | hooked | ({"compiled"} if compiled else set())


def _by_pass(inputs: Sequence[Projection], mla: Mla | None, launch: Launch) -> bool:
    """Whether the FX pass, and no hook, would fuse a layer's norms."""
    forms = (
        reader.accepts for reader in (*inputs, mla and mla.q_b_proj) if reader and reader.accepts
    )
    return launch.compiled and not any(needs_hook(form, launch) for form in forms)


def _is_traced(module: torch.nn.Module) -> bool:
    """Whether vLLM compiles this module's forward pass."""
    return not getattr(module, "do_not_compile", True)


def _launch(config: Any, model: torch.nn.Module) -> Launch:
    """How the engine was started."""
    compilation = config.compilation_config
    traced = compilation.mode == CompilationMode.STOCK_TORCH_COMPILE or any(
        map(_is_traced, model.modules())
    )
    compiled = (
        traced
        and compilation.mode == CompilationMode.VLLM_COMPILE
        and compilation.backend == "inductor"
        and compilation.ir_enable_torch_wrap
    )
    offload, parallel = config.offload_config, config.parallel_config
    present = {
        Feature.PREFILL_CONTEXT_PARALLEL: parallel.prefill_context_parallel_size > 1,
        Feature.HISPARSE: config.attention_config.hisparse_config is not None,
        Feature.LORA: config.lora_config is not None,
        Feature.OFFLOAD: offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
        Feature.BATCH_INVARIANT: envs.VLLM_BATCH_INVARIANT,
        Feature.SPREAD_EXPERTS: parallel.enable_expert_parallel
        or parallel.enable_eplb
        or parallel.data_parallel_size > 1,
    }
    obstacles = rules.feature_obstacles([feature for feature, on in present.items() if on])
    if traced and not compiled:
        obstacles += (Obstacle("vLLM traces this model without its FX passes", rules.NORMS),)
    left = rules.LEFT_TO_AITER if rocm_aiter_ops.is_enabled() else frozenset()
    return Launch(
        host="vllm",
        fusions=rules.FUSIONS,
        compiled=compiled,
        quantisers=quantisers.available(),
        obstacles=obstacles,
        left_to_aiter=left,
        readable_gemms=rules.READABLE_GEMMS,
        all_or_none=rules.ALL_OR_NONE,
        version=HOST.version,
    )


def _layers(
    model: torch.nn.Module, draft: torch.nn.Module | None, config: Any, launch: Launch
) -> dict[Any, Layer]:
    """Each decoder layer on this rank, those of the draft last."""
    layers = {
        decoder: describe_layer(decoder, index, config.model_config, launch)
        for index, decoder in decoder_layers(model)
    }
    if draft is None:
        return layers
    alike = any(map(_is_traced, draft.modules())) == launch.compiled
    unlike = Obstacle("vLLM compiles only one of the model and its draft", rules.NORMS)
    for index, decoder in decoder_layers(draft):
        draft_config = config.speculative_config.draft_model_config
        layer = describe_layer(decoder, index, draft_config, launch)
        obstacles = layer.obstacles if alike else (unlike, *layer.obstacles)
        layers[decoder] = replace(layer, draft=True, obstacles=obstacles)
    return layers


def decoder_layers(model: torch.nn.Module) -> Iterator[tuple[int, Any]]:
    """This rank's decoder layers, each with its index in the whole model."""
    for name, module in model.named_modules():
        numbers = [int(part) for part in name.split(".") if part.isdigit()]
        if describe_windowed.is_windowed(module):
            yield extract_layer_index(module.attn.prefix), module
        if not (numbers and hasattr(module, "self_attn") and hasattr(module, "input_layernorm")):
            continue
        if isinstance(module.self_attn, torch.nn.ModuleList):
            for half in zip(module.self_attn, module.input_layernorm, strict=True):
                yield numbers[-1], HalfLayer(*half)
        else:
            wrapper = wrapper_of(module)
            yield extract_layer_index(wrapper.prefix) if wrapper else numbers[-1], module


def wrapper_of(decoder: Any) -> Any:
    """The layer's MLA wrapper, if it has one."""
    modules = decoder.self_attn.modules()
    return next(
        (module for module in modules if isinstance(module, MultiHeadLatentAttentionWrapper)), None
    )


def owner_of(decoder: Any) -> Any:
    """The module whose forward pass calls the layer's projections and latent norms."""
    return wrapper_of(decoder) or decoder.self_attn


def attention_of(decoder: Any) -> Any:
    """The MLAAttention of a layer with MLA, which has the cache and the back end."""
    return describe_sparse.attention_of(decoder) or wrapper_of(decoder).mla_attn


def norm_readers(decoder: Any) -> dict[str, Any]:
    """The projections that read the input norm or the q norm of a layer with MLA."""
    owner = owner_of(decoder)
    after_q_norm = {"q_b_proj": owner.q_b_proj, "wq_b": getattr(owner.indexer, "wq_b", None)}
    return input_linears(decoder) | {k: v for k, v in after_q_norm.items() if v is not None}


def input_linears(decoder: Any) -> dict[str, Any]:
    """The projections that read the input norm, the query's first."""
    owner = owner_of(decoder)
    names = ("fused_qkv_a_proj", "qkv_proj", "q_a_proj", "q_proj", "kv_a_proj_with_mqa")
    found = {name: each for name in names if (each := getattr(owner, name, None)) is not None}
    if describe_sparse.attention_of(decoder) and owner.indexer is not None:
        found["wk_weights_proj"] = owner.indexer.wk_weights_proj
    return found


def describe_layer(decoder: Any, index: int, model_config: Any, launch: Launch) -> Layer:
    """One decoder layer of the model that has this ModelConfig."""
    if describe_windowed.is_windowed(decoder):
        return describe_windowed.describe_layer(decoder, index, model_config.dtype)
    wrapper, dtype, readers = wrapper_of(decoder), model_config.dtype, input_linears(decoder)
    hidden_size, mla = model_config.get_hidden_size(), wrapper and _describe_mla(wrapper)
    inputs = tuple(describe_projection(*named) for named in readers.items())
    by_pass = _by_pass(inputs, mla, launch)
    obstacles = [*_norm_obstacles(decoder.input_layernorm, Fusion.INPUT_NORM_QUANT, by_pass)]
    if any(
        getattr(reader, "input_size", hidden_size) != hidden_size for reader in readers.values()
    ):
        # As in the first layer of an EAGLE3 draft.
        both = _INPUT_NORM | {Fusion.INPUT_NORM, Fusion.PROJECTIONS}
        obstacles.append(Obstacle("the projection reads more than the input norm", both))
    sparse = describe_sparse.attention_of(decoder)
    if sparse:
        mla = describe_sparse.describe_mla(sparse)
        obstacles += describe_sparse.obstacles(decoder, index, mla, name_of(dtype))
        obstacles += _norm_obstacles(sparse.q_a_layernorm, Fusion.ROPE_STORE, False)
        obstacles += _norm_obstacles(sparse.kv_a_layernorm, Fusion.ROPE_STORE, False)
    elif wrapper:
        obstacles += _attention_obstacles(wrapper, dtype, by_pass)
        if getattr(decoder, "use_sequence_parallel_moe", False):
            obstacles.append(rules.GATHERED_INPUT)
        if not by_pass and type(decoder).__name__ not in PLAIN_DECODERS.values():
            reason = f"the input norm of {type(decoder).__name__} is not hooked"
            obstacles.append(Obstacle(reason, _INPUT_NORM))
        if not by_pass:
            obstacles += foreign.taken(_INPUT_NORM, decoder.self_attn)
    elif any(isinstance(module, MLAAttention) for module in decoder.self_attn.modules()):
        obstacles.append(_unknown_class(decoder.self_attn, by_pass))
    if mla and mla.q_b_proj:
        if wrapper and getattr(model_config.hf_text_config, "llama_4_scaling", None):
            obstacles.append(rules.SCALED_QUERY)
        obstacles += _passed_by_projections(wrapper or sparse, mla.shape, hidden_size)
    if mla:
        o_proj = owner_of(decoder).o_proj
        obstacles += describe_decode.obstacles(
            attention_of(decoder), o_proj=o_proj, hidden_size=hidden_size
        )
    if mla and not by_pass:
        obstacles += _wrapped_readers(decoder, readers)
    mlp, after_attention = describe_mlp.describe(decoder, hidden_size)
    if mlp and mlp.experts and mlp.projections[0].accepts:
        after_attention += _moe_norm_obstacles(decoder)
    return Layer(
        index=index,
        hidden_size=hidden_size,
        dtype=name_of(dtype),
        inputs=inputs,
        mla=mla,
        obstacles=(*obstacles, *after_attention),
        needs=sparse_rules.needs(mla) if sparse and mla else (),
        mlp=mlp,
    )


def _moe_norm_obstacles(decoder: Any) -> Iterator[Obstacle]:
    """Code that we do not know might change the norm's output in place, before the experts."""
    fusions = frozenset({Fusion.MOE_NORM_QUANT})
    yield from _norm_obstacles(decoder.post_attention_layernorm, Fusion.MOE_NORM_QUANT, False)
    yield from foreign.overridden(fusions, decoder, "forward")
    yield from foreign.taken(fusions, decoder.mlp)


def _passed_by_projections(owner: Any, shape: MlaShape, hidden_size: int) -> Iterator[Obstacle]:
    q_rank, rope = shape.q_lora_rank or 0, shape.qk_rope_head_dim
    sizes = {
        "fused_qkv_a_proj": (q_rank + shape.kv_lora_rank + rope, hidden_size),
        "q_b_proj": (shape.num_heads * (shape.qk_nope_head_dim + rope), q_rank),
    }
    for name, (rows, columns) in sizes.items():
        if reason := linears.raw_weights_refusal(name, getattr(owner, name), rows, columns):
            yield only(Fusion.PROJECTIONS, reason)
    yield from _norm_obstacles(owner.q_a_layernorm, Fusion.PROJECTIONS, False)


def _wrapped_readers(decoder: Any, inputs: Collection[str]) -> Iterator[Obstacle]:
    """Code that we did not write may take a hooked norm's output for a tensor."""
    for name, linear in norm_readers(decoder).items():
        if reason := linears.wrapped(linear):
            yield only(Fusion.INPUT_NORM_QUANT if name in inputs else Fusion.Q_NORM_QUANT, reason)


def _describe_mla(wrapper: Any) -> Mla:
    shape = MlaShape(*(getattr(wrapper, field) for field in MlaShape.__dataclass_fields__))
    q_b_proj = describe_projection("q_b_proj", wrapper.q_b_proj) if wrapper.q_lora_rank else None
    cache = rules.cache_of(wrapper.mla_attn.kv_cache_dtype)
    projects = hasattr(wrapper.o_proj, "quant_method")  # A model may give it an identity.
    o_proj = describe_projection("o_proj", wrapper.o_proj) if projects else None
    return Mla(shape, cache, q_b_proj, o_proj=o_proj)


def _unknown_class(module: Any, by_pass: bool) -> Obstacle:
    reason = f"{type(module).__name__} is not a class that mlafuse hooks"
    return Obstacle(reason, rules.LAYER_HOOKS if by_pass else frozenset(Fusion))


def _norm_obstacles(norm: Any, fusion: Fusion, by_pass: bool) -> Iterator[Obstacle]:
    # The pass judges a norm by its ops, whatever its class.
    if by_pass:
        return
    if not is_plain(norm):
        yield only(fusion, f"{type(norm).__name__} is not a plain RMSNorm")
    yield from foreign.taken(frozenset({fusion}), norm)


def _attention_obstacles(wrapper: Any, dtype: torch.dtype, by_pass: bool) -> Iterator[Obstacle]:
    attention, rotary, kv_norm = wrapper.mla_attn, wrapper.rotary_emb, wrapper.kv_a_layernorm
    if wrapper.is_sparse:
        yield rules.SPARSE
    if type(wrapper) not in (MultiHeadLatentAttentionWrapper, FusedAttention):
        yield _unknown_class(wrapper, by_pass)
    if type(attention) is not MLAAttention:
        yield _unknown_class(attention, by_pass)
    # A hooked norm hands the wrapper's forward pass something other than a tensor.
    inside = AROUND_ATTENTION if by_pass else frozenset(Fusion) - {Fusion.CONCAT_K}
    yield from foreign.taken(inside, wrapper)
    for passed_by in (rotary, kv_norm, attention, attention.impl):
        yield from foreign.taken(AROUND_ATTENTION, passed_by, *_STORES)
    yield from foreign.taken(frozenset({Fusion.DECODE_QUERY}), attention, "_prepare_mqa_query")
    yield from foreign.taken(_CONCAT_K, attention.impl, "_concat_k_nope_k_pe")
    yield from foreign.overridden(AROUND_ATTENTION, attention.impl, "do_kv_cache_update")
    yield from foreign.overridden(_CONCAT_K, attention.impl, "_concat_k_nope_k_pe")
    yield from rules.attention_obstacles(
        attention.attn_backend.get_name(),
        attention.impl.dcp_world_size > 1,
        attention.is_aiter_triton_fp8_bmm_enabled or attention.is_aiter_triton_fp4_bmm_enabled,
    )
    if wrapper.q_lora_rank:
        yield from _norm_obstacles(wrapper.q_a_layernorm, Fusion.Q_NORM_QUANT, by_pass)
    if wrapper.fuse_qkv_rmsnorm:
        yield only(Fusion.Q_NORM_QUANT, "the model has its own kernel for the latent norms")
    yield from rules.cache_obstacles(attention.kv_cache_dtype, name_of(dtype))
    faults = {
        "the attention output is gated": wrapper.g_proj is not None,
        "the layer reads another layer's cache": attention.kv_sharing_target_layer_name,
        "the kv norm is not a plain RMSNorm in the model's dtype": (
            not is_plain(kv_norm) or kv_norm.weight.dtype != dtype
        ),
        f"{type(rotary).__name__} is not a RoPE that mlafuse knows": rotary is not None
        and (type(rotary) not in _PLAIN_ROTARIES or rotary.rotary_dim != wrapper.qk_rope_head_dim),
        "the cache has more than one scale": attention._k_scale.numel() * attention._q_scale.numel()
        != 1,
    }
    yield from (Obstacle(reason, AROUND_ATTENTION) for reason, on in faults.items() if on)
