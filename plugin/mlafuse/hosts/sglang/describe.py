"""Built layers and the engine's configuration, as facts for the guards."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from sglang.srt import runtime_context as context
from sglang.srt.layers.layer_boundary.prepare import reads_quantized
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.models.deepseek_v2 import DeepseekV2AttentionMLA

from mlafuse.formats import MlaShape
from mlafuse.hardware import Gpu
from mlafuse.hosts.sglang.attention import AbsorbingAttention, FusedAttention
from mlafuse.hosts.sglang.linears import describe_projection
from mlafuse.hosts.sglang.pool import name_of
from mlafuse.hosts.sglang.sparse import SparseAttention
from mlafuse.plan import Cache, Launch, Layer, Mla, Obstacle
from mlafuse.plan import sglang as rules
from mlafuse.plan.sglang import Feature
from mlafuse.settings import Fusion

_OURS = (FusedAttention, AbsorbingAttention, SparseAttention)
# Between their input norm and attention, these touch the hidden state in no way.
_PLAIN_DECODERS = ("DeepseekV2DecoderLayer", "Glm4MoeLiteDecoderLayer")
# These differ only in how they fill their table.
_PLAIN_ROTARIES = ("RotaryEmbedding", "DeepseekScalingRotaryEmbedding")


def describe_launch(gpu: Gpu, sized_late: bool) -> Launch:
    """How the engine was started. With `sized_late`, it resizes its pool after capturing graphs."""
    parallel, memory, run = context.get_parallel(), context.get_memory(), context.get_exec()
    graphs = run.graph.cuda_graph_config
    present = {
        Feature.DP_ATTENTION: parallel.attn_dp_size > 1,
        Feature.CONTEXT_PARALLEL: parallel.attn_cp_size * parallel.attn_dcp_size > 1
        or parallel.enable_prefill_cp,
        Feature.SCATTERED_INPUT: parallel.enable_attn_tp_input_scattered
        or parallel.enable_layernorm_sp,
        Feature.SPECULATION: context.get_spec().speculative_algorithm,
        Feature.DIFFUSION: run.dllm.dllm_algorithm,
        Feature.HOST_CACHE: memory.enable_hierarchical_cache
        or memory.enable_hisparse
        or memory.enable_lmcache
        or memory.enable_flexkv,
        Feature.DISAGGREGATION: context.get_disagg().disaggregation_mode != "null",
        Feature.POOL_MODE: sized_late
        or memory.enable_unified_memory
        or memory.enable_page_major_kv_layout
        or parallel.enable_kv_cache_sharding
        or context.get_schedule().prefill_only_disable_kv_cache
        or context.get_observability().kv_canary != "none",
        Feature.MICRO_BATCHES: run.overlap.enable_two_batch_overlap,
        Feature.LORA: context.get_lora().enable_lora,
        Feature.OFFLOAD: run.offload.cpu_offload_gb > 0 or run.offload.offload_group_size > 0,
        Feature.MEMORY_SAVER: run.features.enable_memory_saver,
        Feature.GRAPH_MODE: graphs
        and (graphs.prefill.backend == "full" or graphs.decode.backend == "breakable"),
        Feature.COMPILE: context.get_flags().capture.enable_torch_compile
        or run.kernel.enable_nvidia_megakernel,
        Feature.DETERMINISTIC: run.deterministic.enable_deterministic_inference
        or run.deterministic.rl_on_policy_target,
    }
    return rules.launch(gpu, [feature for feature, on in present.items() if on])


def backend_name() -> str:
    """The attention back end, or both where prefill and decode differ."""
    return " and ".join(dict.fromkeys(map(str, context.attention_backends())))


def decoder_layers(model: torch.nn.Module) -> Iterator[tuple[int, Any]]:
    """This rank's decoder layers, each with its index in the whole model."""
    for name, module in model.named_modules():
        numbers = [int(part) for part in name.split(".") if part.isdigit()]
        if numbers and hasattr(module, "self_attn") and hasattr(module, "input_layernorm"):
            yield numbers[-1], module


def input_linears(attention: Any) -> dict[str, Any]:
    """The projections that read the input norm, the query's first."""
    if hasattr(attention, "fused_qkv_a_proj_with_mqa"):
        return {"fused_qkv_a_proj": attention.fused_qkv_a_proj_with_mqa}
    names = ("q_a_proj", "q_proj", "kv_a_proj_with_mqa")
    return {name: getattr(attention, name) for name in names if hasattr(attention, name)}


def describe_layer(
    decoder: Any, index: int, config: Any, backend: str, cache: Callable[[MlaShape], Cache]
) -> Layer:
    """One decoder layer of a model with this ModelConfig."""
    attention, dtype = decoder.self_attn, config.dtype
    layer = Layer(index, config.hidden_size, name_of(dtype), ())
    if not isinstance(attention, DeepseekV2AttentionMLA):
        return layer
    _, *widths = MlaShape.__dataclass_fields__
    shape = MlaShape(attention.num_local_heads, *(getattr(attention, name) for name in widths))
    linears = input_linears(attention)
    q_b_proj = getattr(attention, "q_b_proj", None)
    layer = replace(
        layer,
        inputs=tuple(describe_projection(*each, dtype) for each in linears.items()),
        mla=Mla(shape, cache(shape), q_b_proj and describe_projection("q_b_proj", q_b_proj, dtype)),
    )
    obstacles = [
        *_layer_obstacles(decoder, config),
        *rules.layer_obstacles(layer, backend, attention.use_dsa),
    ]
    return replace(layer, obstacles=tuple(obstacles))


def _is_plain(norm: Any, dtype: torch.dtype) -> bool:
    return (
        type(norm) is RMSNorm
        and norm.has_weight
        and norm.weight.dtype == dtype
        and not (norm.cast_x_before_out_mul or norm.fp32_residual or norm.override_orig_dtype)
        and norm.variance_size_override is None
    )


def _layer_obstacles(decoder: Any, config: Any) -> Iterator[Obstacle]:
    attention, dtype = decoder.self_attn, config.dtype
    if type(attention) not in (DeepseekV2AttentionMLA, *_OURS):
        reason = f"{type(attention).__name__} is not a class that mlafuse hooks"
        yield Obstacle(reason, rules.ALL_BUT_STORE)
        return
    if attention.use_dsa:
        kernel = context.get_exec().kernel.dsa_decode_backend
        indexer = type(attention.indexer).__name__
        if kernel != "flashmla_kv" or indexer not in ("Indexer", "NoneType"):
            reason = f"not verified with {indexer} and the {kernel} sparse decode kernel"
            yield Obstacle(reason, rules.ALL_BUT_STORE)
    if attention.attn_mqa.sliding_window_size > 0:
        yield Obstacle("not verified with a sliding window", rules.ALL_BUT_STORE)
    if fault := _input_norm_fault(decoder, dtype):
        yield Obstacle(fault, frozenset({Fusion.INPUT_NORM_QUANT}))
    if attention.q_lora_rank and not _is_plain(attention.q_a_layernorm, dtype):
        yield Obstacle("the q norm is not a plain RMSNorm", frozenset({Fusion.Q_NORM_QUANT}))
    if getattr(config.hf_text_config, "llama_4_scaling", None):
        yield rules.LLAMA_4_SCALING
    rotary, w_uk = attention.rotary_emb, attention.w_kc
    faults = {
        "the kv norm is not a plain RMSNorm": not _is_plain(attention.kv_a_layernorm, dtype),
        f"{type(rotary).__name__} is not a RoPE that mlafuse knows": (
            type(rotary).__name__ not in _PLAIN_ROTARIES
        ),
        "the layer reads another layer's cache": "save_kv_cache" in vars(attention),
        "the weights are still loading": w_uk is None,
        "not verified with DeepGEMM's batched GEMM": attention.use_deep_gemm_bmm,
    }
    yield from (Obstacle(reason, rules.AROUND_ATTENTION) for reason, on in faults.items() if on)
    if w_uk is not None and w_uk.dtype != dtype:
        yield rules.fp8_w_uk(attention.use_dsa)


def _input_norm_fault(decoder: Any, dtype: torch.dtype) -> str | None:
    if type(decoder).__name__ not in _PLAIN_DECODERS:
        return f"the input norm of {type(decoder).__name__} is not hooked"
    if not _is_plain(decoder.input_layernorm, dtype):
        return "the input norm is not a plain RMSNorm"
    paths = decoder.attn_boundary.plan.paths.values()
    if not all(reads_quantized(path.entry) for path in paths):
        return "ranks exchange the input norm's output in 16 bits"
    return None
