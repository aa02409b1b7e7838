"""The code of SGLang that our hooks replace, bypass or mirror, by the fusions that rest on it.

A scope is "cuda" or "rocm", "sparse", the name of an attention back end, or the name of a class or
GEMM that the model is made of. Names that SGLang lacks must stay absent, as an override there would
be passed by. After a change, record each release again: see docs/architecture.md.
"""

from collections.abc import Iterator
from pathlib import Path

from mlafuse.fusions import AFTER_ATTENTION, AROUND_ATTENTION, ATTENTION, OF_EXPERTS, Fusion
from mlafuse.hosts.seams import Host, Seam, methods_of
from mlafuse.hosts.sglang import seams_windowed
from mlafuse.hosts.sglang.rules.launch import NORMS

_INPUT_NORM = frozenset({Fusion.INPUT_NORM_QUANT})
_PROJECTIONS = frozenset({Fusion.PROJECTIONS})
_CONCAT_K = frozenset({Fusion.CONCAT_K})
_MOE_NORM = frozenset({Fusion.MOE_NORM_QUANT})
_INDEXER = frozenset({Fusion.INDEXER})
_INDEX_PROJECTIONS = frozenset({Fusion.INDEX_PROJECTIONS})
_INT4 = frozenset({Fusion.INT4_MOE_BLOCK})
_GATHER_KV = frozenset({Fusion.GATHER_KV})
_DECODE_ATTENTION, _O_PROJ = frozenset({Fusion.DECODE_ATTENTION}), frozenset({Fusion.O_PROJ})
_FEEDING = NORMS | _PROJECTIONS  # These quantise in a linear layer's place.
# These rest on its quant method and GEMM.
_MULTIPLYING = (
    _FEEDING | _O_PROJ | AFTER_ATTENTION | {Fusion.WINDOW_PROJECTIONS, Fusion.GROUPED_OUTPUT}
)
_WRITING = AROUND_ATTENTION | {Fusion.STORE_KV}

_LAYERS = "sglang.srt.layers"
_ATTENTION = f"{_LAYERS}.attention"
_BOUNDARY = f"{_LAYERS}.layer_boundary"
_QUANT = f"{_LAYERS}.quantization"
_CACHE = "sglang.srt.mem_cache"
_MODEL = "sglang.srt.models.deepseek_v2"
_METHODS = "sglang.srt.models.deepseek_common.attention_forward_methods"
_KERNELS = "sglang.kernels.ops"
_LAYER = "DeepseekV2AttentionMLA"


def _mixed_in(module: str, mixin: str, *methods: str) -> dict[str, list[str]]:
    """Methods that the MLA layer takes from a mixin, and must not come to override."""
    return {
        f"{_METHODS}.{module}": methods_of(mixin, *methods),
        _MODEL: methods_of(_LAYER, *methods),
    }


def _mla(*methods: str) -> dict[str, list[str]]:
    return _mixed_in("forward_mla", "DeepseekMLAForwardMixin", *methods)


def _mha(*methods: str) -> dict[str, list[str]]:
    return _mixed_in("forward_mha", "DeepseekMHAForwardMixin", *methods)


def _mla_rocm(*methods: str) -> dict[str, list[str]]:
    return _mixed_in("forward_mla_rocm", "DeepseekMLARocmForwardMixin", *methods)


def _mha_rocm(*methods: str) -> dict[str, list[str]]:
    return _mixed_in("forward_mha_rocm", "DeepseekMHARocmForwardMixin", *methods)


_FORWARDS = ("forward", "forward_native", "forward_cuda", "forward_hip")

# A fused norm hands on something other than a tensor, so it rests on all that lies on the way.
_NORM_SEAMS = [
    Seam(
        NORMS | AROUND_ATTENTION | _INDEXER | _MOE_NORM,
        {"sglang.kernels.fused_op": ["BaseFusedOp.forward"]},
    ),
    Seam(
        NORMS | AROUND_ATTENTION,
        {
            f"{_LAYERS}.layernorm": methods_of("RMSNorm", *_FORWARDS, "forward_aiter"),
            _MODEL: methods_of(
                _LAYER, "forward", "forward_prepare", "prepare_attention_output_gate"
            ),
        },
    ),
    Seam(
        _FEEDING,
        {
            _MODEL: methods_of(_LAYER, "prepare_qkv_latent", "q_b_proj_forward"),
            f"{_LAYERS}.linear": ["ReplicatedLinear.forward", "ColumnParallelLinear.forward"],
        },
    ),
    Seam(
        _INPUT_NORM | _PROJECTIONS,
        {f"{_BOUNDARY}.adapters.attention": ["AttentionInputs", "AttnTpContext.fetch_qkv_latent"]},
    ),
    Seam(_INPUT_NORM, _mha("forward_kv_only")),
    Seam(
        _INPUT_NORM,
        {
            f"{_BOUNDARY}.residual.add_norm": [
                *methods_of("NormQuantReadout", "read", "update_and_read"),
                *("_norm_quant_kernel", "_update_and_read_residual_plain"),
            ],
            f"{_BOUNDARY}.prepare": [
                *("reads_quantized", "_QUANTIZED_READ_STEPS", "_update_read"),
                *("_reduce_update_read", "_attn_input_default", "_attn_input_scattered"),
            ],
            f"{_BOUNDARY}.stage": methods_of(
                "StageBoundary", "prepare", "_prepare", "_prepare_attention"
            ),
        },
    ),
    Seam(
        _INPUT_NORM,
        {
            _MODEL: methods_of(
                "DeepseekV2DecoderLayer",
                *("forward", "forward_kv_only", "op_comm_prepare_attn"),
                "_resolve_gfx95_quant_format",
            )
        },
        "DeepseekV2DecoderLayer",
    ),
    Seam(
        _INPUT_NORM,
        {"sglang.srt.models.glm4_moe_lite": ["Glm4MoeLiteDecoderLayer.forward"]},
        "Glm4MoeLiteDecoderLayer",
    ),
    Seam(
        NORMS,
        {
            f"{_KERNELS}.quantization.fp8_kernel": [
                "sglang_per_token_group_quant_fp8",
                "sglang_per_token_quant_fp8",
            ]
        },
    ),
]

_PROLOGUE_SEAMS = [
    Seam(
        AROUND_ATTENTION,
        {
            _MODEL: [f"{_LAYER}.forward_core"],
            f"{_LAYERS}.radix_attention": ["RadixAttention.forward"],
            f"{_ATTENTION}.base_attn_backend": ["AttentionBackend.forward"],
            f"{_LAYERS}.rotary_embedding.base": methods_of("RotaryEmbedding", *_FORWARDS),
            f"{_LAYERS}.rotary_embedding.rope_variant": methods_of(
                "DeepseekScalingRotaryEmbedding", *_FORWARDS
            ),
            f"{_CACHE}.kv.router": methods_of("KVLayer", "store", "store_mla"),
            f"{_CACHE}.memory_pool": [
                *("KVWriteLoc.for_batch", "MLATokenToKVPool.get_key_buffer"),
                "DSATokenToKVPool.get_key_buffer",
            ],
        },
    ),
    Seam(AROUND_ATTENTION, _mla("_split_q_nope_pe", "_fuse_rope_for_trtllm_mla")),
    Seam(
        NORMS | AROUND_ATTENTION,
        _mla("forward_absorb_prepare", "prepare_q_latent_without_q_lora"),
        "cuda",
    ),
    Seam(AROUND_ATTENTION, _mla("prepare_mla_qkv", "forward_absorb_core"), "cuda"),
    Seam(NORMS | AROUND_ATTENTION, _mha("forward_normal_prepare"), "cuda"),
    Seam(AROUND_ATTENTION, _mha("_split_latent_cache", "_set_mla_kv_buffer"), "cuda"),
    Seam(_CONCAT_K, _mha("_concat_and_cast_mha_k"), "cuda"),
    Seam(NORMS | AROUND_ATTENTION, _mla_rocm("forward_absorb_rocm_prepare"), "rocm"),
    Seam(
        AROUND_ATTENTION,
        _mla_rocm(
            *("forward_absorb_rocm_core", "_applies_rope_in_prepare"),
            *("_skip_rope_for_aiter_fused_mla", "_skip_rope_for_dsa_tilelang_fused"),
        ),
        "rocm",
    ),
    Seam(AROUND_ATTENTION, {f"{_METHODS}.forward_mla_rocm": ["_fused_rope_cat_and_cache"]}, "rocm"),
    Seam(NORMS | AROUND_ATTENTION, _mha_rocm("forward_normal_rocm_prepare"), "rocm"),
    Seam(AROUND_ATTENTION, _mha_rocm("_set_mla_kv_buffer_rocm"), "rocm"),
    Seam(_CONCAT_K, _mha_rocm("_concat_and_cast_mha_k_rocm"), "rocm"),
]

_WRITERS = ("set_kv_buffer", "set_mla_kv_buffer", "_write_mla_kv_buffer", "_scatter_mla_rows")
_POOL_SEAMS = [
    Seam(
        _WRITING,
        {
            f"{_CACHE}.memory_pool": [
                *methods_of("MLATokenToKVPool", *_WRITERS, "_write_loc_dcp_span"),
                *methods_of("DSATokenToKVPool", *_WRITERS),
            ]
        },
    ),
    Seam(
        _WRITING,
        {
            f"{_KERNELS}.quantization.dsa_quant_k_cache": [
                *("quantize_k_cache_separate", "_quantize_k_cache_fast_separate"),
                "_quantize_k_cache_fast_kernel",
            ]
        },
        "sparse",
    ),
    Seam(
        _GATHER_KV,
        {
            f"{_CACHE}.kv.router": ["KVLayerRouter.read", "KVLayer.key"],
            f"{_ATTENTION}.base_attn_backend": ["AttentionBackend.kv_layers"],
        },
    ),
]

_DSA = f"{_ATTENTION}.dsa"
_SPARSE_SEAMS = [
    Seam(
        NORMS | _INDEXER | _INDEX_PROJECTIONS,
        {
            f"{_DSA}.dsa_indexer": methods_of("Indexer", "forward", "forward_cuda", "forward_hip"),
            f"{_DSA}.dsa_prefill_cuda_graph": [
                "pcg_dsa_indexer_prefill_split",
                "bcg_dsa_indexer_prefill_split",
            ],
        },
        "sparse",
    ),
    Seam(
        _INDEXER,
        {
            f"{_DSA}.dsa_indexer": [
                *methods_of(
                    "Indexer", "_aiter_fused_fp8_active", "_aiter_fused_fp8_prepare_and_store"
                ),
                *methods_of("Indexer", "_get_q_k_bf16", "_maybe_rotate", "_quantize_query"),
                *methods_of("Indexer", "_store_index_k_cache", "_write_index_k_cache"),
                *methods_of("Indexer", "_get_logits_head_gate", "_get_logits_head_gate_fp32"),
                *methods_of("Indexer", "_project_and_scale_head_gates"),
                *methods_of("Indexer", "_project_and_scale_head_gates_fp32"),
                *methods_of("Indexer", "_apply_q_scale_and_softmax_scale"),
                *("rotate_activation", "_index_k_write_targets"),
            ],
            f"{_LAYERS}.layernorm": methods_of("LayerNorm", *_FORWARDS),
            f"{_LAYERS}.rotary_embedding.base": methods_of("RotaryEmbedding", *_FORWARDS),
            f"{_LAYERS}.rotary_embedding.rope_variant": methods_of(
                "DeepseekScalingRotaryEmbedding", *_FORWARDS
            ),
            f"{_KERNELS}.quantization.act_quant_triton": ["act_quant", "_act_quant_kernel"],
        },
        "sparse",
    ),
    Seam(
        _INDEX_PROJECTIONS,
        {
            f"{_DSA}.dsa_indexer": [
                *methods_of("Indexer", "_fused_q_prepare_and_store", "_fused_k_prepare_and_store"),
                *methods_of(
                    "Indexer", "_fused_q_quant", "_fused_k_weights", "_indexer_cos_sin_cache"
                ),
                *methods_of("Indexer", "_apply_ssmax_to_head_gates", "_aiter_fused_fp8_active"),
                "_index_k_write_targets",
            ],
            f"{_KERNELS}.attention.dsa.indexer_k": ["fused_k_indexer_norm_rope_store"],
            f"{_KERNELS}.attention.dsa.indexer_q": ["fused_q_indexer_rope_first_quant"],
            **_mla("run_mla_indexer"),
        },
        "sparse",
    ),
]

_STEPS = ("forward_decode", "forward_extend")
_FLASHINFER = {
    f"{_ATTENTION}.flashinfer_mla_backend": methods_of("FlashInferMLAAttnBackend", *_STEPS)
}
# `gather_kv` reads the tables that these refresh for FlashInfer's kernels.
_FLASHINFER_TABLES = {
    f"{_ATTENTION}.flashinfer_mla_backend": [
        "FlashInferMLAIndicesUpdaterDecode.call_begin_forward",
        "FlashInferMLAIndicesUpdaterPrefill.call_begin_forward",
    ]
}
# A back end's steps store the keys that we have stored already, and read the staging buffer.
_BACKEND_SEAMS = [
    Seam(
        AROUND_ATTENTION | _GATHER_KV,
        {f"{_ATTENTION}.flashattention_backend": methods_of("FlashAttentionBackend", *_STEPS)},
        "fa3",
    ),
    *(
        Seam(AROUND_ATTENTION | _GATHER_KV, _FLASHINFER, name)
        for name in ("flashinfer", "flashmla")
    ),
    *(Seam(_GATHER_KV, _FLASHINFER_TABLES, name) for name in ("flashinfer", "flashmla")),
    Seam(
        AROUND_ATTENTION | _GATHER_KV,
        {
            f"{_ATTENTION}.flashmla_backend": methods_of(
                "FlashMLABackend",
                *(*_STEPS, "_call_get_mla_metadata", "_call_flash_mla_with_kvcache"),
                *("init_forward_metadata", "_apply_decode_target_verify_metadata"),
            ),
        },
        "flashmla",
    ),
    Seam(AROUND_ATTENTION, {f"{_METHODS}.forward_mla": ["_finish_absorb_output"]}, "flashmla"),
    Seam(
        AROUND_ATTENTION,
        {
            f"{_ATTENTION}.trtllm_mla_backend": methods_of(
                "TRTLLMMLABackend",
                *(*_STEPS, "_set_kv_and_concat_q_fused", "_set_kv_and_concat_q_fp8_fused"),
            ),
            f"{_KERNELS}.attention.utils": ["mla_quantize_and_rope_for_fp8"],
        },
        "trtllm_mla",
    ),
    Seam(
        AROUND_ATTENTION,
        {
            f"{_ATTENTION}.dsa_backend": [
                *methods_of("DeepseekSparseAttnBackend", *_STEPS, "_forward_trtllm"),
                "prepare_kv_for_attention",
            ],
            f"{_KERNELS}.attention.utils": ["mla_quantize_and_rope_for_fp8"],
        },
        "dsa",
    ),
    Seam(
        AROUND_ATTENTION,
        {f"{_ATTENTION}.triton_backend": methods_of("TritonAttnBackend", *_STEPS)},
        "triton",
    ),
    Seam(
        AROUND_ATTENTION,
        {f"{_ATTENTION}.aiter_backend": methods_of("AiterAttnBackend", *_STEPS)},
        "aiter",
    ),
]

# The back ends' steps, which our attention replaces too, are above: it needs those fusions.
_DECODE_SEAMS = [
    Seam(_DECODE_ATTENTION, _mla("project_mla_values"), "cuda"),
    Seam(_DECODE_ATTENTION, {f"{_METHODS}.forward_mla": ["_finish_absorb_output"]}, "cuda"),
    Seam(
        _DECODE_ATTENTION,
        {f"{_ATTENTION}.flashattention_backend": ["FlashAttentionBackend.prepare_paged_mha_query"]},
        "fa3",
    ),
    Seam(
        ATTENTION,
        {
            f"{_ATTENTION}.dsa_backend": methods_of(
                "DeepseekSparseAttnBackend",
                *("_get_fused_topk_page_table", "get_topk_transform_method"),
                *("_forward_fa3", "_forward_flashmla_kv", "_forward_flashmla_sparse"),
            )
        },
        "dsa",
    ),
    Seam(
        frozenset({Fusion.SPARSE_ATTENTION}),
        {f"{_ATTENTION}.dsa_backend": ["DeepseekSparseAttnBackend.init_forward_metadata"]},
        "dsa",
    ),
    Seam(_O_PROJ, {f"{_LAYERS}.linear": ["RowParallelLinear.forward"]}),
    Seam(
        _O_PROJ, {f"{_QUANT}.unquant": ["UnquantizedLinearMethod.apply"]}, "UnquantizedLinearMethod"
    ),
]

_MOE = f"{_LAYERS}.moe"
_MLP_SEAMS = [
    Seam(
        AFTER_ATTENTION,
        {
            _MODEL: ["DeepseekV2MLP.forward"],
            f"{_LAYERS}.linear": [
                *("ColumnParallelLinear.forward", "MergedColumnParallelLinear.forward"),
                "RowParallelLinear.forward",
            ],
            f"{_LAYERS}.activation": methods_of("SiluAndMul", *_FORWARDS),
        },
        "DeepseekV2MLP",
    ),
    Seam(
        OF_EXPERTS,
        {
            _MODEL: [
                *methods_of(
                    "DeepseekV2MoE", "forward", "forward_normal", "forward_normal_dual_stream"
                ),
                *methods_of("DeepseekV2MoE", "gate_and_topk", "_finalize_normal_output"),
                *("DeepseekV2MoE._forward_shared_experts", "MoEGate.forward"),
            ],
            f"{_MOE}.topk": [
                *methods_of(
                    "TopK", "forward", "forward_cuda", "routing_inputs", "_resolve_routing_inputs"
                ),
                *("select_experts", "biased_grouped_topk_gpu", "_post_process_topk_ids"),
                "build_precomputed_topk_output",
            ],
            f"{_MOE}.fused_moe_triton.layer": methods_of(
                "FusedMoE", "forward", "forward_impl", "run_moe_core"
            ),
            "sglang.srt.layers.logits_processor": ["get_in_autotune_dummy_run"],
            f"{_MOE}.moe_runner.triton": ["fused_experts_none_to_triton"],
            f"{_QUANT}.fp8": methods_of("Fp8MoEMethod", "apply", "get_triton_quant_info"),
            f"{_QUANT}.mxfp4_flashinfer_trtllm_moe": ["maybe_fuse_routed_scale_and_shared_add"],
        },
        "DeepseekV2MoE",
    ),
    Seam(
        _INT4,
        {
            f"{_QUANT}.compressed_tensors.compressed_tensors": [
                "CompressedTensorsFusedMoEMethod.apply"
            ],
            f"{_QUANT}.compressed_tensors.schemes.compressed_tensors_wNa16_moe": methods_of(
                "CompressedTensorsWNA16MoE", "process_weights_after_loading", "apply_weights"
            ),
            f"{_QUANT}.marlin_utils": [
                *("marlin_moe_permute_scales", "marlin_permute_scales", "get_scale_perms")
            ],
            "sglang.srt.hardware_backend.gpu.quantization.gptq_kernels": ["gptq_marlin_moe_repack"],
            f"{_MOE}.fused_moe_triton.fused_marlin_moe": ["fused_marlin_moe"],
            f"{_QUANT}.unquant": ["UnquantizedLinearMethod.apply"],
        },
        "CompressedTensorsWNA16MoE",
    ),
    Seam(
        _MOE_NORM,
        {
            f"{_LAYERS}.layernorm": methods_of("RMSNorm", *_FORWARDS),
            _MODEL: ["DeepseekV2DecoderLayer.forward"],
            f"{_BOUNDARY}.residual.add_norm": methods_of("NormReadout", "read", "update_and_read"),
            f"{_BOUNDARY}.prepare": [
                *("_run_entry", "_update_read", "_reduce_update_read", "_dp_gather_sum_read")
            ],
            f"{_BOUNDARY}.stage": methods_of("StageBoundary", "prepare", "_prepare"),
            f"{_MOE}.fused_moe_triton.layer": ["FusedMoE._dispatch_with_pre_quant"],
            f"{_MOE}.moe_runner.triton_utils.fused_moe": [
                *("fused_experts", "fused_experts_impl", "_fused_moe_kernel_sequence")
            ],
            f"{_KERNELS}.moe.fused_moe_triton_kernels": ["invoke_fused_moe_kernel"],
            f"{_KERNELS}.quantization.fp8_kernel": ["sglang_per_token_group_quant_fp8"],
        },
        "DeepseekV2MoE",
    ),
]

# The quant methods and schemes that we feed, or whose weights our kernels read, by module.
_QUANT_METHODS = {
    "fp8": "Fp8LinearMethod.apply",
    "modelopt_quant": "ModelOptFp4LinearMethod.apply",
    "compressed_tensors.compressed_tensors": "CompressedTensorsLinearMethod.apply",
    "compressed_tensors.schemes.compressed_tensors_w8a8_fp8": (
        "CompressedTensorsW8A8Fp8.apply_weights"
    ),
    "compressed_tensors.schemes.compressed_tensors_w4a4_nvfp4": (
        "CompressedTensorsW4A4Fp4.apply_weights"
    ),
    "quark.quark": "QuarkLinearMethod.apply",
    "quark.schemes.quark_w8a8_fp8": "QuarkW8A8Fp8.apply_weights",
    "quark.schemes.quark_w4a4_mxfp4": "QuarkW4A4MXFP4.apply_weights",
}
# The functions that quantise for them and multiply.
_GEMMS = {
    f"{_QUANT}.fp8_utils": [
        *("deepgemm_w8a8_block_fp8_linear_with_fallback", "triton_w8a8_block_fp8_linear"),
        *("aiter_w8a8_block_fp8_linear", "flashinfer_mxfp8_blockscaled_linear"),
        *("apply_fp8_linear", "apply_fp8_ptpc_linear"),
    ],
    f"{_KERNELS}.gemm.mxfp8_amd_gfx95": ["dot_scaled_mxfp8_blockscaled_linear"],
}


def _linear_seams() -> Iterator[Seam]:
    yield Seam(
        _PROJECTIONS,
        {
            f"{_QUANT}.unquant": ["UnquantizedLinearMethod.apply"],
            f"{_KERNELS}.gemm.fused_a_gemm": ["linear_with_fused_a_gemm"],
        },
        "UnquantizedLinearMethod",
    )
    for module, method in _QUANT_METHODS.items():
        yield Seam(_MULTIPLYING, {f"{_QUANT}.{module}": [method]}, method.partition(".")[0])
    for module, names in _GEMMS.items():
        yield from (Seam(_MULTIPLYING, {module: [name]}, name) for name in names)


HOST = Host(
    "sglang",
    [
        *(*_NORM_SEAMS, *_PROLOGUE_SEAMS, *_POOL_SEAMS),
        *(*_SPARSE_SEAMS, *_BACKEND_SEAMS, *_DECODE_SEAMS, *_MLP_SEAMS, *_linear_seams()),
        *seams_windowed.SEAMS,
    ],
    Path(__file__).with_name("fingerprints.json"),
)
