"""The code of vLLM that the hooks in DeepSeek-V4's layers rest on. seams.py has the rules."""

from mlafuse.fusions import WINDOWED, Fusion
from mlafuse.hosts.seams import Seam, methods_of
from mlafuse.hosts.vllm.rules.windowed import ATTENTION, DECODER, PACKAGE

_V4 = "vllm.models.deepseek_v4"
_OPS = f"{_V4}.common.ops"
_MHC = "vllm.model_executor.kernels.mhc"
_BASE = "DeepseekV4Attention"
_PROLOGUE = (
    *("forward", "_alloc_attn_out", "_run_parallel_input_projections", "_fused_wqa_wkv_gemm"),
    *("_split_qkv_and_norm", "_prepare_and_attn", "_wq_b_proj", "_fused_qnorm_rope_kv_insert"),
    "_sparse_indexer_and_attn",
)
_ROTARY = {
    f"{_V4}.common.rope": ["build_deepseek_v4_rope"],
    "vllm.model_executor.layers.rotary_embedding.deepseek_scaling_rope": [
        "DeepseekV4ScalingRotaryEmbedding"
    ],
}


def _seam(*fusions: str, code: dict[str, list[str]]) -> Seam:
    return Seam(frozenset(fusions), code, scope=ATTENTION, not_in=("0.35.0",))


SEAMS = [
    _seam(*WINDOWED, code={f"{PACKAGE}.model": [f"{DECODER}.forward"]}),
    _seam(
        Fusion.HYPER_CONNECTION,
        code={
            f"{_MHC}.tilelang": [
                *("mhc_fused_post_pre_tilelang", "mhc_fused_post_pre_tilelang_reuse_residual"),
                "_mhc_fused_post_pre_tilelang_impl",
            ],
            f"{_MHC}.tilelang_kernels": [
                *("mhc_fused_tilelang", "mhc_post_tilelang", "mhc_pre_big_fuse_with_norm_tilelang")
            ],
        },
    ),
    _seam(
        *(Fusion.WINDOW_PROJECTIONS, Fusion.INPUT_NORM_QUANT, Fusion.Q_NORM_QUANT),
        code={
            f"{_V4}.attention": [
                *methods_of(_BASE, *_PROLOGUE),
                *methods_of("DeepseekV4Indexer", "forward", "_wq_b_proj", "_q_rope_quant"),
            ],
            f"{PACKAGE}.flashmla": methods_of(ATTENTION, *_PROLOGUE, "forward_mqa"),
            f"{_V4}.compressor": ["DeepseekV4CompressorKVScoreLinear"],
            f"{_OPS}.fused_indexer_q": ["fused_indexer_q_rope_quant"],
            "vllm.models.common.ops.fused_qk_rmsnorm": ["fused_q_kv_rmsnorm"],
            "vllm.model_executor.layers.linear": ["ReplicatedLinear.forward"],
            "vllm.utils.multi_stream_utils": ["execute_in_parallel"],
            "vllm.compilation.breakable_cudagraph": ["eager_break_during_capture"],
            **_ROTARY,
        },
    ),
    _seam(
        Fusion.WINDOW_ATTENTION,
        code={
            f"{PACKAGE}.flashmla": [f"{ATTENTION}.forward_mqa", f"{ATTENTION}._forward_decode"],
            f"{_OPS}.cache_utils": ["ComputeGlobalTopkIndicesAndLensKernel"],
        },
    ),
    _seam(
        Fusion.GROUPED_OUTPUT,
        code={
            f"{_V4}.attention": [f"{_BASE}.forward"],
            f"{PACKAGE}.flashmla": [f"{ATTENTION}._o_proj"],
            "vllm.model_executor.layers.linear": ["RowParallelLinear.forward"],
            f"{PACKAGE}.ops.o_proj": ["deep_gemm_fp8_o_proj"],
            f"{_V4}.common.grouped_wo_a": ["DeepseekV4GroupedWoA"],
            f"{_OPS}.fused_inv_rope_fp8_quant": ["fused_inv_rope_fp8_quant"],
            **_ROTARY,
        },
    ),
]
