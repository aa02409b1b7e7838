"""Built layers and the engine's configuration, as facts for the guards."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from sglang.srt import runtime_context as context
from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer as HostIndexer
from sglang.srt.layers.layer_boundary.prepare import reads_quantized
from sglang.srt.layers.layernorm import LayerNorm, RMSNorm
from sglang.srt.models.deepseek_v2 import DeepseekV2AttentionMLA
from sglang.srt.utils.aiter import use_aiter

from mlafuse.formats import MlaShape
from mlafuse.formats.indexer import ROPE_WIDTH
from mlafuse.hardware import Gpu
from mlafuse.hosts.sglang import attention as attention_hooks
from mlafuse.hosts.sglang import indexer as indexer_hooks
from mlafuse.hosts.sglang.linears import describe_projection
from mlafuse.hosts.sglang.rivals import replaced, watched
from mlafuse.ops.checks import name_of
from mlafuse.plan import Cache, Launch, Layer, Mla, Obstacle
from mlafuse.plan import sglang as rules
from mlafuse.plan.facts import AROUND_ATTENTION, Indexer, only
from mlafuse.plan.sglang import Feature
from mlafuse.settings import Fusion

_ATTENTIONS = (DeepseekV2AttentionMLA, attention_hooks.FusedAttention)
_INDEXERS = (HostIndexer, indexer_hooks.SharingIndexer, indexer_hooks.FusedIndexer)
# Between their input norm and attention, these touch the hidden state in no way.
_PLAIN_DECODERS = ("DeepseekV2DecoderLayer", "Glm4MoeLiteDecoderLayer")
# These differ only in how they fill their table.
_PLAIN_ROTARIES = ("RotaryEmbedding", "DeepseekScalingRotaryEmbedding")
# Sparse attention's kernels that take a rotated query. TensorRT-LLM's does so too, but as FP8.
_SPARSE_KERNELS = {
    *("aiter", "fa3", "flashinfer_sparse_mla", "flashmla_kv", "flashmla_sparse"),
    *("tilelang", "triton"),
}


def describe_launch(model: torch.nn.Module, sized_late: bool) -> Launch:
    """How the engine was started. With `sized_late`, it resizes its pool after capturing graphs."""
    parallel, memory, run = context.get_parallel(), context.get_memory(), context.get_exec()
    graphs, speculation = run.graph.cuda_graph_config, context.get_spec()
    backends = (*context.attention_backends(), speculation.speculative_draft_attention_backend)
    present = {
        Feature.DECODE_CONTEXT: parallel.attn_dcp_size > 1,
        Feature.PREFILL_CONTEXT: parallel.attn_cp_size > 1 or parallel.enable_prefill_cp,
        Feature.TREE_DRAFTS: (speculation.speculative_eagle_topk or 1) > 1,
        Feature.FLASHINFER_DRAFTS: speculation.speculative_algorithm and "flashinfer" in backends,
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
    }
    formats = (getattr(each, "_resolve_gfx95_quant_format", str)() for _, each in decoders(model))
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


def is_scaled(attention: Any) -> bool:
    """Whether a layer's checkpoint has a `k_scale` other than 1."""
    scale = attention.attn_mqa.k_scale
    return scale is not None and float(scale) != 1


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
    layer = replace(
        layer,
        inputs=tuple(describe_projection(*it, dtype) for it in input_linears(attention).items()),
        mla=Mla(shape, cache(shape), q_b_proj, indexer),
        obstacles=tuple(_layer_obstacles(decoder, dtype)),
    )
    return rules.completed(layer, backend, gpu, use_aiter(), is_scaled(attention))


def _layer_obstacles(decoder: Any, dtype: torch.dtype) -> Iterator[Obstacle]:
    attention = decoder.self_attn
    if type(attention) not in _ATTENTIONS:
        reason = f"{type(attention).__name__} is not a class that mlafuse hooks"
        yield Obstacle(reason, rules.ALL_BUT_STORE)
        return
    if attention.rocm_fused_decode_mla:
        yield Obstacle("not verified with SGLANG_ROCM_FUSED_DECODE_MLA", rules.ALL_BUT_STORE)
    if attention.attn_mqa.sliding_window_size > 0:
        yield Obstacle("not verified with a sliding window", rules.BY_SLOT)
    if type(decoder).__name__ not in _PLAIN_DECODERS:
        reason = f"the input norm of {type(decoder).__name__} is not hooked"
        yield only(Fusion.INPUT_NORM_QUANT, reason)
    elif not all(reads_quantized(path.entry) for path in decoder.attn_boundary.plan.paths.values()):
        yield rules.GATHERED_INPUT
    faults = {
        Fusion.INPUT_NORM_QUANT: _norm_fault(decoder.input_layernorm, "input", dtype),
        Fusion.Q_NORM_QUANT: attention.q_lora_rank
        and _norm_fault(attention.q_a_layernorm, "q", dtype),
        Fusion.ROPE_STORE: _rope_store_fault(attention, dtype),
        Fusion.PROJECTIONS: attention.q_lora_rank and _projections_fault(attention, dtype),
        Fusion.CONCAT_K: replaced(attention, *attention_hooks.JOINING),
        Fusion.INDEXER: attention.indexer and _indexer_fault(attention.indexer),
    }
    yield from (only(fusion, fault) for fusion, fault in faults.items() if fault)
    # Code that we did not write may take a norm's output for a tensor.
    if rival := replaced(attention, "forward", "forward_prepare", *attention_hooks.REPLACED):
        yield Obstacle(rival, rules.NORMS | AROUND_ATTENTION)
    if attention.w_kc is not None and attention.w_kc.dtype != dtype:
        yield rules.QUANTISED_W_UK


def _norm_fault(norm: Any, which: str, dtype: torch.dtype) -> str | None:
    plain = (
        type(norm) is RMSNorm
        and norm.has_weight
        and norm.weight.dtype == dtype
        and not (norm.cast_x_before_out_mul or norm.fp32_residual or norm.override_orig_dtype)
        and norm.variance_size_override is None
    )
    return watched(norm) if plain else f"the {which} norm is not a plain RMSNorm"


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
        or _norm_fault(attention.kv_a_layernorm, "kv", dtype)
        or _rotary_fault(attention.rotary_emb)
    )


def _projections_fault(attention: Any, dtype: torch.dtype) -> str | None:
    if hasattr(attention, "q_a_proj"):
        return "the A projection is in two parts"
    linears = attention.fused_qkv_a_proj_with_mqa, attention.q_b_proj
    if any(getattr(each, "bias", None) is not None for each in linears):
        return "a projection has a bias"
    return (
        replaced(attention, *attention_hooks.PROJECTING)
        or next(filter(None, map(watched, linears)), None)
        or _norm_fault(attention.q_a_layernorm, "q", dtype)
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
