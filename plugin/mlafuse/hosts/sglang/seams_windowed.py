"""The code of SGLang that the hooks in DeepSeek-V4's layers rest on. seams.py has the rules."""

from mlafuse.fusions import WINDOWED, Fusion
from mlafuse.hosts.seams import Seam, methods_of
from mlafuse.hosts.sglang.rules.windowed import ATTENTION, DECODER

_MODEL = "sglang.srt.models.deepseek_v4"
_ATTENTION = "sglang.srt.layers.attention"
_BACKEND = f"{_ATTENTION}.deepseek_v4_backend"
_POOL = "sglang.srt.mem_cache.deepseek_v4_memory_pool"
_KERNELS = "sglang.kernels.ops"
_LINEARS = "sglang.srt.layers.linear"
_ROPE = {
    f"{_KERNELS}.attention.dsv4.rope": ["precompute_freqs_cis"],
    "sglang.srt.layers.rotary_embedding.base": [
        *("RotaryEmbedding._compute_inv_freq", "RotaryEmbedding._compute_cos_sin_cache")
    ],
}
_MOE, _QUANT = "sglang.srt.layers.moe", "sglang.srt.layers.quantization"
_AROUND_THE_EXPERTS = {
    "sglang.srt.models.deepseek_v2": ["MoEOutput", "MergedMoEOutput"],
    "sglang.srt.models.deepseek_common.moe_transport": ["MoeFinalize"],
    f"{_MODEL}_boundary": ["MoeTransport.prepare_output"],
    f"{_MOE}.hash_topk": methods_of("HashTopK", "forward", "routing_inputs"),
    f"{_MOE}.topk": ["biased_topk_jit_kernel_impl"],
}
_PAGES = {f"{_KERNELS}.attention.dsv4.kv_layout": ["KVLayout"]}


def _seam(*fusions: str, code: dict[str, list[str]]) -> Seam:
    return Seam(frozenset(fusions), code, scope=ATTENTION)


SEAMS = [
    _seam(
        *WINDOWED,
        code={
            _MODEL: [
                *methods_of(DECODER, "forward", "_run_boundary_attention"),
                f"{ATTENTION}.forward",
            ]
        },
    ),
    _seam(
        Fusion.HYPER_CONNECTION,
        code={
            f"{_MODEL}_boundary": ["ReadState", "HcRead", "HcReadCall", "HcUpdate"],
            "sglang.srt.models.deepseek_common.amd.deepseek_v4_fused_mhc": [
                "apply_mhc_post_pre_boundary"
            ],
            f"{_KERNELS}.layernorm.mhc": [
                *("mhc_fused_post_pre", "mhc_fused_post_pre_fma_tilelang", "mhc_post_tilelang"),
                "mhc_pre_big_fuse_with_norm_tilelang",
            ],
        },
    ),
    _seam(
        *(Fusion.WINDOW_PROJECTIONS, Fusion.INPUT_NORM_QUANT, Fusion.Q_NORM_QUANT),
        code={
            _MODEL: [
                "MqaAttentionBase._normalize_q_lora",
                *methods_of(ATTENTION, "_forward_prepare", "_forward_prepare_multi_stream"),
                *methods_of(ATTENTION, "_normalize_q_lora", "_compute_q_a", "_compute_q_b"),
                f"{ATTENTION}._compute_kv_to_cache",
            ],
            f"{_ATTENTION}.dsv4.indexer": [
                *methods_of("C4Indexer", "forward", "compute_q", "compute_weights"),
                *methods_of(
                    "C4IndexerBackendMixin", "forward_c4_indexer", "_forward_prepare_normal"
                ),
                "C4IndexerBackendMixin._forward_prepare_multi_stream",
            ],
            _LINEARS: ["ReplicatedLinear.forward", "ColumnParallelLinear.forward"],
        },
    ),
    _seam(
        Fusion.WINDOW_PROJECTIONS,
        code={
            f"{_ATTENTION}.dsv4.compressor": methods_of(
                "Compressor", "compute_kv_score", "_compute_wkv_gate"
            ),
            f"{_ATTENTION}.dsv4.compressor_v2": methods_of(
                "CompressorBackendMixin", "forward_unified", "_forward_compress_all_in_one"
            ),
            _POOL: ["DeepSeekV4TokenToKVPool.set_swa_key_buffer_radix_fused_norm_rope"],
            f"{_KERNELS}.attention.dsv4.norm_rope": [
                "fused_q_norm_rope",
                "fused_k_norm_rope_flashmla",
            ],
            **_PAGES,
            **_ROPE,
        },
    ),
    _seam(
        Fusion.WINDOW_ATTENTION,
        code={
            _BACKEND: [
                *methods_of("DeepseekV4AttnBackend", "forward", "_forward_attention"),
                "DeepseekV4AttnBackend._use_sparse_prefill",
            ],
            f"{_ATTENTION}.dsv4.indexer": ["C4IndexerBackendMixin.forward_c4_indexer"],
            f"{_KERNELS}.attention.flash_mla_interface": ["flash_mla_with_kvcache"],
            **_PAGES,
        },
    ),
    _seam(
        Fusion.GROUPED_OUTPUT,
        code={
            _MODEL: [
                *methods_of(ATTENTION, "_project_wo_a", "_project_wo_b"),
                *("_fp8_wo_a_einsum", "DeepseekV4ForCausalLM._setup_fp8_wo_a_scales"),
            ],
            f"{_KERNELS}.attention.dsv4.norm_rope": ["fused_rope_inplace"],
            _LINEARS: ["RowParallelLinear.forward"],
            **_ROPE,
        },
    ),
    Seam(
        frozenset({Fusion.MXFP4_MOE_BLOCK}),
        {
            **_AROUND_THE_EXPERTS,
            f"{_MOE}.moe_runner.marlin": ["fused_experts_none_to_marlin"],
            f"{_MOE}.fused_moe_triton.fused_marlin_moe": ["fused_marlin_moe", "swiglu_limit_func"],
            f"{_QUANT}.mxfp4_marlin_moe": [
                *methods_of("Mxfp4MarlinMoEMethod", "process_weights_after_loading", "apply"),
                "build_marlin_moe_quant_info",
            ],
            f"{_QUANT}.marlin_utils_fp4": [
                *("prepare_moe_mxfp4_layer_for_marlin", "mxfp4_marlin_process_scales"),
                *("_repack_moe_fp4_weight_for_marlin", "_permute_moe_fp4_scales_for_marlin"),
            ],
            f"{_QUANT}.marlin_utils": ["marlin_permute_scales", "get_scale_perms"],
        },
        scope="Mxfp4MarlinMoEMethod",
    ),
    # The layout itself is FlashInfer's, and so is left to the proof.
    Seam(
        frozenset({Fusion.MXFP4_MOE_BLOCK}),
        {
            **_AROUND_THE_EXPERTS,
            f"{_MOE}.moe_runner.flashinfer_cutlass": ["_fused_experts_flashinfer_mxfp4_cutlass"],
            f"{_QUANT}.mxfp4_flashinfer_cutlass_moe": ["Mxfp4FlashinferCutlassMoEMethod"],
        },
        scope="Mxfp4FlashinferCutlassMoEMethod",
    ),
]
