"""DeepSeek-V4's layers are split by kind, in made-up traces with the real kernels' names."""

import pytest

from benchmarking.test_split import GEMM, QUANT, timed
from whole_step import tables
from whole_step.parts import Part
from whole_step.ranks import RANKS
from whole_step.results import Row, Run, Workload
from whole_step.split import Cost, split_windowed_step

RATIOS = RANKS["v4-flash"].published["compress_ratios"][:-1]
COMPRESSOR = ["_save_partial_states_kernel", "_fused_kv_compress_norm_rope_insert_sparse_attn"]
SCORING = ["void deep_gemm::sm90_fp8_paged_mqa_logits<1u>(int)", "topk", "_compute_global_topk"]
STOCK = {
    Part.HYPER_CONNECTIONS: ["mhc_fused_tilelang_kernel", "mhc_pre_big_fuse_with_norm_tilelang"],
    Part.PROLOGUE: [QUANT, GEMM, "_fused_q_kv_rmsnorm_kernel", QUANT, GEMM],
    Part.ATTENTION: ["flash_fwd_splitkv_mla_fp8_sparse_kernel", "flash_fwd_mla_combine_kernel"],
    Part.OUTPUT: ["_fused_inv_rope_fp8_quant_per_head", GEMM, QUANT, GEMM],
    Part.EXPERTS: ["nvjet", "vllm::moe::moe_align_block_size_kernel", "humming", "moe_sum", "add"],
}
OURS = {
    Part.HYPER_CONNECTIONS: ["void mlafuse::hyper::boundary_kernel<4>(P)"],
    Part.PROLOGUE: [f"mlafuse::window_projections::{it}_kernel" for it in ("scores", "query")],
    Part.ATTENTION: ["void mlafuse::window::window_kernel<16>(P)"],
    Part.OUTPUT: ["mlafuse::grouped::grouped_kernel", "mlafuse::o_proj::linear_kernel"],
    Part.EXPERTS: ["mlafuse::moe::router_kernel", "mlafuse::moe::mxfp4::down_kernel"],
}


def layer_of(kernels, ratio):
    prologue = kernels[Part.PROLOGUE] + COMPRESSOR * {0: 0, 4: 2, 128: 1}[ratio]
    return [
        (Part.HYPER_CONNECTIONS, kernels[Part.HYPER_CONNECTIONS]),
        (Part.PROLOGUE, prologue),
        (Part.SCORING, SCORING * (ratio == 4)),
        *((part, kernels[part]) for part in (Part.ATTENTION, Part.OUTPUT)),
        *((part, kernels[part]) for part in (Part.HYPER_CONNECTIONS, Part.EXPERTS)),
    ]


def step_of(kernels):
    inner = [name for ratio in RATIOS for _, names in layer_of(kernels, ratio) for name in names]
    return timed(["embedding", *inner, "mhc_post_tilelang_kernel", "hc_head", "lm_head", "argmax"])


@pytest.mark.parametrize("kernels", [STOCK, OURS], ids=["stock", "ours"])
def test_each_kind_of_layer_has_its_parts(kernels):
    found = split_windowed_step(step_of(kernels), layers=len(RATIOS))
    assert list(found) == ["C4", "C128"]
    for split, ratio in zip(found.values(), (4, 128), strict=True):
        parts = [part for part, names in layer_of(kernels, ratio) for _ in names]
        assert split.parts == {it: Cost(3.0 * parts.count(it), parts.count(it)) for it in parts}
        assert split.layer == Cost(3.0 * len(parts), len(parts))


def test_sglang_s_prologue_may_end_while_its_indexer_selects():
    boundary = ["mhc_fused_post_pre_fma_tilelang_kernel", "mhc_pre_big_fuse_with_norm_tilelang"]
    indexer = ["flash_c4_decode", "fused_norm_rope_indexer", "fused_q_indexer_rope_hadamard_quant"]
    late = ["fused_k_norm_rope_flashmla", "flash_c4_decode", "fused_q_norm_rope"]
    experts = ["tiny_simt_kernel", "moe::route_warp::route_warp_kernel", "silu_mul_clamp_kernel"]
    experts += ["device::marlin_moe::Marlin", "topk_sum_kernel"]

    def compiled(*names):
        return [f"void sglang::{name}<true>(Params)" for name in names]

    layer = [
        (Part.HYPER_CONNECTIONS, boundary),
        (Part.PROLOGUE, [QUANT, GEMM, *compiled(*indexer)]),
        (Part.SCORING, SCORING[:1]),
        (Part.PROLOGUE, compiled(*late, "fused_norm_rope_flashmla")),
        (Part.SCORING, compiled("topk_main_kernel")),
        (Part.ATTENTION, STOCK[Part.ATTENTION]),
        (Part.OUTPUT, [*compiled("deepseek_rope_kernel"), "nvjet", QUANT, GEMM]),
        (Part.HYPER_CONNECTIONS, boundary),
        (Part.EXPERTS, compiled(*experts)),
    ]
    wanted = [(part, name) for part, names in layer for name in names]
    split = split_windowed_step(timed([name for _, name in wanted] * 8), layers=8)["C4"]
    assert [(part, share.name) for part, share in split.example] == wanted


def test_a_hyper_connections_kernel_that_ends_among_the_experts_divides_nothing():
    router, down = OURS[Part.EXPERTS]
    kernels = OURS | {Part.EXPERTS: [router, "mlafuse::hyper::sinkhorn_kernel", down]}
    parts = split_windowed_step(step_of(kernels), layers=len(RATIOS))["C4"].parts
    assert (parts[Part.HYPER_CONNECTIONS].launches, parts[Part.EXPERTS].launches) == (3, 2)


@pytest.mark.parametrize("part", [Part.HYPER_CONNECTIONS, Part.ATTENTION, Part.EXPERTS])
def test_a_failed_split_keeps_the_steps_time_and_a_mean_layer(part):
    workload = Workload(
        title="V4",
        layers=len(RATIOS),
        sparse=True,
        windowed=True,
        world_size=4,
        context_tokens=16,
        batch_sizes=[1],
        prefill_tokens=32,
    )
    rows = [
        Row(model="v4", launch=name, title=name, plugin=name == "mlafuse", decode_ms={"1": [ms]})
        for name, ms in (("default", 6.0), ("mlafuse", 4.0))
    ]
    step = step_of(OURS | {part: ["mlafuse::unnamed_kernel"]})
    kernels = {"v4/default": {"1": step_of(STOCK)}, "v4/mlafuse": {"1": step}}
    run = Run(host="Host", date="", models={"v4": workload}, rows=rows, kernels=kernels)
    details = tables.details([run])
    assert "| mlafuse | 1.50x, 4.00 ms |" in details
    assert "| 1 | default: C4 | 12.0 (4) | 27.0 (9) | 9.0 (3) |" in details
    assert f"| 1 | mlafuse: mean |{'  |' * 6} {step[-1].end_us / len(RATIOS):.1f} (" in details
    assert "mlafuse is not split at 1" in details
    assert "mlafuse::unnamed_kernel" in tables.kernels(run)
