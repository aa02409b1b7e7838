"""Built layers and the engine's configuration, as facts for the guards."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from sglang.srt import runtime_context as context
from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer as HostIndexer
from sglang.srt.layers.layer_boundary.prepare import reads_quantized
from sglang.srt.layers.layernorm import LayerNorm
from sglang.srt.layers.moe.topk import is_expert_remapping_enabled
from sglang.srt.models.deepseek_v2 import DeepseekV2AttentionMLA
from sglang.srt.utils.aiter import use_aiter

from mlafuse.formats import MlaShape
from mlafuse.formats.indexer import ROPE_WIDTH
from mlafuse.fusions import AROUND_ATTENTION, ATTENTION, Fusion
from mlafuse.hardware import Gpu
from mlafuse.hosts.sglang import backends
from mlafuse.hosts.sglang.blocks import attention as attention_hooks
from mlafuse.hosts.sglang.blocks import (
    describe_decode,
    describe_mlp,
    describe_windowed,
    linears,
    moe,
    pool,
)
from mlafuse.hosts.sglang.blocks import indexer as indexer_hooks
from mlafuse.hosts.sglang.blocks.linears import describe_projection
from mlafuse.hosts.sglang.blocks.norms import norm_fault
from mlafuse.hosts.sglang.foreign import replaced, watched
from mlafuse.hosts.sglang.rules import families
from mlafuse.hosts.sglang.rules import launch as rules
from mlafuse.hosts.sglang.rules.launch import Feature
from mlafuse.hosts.sglang.seams import HOST
from mlafuse.model.layer import Cache, Indexer, Layer, Mla, Projection
from mlafuse.model.obstacles import Obstacle, Trait, by_trait, only
from mlafuse.plan import Launch, MoeChoice
from mlafuse.runtime import library
from mlafuse.runtime.checks import name_of

_ATTENTIONS = (DeepseekV2AttentionMLA, attention_hooks.FusedAttention)
_INDEXERS = (HostIndexer, *indexer_hooks.CLASSES)
# These differ only in how they fill their table.
_PLAIN_ROTARIES = ("RotaryEmbedding", "DeepseekScalingRotaryEmbedding")
# Sparse attention's kernels that take a rotated query. TensorRT-LLM's does so too, but as FP8.
_SPARSE_KERNELS = {
    *("aiter", "fa3", "flashinfer_sparse_mla", "flashmla_kv", "flashmla_sparse"),
    *("tilelang", "triton"),
}


@dataclass(frozen=True)
class Description:
    """What a runner has built. `changed` has the seams in use that are not as recorded."""

    launch: Launch
    layers: dict[Any, Layer]  # by decoder layer
    moe: MoeChoice | None
    backend: str
    changed: tuple[Obstacle, ...]


def describe_runner(runner: Any) -> Description:
    """A runner that has its pool and back end but no graphs. Nothing is changed."""
    gpu, kv_pool = library.gpu_of(device_of(runner)), runner.token_to_kv_pool
    names = runner.prefill_attention_backend_str, runner.decode_attention_backend_str
    backend = _backend_name(names)
    launch = describe_launch(runner.model, getattr(kv_pool, "post_capture_active", False))
    cache = partial(pool.describe_cache, kv_pool, dtype=runner.model_config.dtype, gpu=gpu)
    layers = _layers(runner, backend, gpu, cache)
    latent = [decoder for decoder, layer in layers.items() if layer.mla]
    windowed = [decoder for decoder, layer in layers.items() if layer.windowed]
    if latent or windowed:
        faults = (
            _backend_faults(runner, backend) if latent else describe_windowed.runner_faults(runner)
        )
        launch = replace(launch, obstacles=(*launch.obstacles, *faults))
    scopes = {"rocm" if is_rocm() else "cuda", *names}.union(
        *map(_scopes_of, latent), *map(describe_windowed.scopes_of, windowed)
    )
    experts = moe.chosen(runner.model)
    return Description(
        launch=replace(launch, version=HOST.version),
        layers=layers,
        moe=MoeChoice(experts, {}) if experts else None,
        backend=backend,
        changed=HOST.changed(scopes) if latent or windowed else (),
    )


def describe_before_the_pool(configurator: Any, gpu: Gpu) -> list[Layer]:
    """The layers, with the cache that SGLang is about to make for them."""
    stored, own = name_of(configurator.kv_cache_dtype), name_of(configurator.model_config.dtype)

    def cache(shape: MlaShape) -> Cache:
        return rules.cache_of(stored, shape.kv_lora_rank + shape.qk_rope_head_dim, shape, own, gpu)

    backend = _backend_name(context.attention_backends())
    return list(_layers(configurator, backend, gpu, cache).values())


def device_of(holder: Any) -> torch.device:
    """The device of a runner or of its pool's configurator."""
    if holder.device == "cpu":
        return torch.device("cpu")
    return torch.device(holder.device, holder.gpu_id)


def is_rocm() -> bool:
    """Whether layers take SGLang's ROCm paths."""
    return bool(context.get_platform().is_hip)


def _backend_name(names: Iterable[str | None]) -> str:
    """The attention back end, or both where prefill and decode differ."""
    return " and ".join(dict.fromkeys(map(str, names)))


def _backend_faults(runner: Any, name: str) -> Iterator[Obstacle]:
    hooks = backends.module_of(name)
    for backend in backends.instances(runner):
        if hooks and type(backend) not in (hooks.Host, hooks.Fused):
            reason = f"{type(backend).__name__} is not an attention back end that mlafuse hooks"
            yield by_trait(reason, Trait.USES_SLOTS)
        elif not hooks and (rival := replaced(backend, "forward_decode", "forward_extend")):
            yield Obstacle(rival, ATTENTION)
        elif hooks and (rival := replaced(backend, "forward_decode", "forward_extend")):
            yield Obstacle(rival, AROUND_ATTENTION | {Fusion.GATHER_KV})


def _scopes_of(decoder: Any) -> set[str]:
    layer = decoder.self_attn
    projections = [reader for fusion in rules.NORMS for reader in readers(layer, fusion).values()]
    projections += filter(None, (layer.o_proj, getattr(layer.indexer, "wk_weights_proj", None)))
    own = {type(decoder).__name__, *["sparse"] * layer.use_dsa}
    return own.union(describe_mlp.scopes_of(decoder), *map(linears.scopes_of, projections))


def _layers(
    holder: Any, backend: str, gpu: Gpu, cache: Callable[[MlaShape], Cache]
) -> dict[Any, Layer]:
    """The model's layers. They share a back end, so one that cannot gather stops them all."""
    layers = {
        decoder: describe_layer(decoder, index, holder.model_config, backend, gpu, cache)
        for index, decoder in decoders(holder.model)
    }
    obstacles = [obstacle for layer in layers.values() for obstacle in layer.obstacles]
    against = Fusion.GATHER_KV.spec.objection(obstacles)
    shared = [only(Fusion.GATHER_KV, against)] if against else []
    if not any(layer.windowed for layer in layers.values()):
        shared += families.obstacles(holder.model_config.hf_config.architectures[0])
    return {
        decoder: replace(layer, obstacles=(*layer.obstacles, *shared), draft=holder.is_draft_worker)
        for decoder, layer in layers.items()
    }


def describe_launch(model: torch.nn.Module, sized_late: bool) -> Launch:
    """How the engine was started. With `sized_late`, it resizes its pool after capturing graphs."""
    parallel, memory, run = context.get_parallel(), context.get_memory(), context.get_exec()
    graphs, speculation = run.graph.cuda_graph_config, context.get_spec()
    names = (*context.attention_backends(), speculation.speculative_draft_attention_backend)
    present = {
        Feature.DECODE_CONTEXT: parallel.attn_dcp_size > 1,
        Feature.PREFILL_CONTEXT: parallel.attn_cp_size > 1 or parallel.enable_prefill_cp,
        Feature.TREE_DRAFTS: (speculation.speculative_eagle_topk or 1) > 1,
        Feature.FLASHINFER_DRAFTS: speculation.speculative_algorithm and "flashinfer" in names,
        Feature.DIFFUSION: run.dllm.dllm_algorithm,
        Feature.HISPARSE: memory.enable_hisparse,
        Feature.POOL_MODE: sized_late
        or memory.enable_unified_memory
        or memory.enable_page_major_kv_layout
        or parallel.enable_kv_cache_sharding
        or context.get_schedule().prefill_only_disable_kv_cache
        or context.get_observability().kv_canary != "none",
        Feature.LORA: context.get_lora().enable_lora,
        Feature.GRAPH_MODE: graphs
        and (graphs.prefill.backend == "full" or graphs.decode.backend == "breakable"),
        Feature.COMPILE: context.get_flags().capture.enable_torch_compile
        or run.kernel.enable_nvidia_megakernel
        or run.kernel.enable_amd_monokernel,
        Feature.OFFLOAD: run.offload.cpu_offload_gb > 0 or run.offload.offload_group_size > 0,
        Feature.DETERMINISTIC: run.deterministic.enable_deterministic_inference
        or run.deterministic.rl_on_policy_target,
        Feature.SPREAD_EXPERTS: parallel.moe_ep_size > 1
        or run.moe.moe_a2a_backend != "none"
        or is_expert_remapping_enabled(),
    }
    formats = (
        getattr(decoder, "_resolve_gfx95_quant_format", str)() for _, decoder in decoders(model)
    )
    return rules.launch(filter(present.get, present), use_aiter(), any(formats))


def decoders(model: torch.nn.Module) -> Iterator[tuple[int, Any]]:
    """This rank's decoder layers, each with its index in the whole model."""
    for name, module in model.named_modules():
        if hasattr(module, "self_attn") and hasattr(module, "input_layernorm"):
            numbers = [int(part) for part in name.split(".") if part.isdigit()]
            yield numbers[-1] if numbers else 0, module  # an MTP model's only layer has none


def input_linears(attention: Any) -> dict[str, Any]:
    """The projections that read the input norm, the query's first."""
    if hasattr(attention, "fused_qkv_a_proj_with_mqa"):
        return {"fused_qkv_a_proj": attention.fused_qkv_a_proj_with_mqa}
    names = ("q_a_proj", "q_proj", "kv_a_proj_with_mqa")
    return {name: getattr(attention, name) for name in names if hasattr(attention, name)}


def indexer_readers(attention: Any, fusion: Fusion) -> dict[str, Any]:
    """The indexer's projection that reads the norm of `fusion` and may be quantised, if any."""
    name = "wk" if fusion == Fusion.INPUT_NORM_QUANT else "wq_b"
    return {name: getattr(attention.indexer, name)} if hasattr(attention.indexer, name) else {}


def readers(attention: Any, fusion: Fusion) -> dict[str, Any]:
    """The projections that read the norm of `fusion`. The first decides what it emits."""
    if fusion == Fusion.INPUT_NORM_QUANT:
        return input_linears(attention) | indexer_readers(attention, fusion)
    if not hasattr(attention, "q_b_proj"):
        return {}
    return {"q_b_proj": attention.q_b_proj} | indexer_readers(attention, fusion)


def is_hosts_indexer(indexer: Any) -> bool:
    """Whether we may change this indexer's class."""
    return type(indexer) in _INDEXERS and not replaced(indexer, *indexer_hooks.REPLACED)


def describe_layer(
    decoder: Any,
    index: int,
    config: Any,
    backend: str,
    gpu: Gpu,
    cache: Callable[[MlaShape], Cache],
) -> Layer:
    """One decoder layer of a model with this ModelConfig."""
    attention, dtype = decoder.self_attn, config.dtype
    if describe_windowed.is_windowed(decoder, gpu):
        return describe_windowed.describe_layer(decoder, index, dtype)
    layer = Layer(index, config.hidden_size, name_of(dtype), ())
    if not isinstance(attention, DeepseekV2AttentionMLA):
        return layer
    _, *widths = MlaShape.__dataclass_fields__
    shape = MlaShape(attention.num_local_heads, *(getattr(attention, name) for name in widths))
    q_b_proj, built, indexer = getattr(attention, "q_b_proj", None), attention.indexer, None
    if hasattr(built, "wq_b"):
        wq_b = describe_projection("wq_b", built.wq_b, dtype)
        indexer = Indexer(built.n_heads, built.head_dim, wq_b)
    q_b_proj = q_b_proj and describe_projection("q_b_proj", q_b_proj, dtype)
    o_proj = describe_projection("o_proj", attention.o_proj, dtype)
    # An EAGLE3 draft's attention reads the embedding beside the hidden state.
    reader, *_ = input_linears(attention).values()
    width = getattr(reader, "base_layer", reader).input_size
    mlp, after_attention = describe_mlp.describe(decoder, width, dtype)
    layer = replace(
        layer,
        hidden_size=width,
        inputs=tuple(
            describe_projection(*named, dtype) for named in input_linears(attention).items()
        ),
        mla=Mla(shape, cache(shape), q_b_proj, indexer, o_proj, sparse=attention.use_dsa),
        obstacles=(*_layer_obstacles(decoder, width, dtype), *after_attention),
        mlp=mlp,
    )
    return rules.completed(layer, backend, gpu, use_aiter())


def _layer_obstacles(decoder: Any, width: int, dtype: torch.dtype) -> Iterator[Obstacle]:
    attention = decoder.self_attn
    if type(attention) not in _ATTENTIONS:
        reason = f"{type(attention).__name__} is not a class that mlafuse hooks"
        yield Obstacle(reason, rules.ALL_BUT_STORE)
        return
    yield from describe_decode.obstacles(attention, hidden_size=width)
    if attention.rocm_fused_decode_mla:
        yield Obstacle("not verified with SGLANG_ROCM_FUSED_DECODE_MLA", rules.ALL_BUT_STORE)
    if attention.attn_mqa.sliding_window_size > 0:
        yield by_trait("not verified with a sliding window", Trait.USES_SLOTS)
    if type(decoder).__name__ not in families.PLAIN_DECODERS.values():
        reason = f"the input norm of {type(decoder).__name__} is not hooked"
        yield only(Fusion.INPUT_NORM_QUANT, reason)
    elif not all(reads_quantized(path.entry) for path in decoder.attn_boundary.plan.paths.values()):
        yield rules.GATHERED_INPUT
    faults = {
        Fusion.INPUT_NORM_QUANT: norm_fault(decoder.input_layernorm, "input", dtype)
        or _readers_fault(attention, Fusion.INPUT_NORM_QUANT),
        Fusion.Q_NORM_QUANT: attention.q_lora_rank
        and (
            norm_fault(attention.q_a_layernorm, "q", dtype)
            or _readers_fault(attention, Fusion.Q_NORM_QUANT)
        ),
        Fusion.MOE_NORM_QUANT: _moe_norm_fault(decoder, dtype),
        Fusion.ROPE_STORE: _rope_store_fault(attention, dtype),
        Fusion.PROJECTIONS: attention.q_lora_rank and _projections_fault(attention, width, dtype),
        Fusion.CONCAT_K: replaced(attention, *attention_hooks.JOINING),
        Fusion.INDEXER: attention.indexer and _indexer_fault(attention.indexer),
        Fusion.INDEX_PROJECTIONS: attention.indexer
        and _index_projections_fault(attention, width, dtype),
    }
    yield from (only(fusion, fault) for fusion, fault in faults.items() if fault)
    # Code that we did not write may take a norm's output for a tensor.
    if rival := replaced(attention, "forward", "forward_prepare", *attention_hooks.REPLACED):
        yield Obstacle(rival, rules.NORMS | AROUND_ATTENTION)
    if attention.w_kc is not None and attention.w_kc.dtype != dtype:
        yield rules.QUANTISED_W_UK


def _moe_norm_fault(decoder: Any, dtype: torch.dtype) -> str | None:
    """Code that we do not know might change the norm's output in place, before the experts."""
    if not describe_mlp.has_experts(decoder):
        return None
    if type(decoder).__name__ != "DeepseekV2DecoderLayer":
        return f"the post-attention norm of {type(decoder).__name__} is not hooked"
    return norm_fault(decoder.post_attention_layernorm, "post-attention", dtype)


def _rotary_fault(rotary: Any) -> str | None:
    if type(rotary).__name__ not in _PLAIN_ROTARIES:
        return f"{type(rotary).__name__} is not a RoPE that mlafuse knows"
    return watched(rotary)


def _rope_store_fault(attention: Any, dtype: torch.dtype) -> str | None:
    kernel = context.get_exec().kernel
    sparse = {kernel.dsa_prefill_backend, kernel.dsa_decode_backend}
    # With a 16-bit cache, TensorRT-LLM's kernel takes the same query as the others.
    fp8 = attention.kv_cache_dtype.startswith("fp8")
    known = sparse == {"trtllm"} or sparse <= _SPARSE_KERNELS | (set() if fp8 else {"trtllm"})
    faults = {
        f"not verified with the sparse kernels {', '.join(sorted(map(str, sparse)))}": (
            attention.use_dsa and not (known and attention.q_lora_rank)
        ),
        "the layer reads another layer's cache": "save_kv_cache" in vars(attention),
        "the weights are still loading": attention.w_kc is None,
        "not verified with DeepGEMM's batched GEMM": attention.use_deep_gemm_bmm,
    }
    return (
        next(filter(faults.get, faults), None)
        or norm_fault(attention.kv_a_layernorm, "kv", dtype)
        or _rotary_fault(attention.rotary_emb)
    )


def _readers_fault(attention: Any, fusion: Fusion) -> str | None:
    """Code that we did not write may take a norm's output for a tensor."""
    wrapped = map(linears.wrapped, readers(attention, fusion).values())
    return replaced(attention, *attention_hooks.PROJECTING) or next(filter(None, wrapped), None)


def _projections_fault(attention: Any, width: int, dtype: torch.dtype) -> str | None:
    if hasattr(attention, "q_a_proj"):
        return "the A projection is in two parts"
    a, q_b = attention.fused_qkv_a_proj_with_mqa, attention.q_b_proj
    rank, rope = attention.q_lora_rank, attention.qk_rope_head_dim
    latents = rank + attention.kv_lora_rank + rope
    queries = attention.num_local_heads * (attention.qk_nope_head_dim + rope)
    return (
        replaced(attention, *attention_hooks.PROJECTING)
        or linears.raw_weights_refusal("fused_qkv_a_proj", a, rows=latents, columns=width)
        or linears.raw_weights_refusal("q_b_proj", q_b, rows=queries, columns=rank)
        or norm_fault(attention.q_a_layernorm, "q", dtype)
    )


def _indexer_fault(indexer: Any) -> str | None:
    if type(indexer) not in _INDEXERS:
        return f"{type(indexer).__name__} is not a class that mlafuse hooks"
    if indexer.use_dsa_indexer_fusion:
        return rules.HOSTS_INDEXER.reason
    norm = indexer.k_norm
    steps = type(norm), indexer.rope_head_dim, indexer.apply_hadamard, indexer.bf16_head_gate
    if steps != (LayerNorm, ROPE_WIDTH, True, False):
        return "the indexer's steps differ from DeepSeek-V3.2's"
    return (
        replaced(indexer, *indexer_hooks.REPLACED)
        or watched(norm)
        or _rotary_fault(indexer.rotary_emb)
    )


def _index_projections_fault(attention: Any, width: int, dtype: torch.dtype) -> str | None:
    """Where SGLang does not fuse the indexer itself, `_indexer_fault` counts too."""
    indexer = attention.indexer
    if type(indexer) not in _INDEXERS:
        return f"{type(indexer).__name__} is not a class that mlafuse hooks"
    if indexer.ssmax_scaling_s is not None:
        return rules.SSMAX.reason
    steps = type(indexer.k_norm), indexer.rope_head_dim, indexer.linear_gate
    if steps != (LayerNorm, ROPE_WIDTH, None):
        return "the indexer's steps differ from GLM-5's"
    sizes = {"wq_b": (indexer.head_dim * indexer.n_heads, indexer.q_lora_rank)}
    if indexer.use_dsa_indexer_fusion:
        sizes["wk_weights_proj"] = indexer.head_dim + indexer.n_heads, width
    else:
        key, query = (
            linears.describe_projection("", it, dtype) for it in (indexer.wk, indexer.wq_b)
        )
        if key not in (query, Projection("")):
            return "the indexer's wk is quantised in another way than its wq_b"
        sizes |= {"wk": (indexer.head_dim, width), "weights_proj": (indexer.n_heads, width)}
    refusals = (
        linears.raw_weights_refusal(name, getattr(indexer, name), rows=rows, columns=columns)
        for name, (rows, columns) in sizes.items()
    )
    return (
        replaced(attention, "run_mla_indexer")
        or replaced(indexer, *indexer_hooks.REPLACED, *indexer_hooks.PROJECTING)
        or watched(indexer)
        or next(filter(None, refusals), None)
    )
