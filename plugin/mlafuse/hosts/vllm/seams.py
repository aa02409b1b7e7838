"""The code of vLLM that our hooks replace, bypass or mirror, by the fusions that rest on it.

A scope is the name of a class that the model is made of. "hooked" before it says that norms hand
their readers something other than a tensor. Names that vLLM lacks must stay absent, as an override
there would be passed by. After a change, record each release again: see docs/architecture.md.
"""

from collections.abc import Iterator
from pathlib import Path

from mlafuse.fusions import (
    AFTER_ATTENTION,
    AROUND_ATTENTION,
    AROUND_EXPERTS,
    ATTENTION,
    OF_EXPERTS,
    Fusion,
)
from mlafuse.hosts.seams import Host, Seam, methods_of
from mlafuse.hosts.vllm import seams_windowed
from mlafuse.hosts.vllm.rules.launch import NORMS
from mlafuse.hosts.vllm.rules.sparse import BUNDLE

_INPUT_NORM = frozenset({Fusion.INPUT_NORM_QUANT})
_QUANTISING = frozenset({Fusion.INPUT_NORM_QUANT, Fusion.Q_NORM_QUANT})
_PROJECTIONS, _MOE_NORM = frozenset({Fusion.PROJECTIONS}), frozenset({Fusion.MOE_NORM_QUANT})
_O_PROJ = frozenset({Fusion.O_PROJ})
_OF_V4 = frozenset({Fusion.WINDOW_PROJECTIONS, Fusion.GROUPED_OUTPUT})
# These multiply by a linear layer's weights.
_READING = _PROJECTIONS | _O_PROJ | _OF_V4 | AFTER_ATTENTION
_FEEDING = _QUANTISING | _READING  # These quantise in a linear layer's place.
_DENSE, _SPARSE = "MultiHeadLatentAttentionWrapper", "DeepseekV32Attention"

_LAYERS = "vllm.model_executor.layers"
_MLA = f"{_LAYERS}.attention.mla_attention"
_QUANT = f"{_LAYERS}.quantization"
_MODELS = "vllm.model_executor.models"
_V32 = "vllm.models.deepseek_v32"
_GEMMS = "vllm.model_executor.kernels.linear"


_FORWARDS = ("forward", "forward_native", "forward_cuda", "forward_hip")
# What surrounds the attention op, in both kinds of layer.
_AROUND_THE_OP = {
    f"{_LAYERS}.attention.attention": ["get_attention_context"],
    f"{_LAYERS}.attention.kv_transfer_utils": ["maybe_transfer_kv_layer"],
    "vllm.compilation.breakable_cudagraph": ["eager_break_during_capture"],
}

_NORM_SEAMS = [
    Seam(
        NORMS | AROUND_ATTENTION | _PROJECTIONS | _MOE_NORM,
        {
            f"{_LAYERS}.layernorm": methods_of("RMSNorm", *_FORWARDS),
            "vllm.ir.ops.layernorm": ["rms_norm", "fused_add_rms_norm"],
        },
    ),
    Seam(
        _QUANTISING | AROUND_EXPERTS,
        {
            f"{_LAYERS}.fusion.quant_activation": [
                "QuantizedActivation",
                "as_quantized_activation",
            ],
            f"{_QUANT}.input_quant_fp8": methods_of(
                "QuantFP8", *_FORWARDS, "_quantize_group_native"
            ),
            f"{_QUANT}.utils.fp8_utils": [
                "per_token_group_quant_fp8",
                "per_token_group_quant_fp8_packed_for_deepgemm",
            ],
            "vllm._custom_ops": ["scaled_fp8_quant"],
        },
    ),
    Seam(_QUANTISING, {"vllm._custom_ops": ["scaled_fp4_quant"]}, "NvFp4LinearKernel"),
    Seam(
        _QUANTISING,
        {f"{_QUANT}.utils.mxfp8_utils": ["mxfp8_e4m3_quantize", "_mxfp8_e4m3_quantize_impl"]},
        "Mxfp8LinearKernel",
    ),
    Seam(
        _QUANTISING,
        {
            f"{_GEMMS}.mxfp4.aiter": ["AiterMxfp4LinearKernel.apply_weights"],
            "vllm._aiter_ops": ["_rocm_aiter_mxfp4_gemm_dynamic_quant_impl"],
        },
        "AiterMxfp4LinearKernel",
    ),
    Seam(
        NORMS | _MOE_NORM,
        {"vllm.compilation.passes.pass_manager": ["PostGradPassManager.__call__"]},
        "compiled",
    ),
]

_DENSE_SEAMS = [
    Seam(
        AROUND_ATTENTION,
        {
            f"{_LAYERS}.mla": [f"{_DENSE}.forward"],
            _MLA: [
                *methods_of(
                    "MLAAttention", "forward", "update_kv_cache", "prepare_kv_cache_update"
                ),
                "MLAAttention.writes_kv_cache",
                "unified_mla_kv_cache_update",
                "unified_mla_attention_with_output",
            ],
            "vllm.v1.attention.backend": ["MLAAttentionImpl.do_kv_cache_update"],
            "vllm.v1.attention.ops.pcp": ["maybe_gather_mla_latent_cache_inputs"],
            "vllm._custom_ops": ["concat_and_cache_mla"],
            **_AROUND_THE_OP,
        },
        _DENSE,
    ),
    Seam(
        AROUND_ATTENTION,
        {"vllm.v1.attention.backends.mla.cpu_mla": ["CPUMLAImpl.do_kv_cache_update"]},
        "CPUMLAImpl",
    ),
    Seam(
        AROUND_ATTENTION,
        {
            f"{_LAYERS}.rotary_embedding.base": methods_of(
                "RotaryEmbedding", *_FORWARDS, "forward_static"
            ),
            f"{_LAYERS}.rotary_embedding.deepseek_scaling_rope": methods_of(
                "DeepseekScalingRotaryEmbedding", *_FORWARDS, "forward_static"
            ),
            f"{_LAYERS}.rotary_embedding.yarn_scaling_rope": methods_of(
                "YaRNScalingRotaryEmbedding", *_FORWARDS
            ),
        },
        _DENSE,
    ),
    Seam(
        frozenset({Fusion.DECODE_QUERY}),
        {
            _MLA: [
                *methods_of("MLAAttention", "forward_impl", "_prepare_mqa_query"),
                "_DecodeConcatQuantFP8",
            ]
        },
        _DENSE,
    ),
    Seam(_QUANTISING, {f"{_LAYERS}.mla": [f"{_DENSE}.forward"]}, f"hooked {_DENSE}"),
    Seam(
        _INPUT_NORM,
        {
            f"{_MODELS}.deepseek_v2": [
                "DeepseekV2DecoderLayer.forward",
                "DeepseekV2MLAAttention.forward",
            ]
        },
        "hooked DeepseekV2MLAAttention",
    ),
    Seam(
        _INPUT_NORM,
        {
            f"{_MODELS}.glm4_moe_lite": [
                "Glm4MoeLiteDecoderLayer.forward",
                "Glm4MoeLiteMLAAttention.forward",
            ]
        },
        "hooked Glm4MoeLiteDecoderLayer",
    ),
]

_SPARSE_SEAMS = [
    Seam(
        BUNDLE,
        {
            f"{_V32}.attention": methods_of(
                _SPARSE,
                *("forward", "_sparse_indexer_and_attn", "_forward_sparse_mqa"),
                *("uses_fused_sp_shardq", "_should_prepare_mqa_query"),
            ),
            f"{_V32}.common.kernels": [
                *("fused_norm_rope", "_fused_norm_rope_kernel", "fused_q", "_fused_q_kernel"),
                *("_rms_norm", "_get_cos_sin", "_fp8_ue8m0_quantize", "_fp8_quant_and_cache_write"),
            ],
            _MLA: methods_of("MLAAttention", "forward_impl", "_v_up_proj"),
            **_AROUND_THE_OP,
        },
        _SPARSE,
        not_in=("0.35.0",),  # Its attention has no connector hooks, and takes other arguments.
    ),
    Seam(
        BUNDLE,
        {
            "vllm.v1.attention.backends.mla.flashmla_sparse": methods_of(
                "FlashMLASparseImpl", "forward_mqa", "_forward_fp8_kv_mixed_batch"
            )
        },
        "FlashMLASparseImpl",  # We pad the query's heads for it.
    ),
    Seam(
        frozenset({Fusion.INDEX_PROJECTIONS}),
        {
            f"{_LAYERS}.linear": ["ReplicatedLinear.forward"],
            f"{_LAYERS}.sparse_attn_indexer": ["fuse_indexer_wk_weights_proj"],
        },
        _SPARSE,
        not_in=("0.35.0",),
    ),
    Seam(
        _INPUT_NORM,
        {
            f"{_V32}.attention": [f"{_SPARSE}.forward"],
            f"{_V32}.nvidia.model": ["DeepseekV32DecoderLayer.forward"],
            f"{_V32}.amd.model": ["DeepseekV32DecoderLayer.forward"],
            f"{_V32}.amd.rocm": ["DeepseekV32MLAAttention.forward"],
            "vllm.models.common.ops.fused_allreduce_rms_norm": ["fused_allreduce_rms_norm"],
        },
        _SPARSE,
    ),
]

_KEY_SEAMS = [
    Seam(frozenset({Fusion.CONCAT_K}), {_MLA: ["MLACommonBaseImpl._concat_k_nope_k_pe"]}),
    Seam(
        frozenset({Fusion.CONCAT_K}),
        {"vllm.v1.attention.backends.mla.rocm_aiter_mla": ["AiterMLAImpl._concat_k_nope_k_pe"]},
        "AiterMLAImpl",
    ),
]

_BACKENDS = "vllm.v1.attention.backends.mla"
_SELECTED = {
    f"{_LAYERS}.attention.sparse_mla_attention": [
        *methods_of("SparseMLACommonImpl", "forward_mqa", "_convert_logical_to_physical_topk"),
        "SparseMLACommonMetadataBuilder.build",
    ],
    f"{_BACKENDS}.index_group": methods_of(
        "SparseMLAIndexGroup", "convert_logical_to_physical_topk", "_convert_once"
    ),
}
# By scope: the kernels' callers that our attention replaces, and what makes their metadata.
_ATTENDING = {
    "MLAAttention": {
        _MLA: [
            *methods_of("MLAAttention", "forward_impl", "_v_up_proj"),
            *("unified_mla_attention_with_output", "MLACommonMetadataBuilder.build"),
        ]
    },
    "FlashAttnMLAImpl": {
        f"{_BACKENDS}.flashattn_mla": [
            *("FlashAttnMLAImpl.forward_mqa", "FlashAttnMLAMetadataBuilder._build_decode")
        ]
    },
    "FlashMLAImpl": {
        f"{_BACKENDS}.flashmla": [
            "FlashMLAImpl.forward_mqa",
            "FlashMLAMetadataBuilder._build_decode",
        ]
    },
    "FlashAttnMLASparseImpl": _SELECTED
    | {f"{_BACKENDS}.flashattn_mla_sparse": ["FlashAttnMLASparseImpl._forward_mqa_kernel"]},
    "FlashMLASparseImpl": _SELECTED
    | {
        f"{_BACKENDS}.flashmla_sparse": methods_of(
            "FlashMLASparseImpl",
            *("forward_mqa", "_forward_fp8_kv_mixed_batch", "_fp8_flash_mla_kernel"),
            "_forward_fp8_kv_separate_prefill_decode",
        )
    },
}
_DECODE_SEAMS = [
    # The metadata of vLLM 0.35 has other fields.
    *(Seam(ATTENTION, code, scope, not_in=("0.35.0",)) for scope, code in _ATTENDING.items()),
    Seam(_O_PROJ, {f"{_LAYERS}.linear": ["RowParallelLinear.forward"]}, "MLAAttention"),
]

_MOE = f"{_LAYERS}.fused_moe"
# From a MoE block to its router's choice and its experts' method.
_RUNNER = {
    f"{_MOE}.runner.moe_runner": [
        *methods_of("MoERunner", "forward", "_forward_impl", "_apply_quant_method"),
        *methods_of("MoERunner", "_maybe_dispatch", "_maybe_combine", "_maybe_pad_hidden_states"),
        *methods_of("MoERunner", "_maybe_apply_routed_scale_to_output"),
        *methods_of("MoERunner", "_maybe_reduce_final_output", "_encode_layer_name"),
        "_moe_forward_shared",
    ],
    f"{_MOE}.router.gate_linear": ["GateLinear.forward"],
    f"{_MOE}.router.fused_moe_router": ["FusedMoERouter.select_experts"],
    f"{_MOE}.router.base_router": ["BaseRouter._select_experts", "get_moe_padding_mask"],
    f"{_MOE}.routed_experts": ["RoutedExperts.forward_modular"],
}
_MLP_SEAMS = [
    Seam(
        AFTER_ATTENTION,
        {
            f"{_MODELS}.deepseek_v2": ["DeepseekV2MLP.forward"],
            f"{_LAYERS}.linear": ["RowParallelLinear.forward"],
            f"{_LAYERS}.activation": methods_of("SiluAndMul", *_FORWARDS),
        },
        "DeepseekV2MLP",
    ),
    Seam(
        OF_EXPERTS,
        {
            f"{_MODELS}.deepseek_v2": ["DeepseekV2MoE.forward"],
            **_RUNNER,
            f"{_MOE}.experts.triton_moe": methods_of(
                "TritonExperts", "apply", "prepare_fp8_weights"
            ),
            f"{_QUANT}.fp8": methods_of("Fp8MoEMethod", "apply", "get_fused_moe_quant_config"),
        },
        "DeepseekV2MoE",
    ),
    Seam(
        OF_EXPERTS,
        {
            f"{_MOE}.router.grouped_topk_router": [
                *("GroupedTopKRouter._compute_routing", "grouped_topk", "fused_grouped_topk")
            ]
        },
        "GroupedTopKRouter",
    ),
    Seam(
        OF_EXPERTS,
        {
            f"{_MOE}.router.fused_topk_bias_router": [
                *("FusedTopKBiasRouter._compute_routing", "fused_topk_bias")
            ]
        },
        "FusedTopKBiasRouter",
    ),
]

_INT4, _MXFP4 = frozenset({Fusion.INT4_MOE_BLOCK}), frozenset({Fusion.MXFP4_MOE_BLOCK})
# By scope: what leads to 4-bit experts, lays them out, and multiplies by them.
_FOUR_BIT = {
    "DeepseekV4MoE": (
        _MXFP4,
        {
            "vllm.models.deepseek_v4.nvidia.model": [
                *methods_of("DeepseekV4MoE", "forward", "_forward_fused_moe"),
                "DeepseekV4MLP.forward",
            ],
            f"{_LAYERS}.linear": ["RowParallelLinear.forward"],
            f"{_LAYERS}.activation": [
                *methods_of("SiluAndMul", *_FORWARDS),
                *methods_of("SiluAndMulWithClamp", *_FORWARDS),
            ],
            f"{_MOE}.router.fused_topk_bias_router": ["vllm_topk_softplus_sqrt"],
            f"{_MOE}.router.dsv4_topk": ["dsv4_topk", "_dsv4_topk_kernel"],
            **_RUNNER,
        },
    ),
    "Mxfp4MoEMethod": (
        _MXFP4,
        {
            f"{_QUANT}.mxfp4": methods_of(
                "Mxfp4MoEMethod", "_setup_kernel", "get_fused_moe_quant_config", "apply"
            ),
            "vllm.models.deepseek_v41.nvidia.quantization": ["MarlinMxfp4MoEMethod"],
            f"{_MOE}.experts.fused_humming_moe": ["HummingExpertsBase.prepare_mxfp4_weights"],
            f"{_QUANT}.utils.humming.activation": ["get_humming_activation"],
        },
    ),
    "CompressedTensorsWNA16MoEMethod": (
        _INT4,
        {
            f"{_QUANT}.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_wna16": [
                "CompressedTensorsWNA16MoEMethod.process_weights_after_loading",
                "CompressedTensorsWNA16MoEMethod.get_fused_moe_quant_config",
                "CompressedTensorsWNA16MoEMethod.apply",
            ],
            f"{_MOE}.oracle.int_wna16": [
                *("convert_to_wna16_moe_kernel_format", "_process_weights_marlin"),
                "_humming_wna16_weight_schema",
            ],
        },
    ),
    "MarlinExperts": (
        _INT4,
        {
            f"{_MOE}.experts.marlin_moe": ["MarlinExperts.apply", "fused_marlin_moe"],
            f"{_QUANT}.utils.marlin_utils": [
                *("marlin_moe_permute_scales", "marlin_permute_scales", "get_scale_perms"),
                "marlin_moe_padded_intermediate",
            ],
        },
    ),
    # Humming itself is another package, so only the proof sees a change in its repacking.
    "HummingExpertsBase": (
        _INT4 | _MXFP4,
        {
            f"{_MOE}.experts.fused_humming_moe": [
                *methods_of("HummingExpertsBase", "process_input", "humming_forward"),
                *("HummingIndexedExperts.apply", "HummingGroupedExperts.apply"),
            ],
            f"{_QUANT}.utils.humming.moe": [
                *("convert_to_humming_moe_kernel_format", "_process_single_sublayer"),
                *("_prepare_and_transform_sublayer", "get_humming_moe_quant_config"),
                "_convert_sublayer_to_humming",
            ],
        },
    ),
}
# These have not been read in vLLM 0.35.
_FOUR_BIT_SEAMS = [
    Seam(fusions, code, scope, not_in=("0.35.0",)) for scope, (fusions, code) in _FOUR_BIT.items()
]

_AROUND_EXPERTS_SEAMS = [
    Seam(
        AROUND_EXPERTS,
        {
            f"{_MOE}.runner.shared_experts": ["SharedExperts"],
            f"{_MOE}.modular_kernel": methods_of(
                "FusedMoEKernelModularImpl",
                *("apply", "_prepare", "_allocate_buffers", "_fused_experts", "_finalize"),
            ),
            f"{_MOE}.prepare_finalize.no_dp_ep": [
                *("_quantize_input", "MoEPrepareAndFinalizeNoDPEPModular")
            ],
            f"{_MOE}.utils": ["moe_kernel_quantize_input", "_fp8_quantize"],
            f"{_MOE}.experts.triton_moe": methods_of(
                "TritonExperts",
                *("workspace_shapes", "activation", "moe_sum", "_finalize_expert_output"),
                *("_apply_router_weight_in_gemm2", "finalize_weight_and_reduce_impl"),
            ),
            f"{_MOE}.fused_moe": [
                *("invoke_fused_moe_triton_kernel", "_prepare_expert_assignment"),
                "try_get_optimal_moe_config",
            ],
        },
        "DeepseekV2MoE",
    ),
    Seam(
        _MOE_NORM,
        {f"{_MODELS}.deepseek_v2": ["DeepseekV2DecoderLayer.forward"]},
        "DeepseekV2DecoderLayer",
    ),
    Seam(
        _MOE_NORM,
        {
            f"{_V32}.nvidia.model": ["DeepseekV32DecoderLayer.forward"],
            f"{_V32}.amd.model": ["DeepseekV32DecoderLayer.forward"],
            "vllm.models.common.ops.fused_allreduce_rms_norm": ["fused_allreduce_rms_norm"],
        },
        "DeepseekV32DecoderLayer",
    ),
]

# The quant methods and schemes whose weights our kernels read, by module.
_METHODS = {
    f"{_LAYERS}.linear": ["UnquantizedLinearMethod"],
    f"{_V32}.nvidia.glm52_low_latency_gemm": ["GLM52LowLatencyLinearMethod"],
    f"{_QUANT}.fp8": ["Fp8LinearMethod"],
    f"{_QUANT}.online.fp8": [
        "Fp8PerBlockOnlineLinearMethod",
        "Fp8PerTensorOnlineLinearMethod",
        "Fp8PtpcOnlineLinearMethod",
    ],
    f"{_QUANT}.compressed_tensors.compressed_tensors": ["CompressedTensorsLinearMethod"],
    f"{_QUANT}.compressed_tensors.schemes.compressed_tensors_w8a8_fp8": [
        "CompressedTensorsW8A8Fp8"
    ],
    f"{_QUANT}.modelopt": ["ModelOptLinearMethod", "FormatScheme", "_Fp8PbWoPartialBlock"],
    f"{_QUANT}.quark.quark": ["QuarkLinearMethod"],
    f"{_QUANT}.quark.schemes.quark_w8a8_fp8": ["QuarkW8A8Fp8", "QuarkW8A8Fp8PerBlock"],
}
# GEMM classes by module, first in vLLM 0.36 and then in 0.35. The base classes hold the quantiser.
_BASE_GEMMS = {
    "fp8.base": ["Fp8LinearKernel"],
    "fp8.block_base": ["Fp8BlockLinearKernel"],
    "scaled_mm.ScaledMMLinearKernel": ["FP8ScaledMMLinearKernel"],
    "scaled_mm.BlockScaledMMLinearKernel": ["Fp8BlockScaledMMLinearKernel"],
}
_READABLE_GEMMS = {
    "fp8.deep_gemm": ["DeepGemmFp8BlockLinearKernel"],
    "fp8.cutlass": ["CutlassFp8LinearKernel", "CutlassFp8BlockLinearKernel"],
    "scaled_mm.deep_gemm": ["DeepGemmFp8BlockScaledMMKernel"],
    "scaled_mm.cutlass": ["CutlassFP8ScaledMMLinearKernel", "CutlassFp8BlockScaledMMKernel"],
}
_SWAP_AB_GEMMS = {
    "fp8.flashinfer": "FlashInferFp8DeepGemmDynamicBlockLinearKernel",
    "scaled_mm.flashinfer": "FlashInferFp8DeepGEMMDynamicBlockScaledKernel",
}


def _linear_seams() -> Iterator[Seam]:
    yield Seam(
        _READING,
        {
            f"{_LAYERS}.linear": [
                *("ColumnParallelLinear.forward", "MergedColumnParallelLinear.forward"),
                "apply_flattened",
            ]
        },
    )
    yield Seam(
        _PROJECTIONS,
        {
            f"{_MODELS}.deepseek_v2": [
                "DeepSeekV2FusedQkvAProjLinear.forward",
                "_min_latency_fused_qkv_a_proj_impl",
            ],
        },
    )
    for module, names in _METHODS.items():
        for name in names:
            yield Seam(_READING, {module: methods_of(name, "apply", "apply_weights")}, name)
    for module, names in _BASE_GEMMS.items():
        for name in names:
            methods = methods_of(name, "apply_weights", "_get_layer_params")
            yield Seam(_FEEDING, {f"{_GEMMS}.{module}": methods}, name)
    multiplying = ("apply_weights", "apply_scaled_mm", "apply_block_scaled_mm")
    for module, names in _READABLE_GEMMS.items():
        for name in names:
            yield Seam(_READING, {f"{_GEMMS}.{module}": methods_of(name, *multiplying)}, name)
    for module, name in _SWAP_AB_GEMMS.items():
        code = [
            *methods_of(name, *multiplying),
            "_dynamic_flashinfer_deepgemm_blockscale_gemm_impl",
        ]
        yield Seam(_FEEDING, {f"{_GEMMS}.{module}": code}, name)


HOST = Host(
    "vllm",
    [
        *(*_NORM_SEAMS, *_DENSE_SEAMS, *_SPARSE_SEAMS, *_KEY_SEAMS),
        *(*_DECODE_SEAMS, *_MLP_SEAMS, *_FOUR_BIT_SEAMS, *_AROUND_EXPERTS_SEAMS, *_linear_seams()),
        *seams_windowed.SEAMS,
    ],
    Path(__file__).with_name("fingerprints.json"),
)
