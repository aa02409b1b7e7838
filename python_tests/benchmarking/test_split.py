"""A layer's parts are found in made-up traces, whichever kernels do the work."""

import pytest

from whole_step.parts import Part
from whole_step.split import Cost, split_step
from whole_step.traces import Kernel, added_us, busy_ms, last_step

LAYERS = 12
GEMM = "void deep_gemm::sm90_fp8_gemm_1d2d_impl<2112u, 7168u>(float*)"
QUANT = "void per_token_group_quant_8bit_kernel<c10::BFloat16>(int)"
NORM = "void vllm::fused_add_rms_norm_kernel<c10::BFloat16, 8>(int)"
TYPED_NORM = (
    "std::enable_if<(((8)>(0)))&&T<B>::exists, void>::type vllm::fused_add_rms_norm_kernel<B>"
)
DENSE = {
    Part.PROLOGUE: [NORM, QUANT, GEMM, "rms_norm_kernel", QUANT, GEMM, "nvjet_tst", "rotary"],
    Part.ATTENTION: [
        "void cutlass::device_kernel<flash::enable_sm90<flash::FlashAttnFwdSm90<int>>>(int)",
        "void cutlass::device_kernel<flash::FlashAttnFwdCombine<int>>(int)",
    ],
    Part.OUTPUT: ["nvjet_tst", QUANT, GEMM],
    Part.EXPERTS: [NORM, "nvjet_tst", "grouped_topk", "fused_moe_kernel", "silu", "moe_sum", "add"],
}
SPARSE = {
    Part.PROLOGUE: DENSE[Part.PROLOGUE],
    Part.SCORING: ["void deep_gemm::sm90_fp8_paged_mqa_logits<1u>(int)", "topKPerRowDecode"],
} | DENSE
STOCK_NAMES = {name for names in SPARSE.values() for name in names}


def step_of(layer):
    """A step in which every kernel takes 2 µs after a gap of 1, and the first layer is dense."""
    first = layer | {Part.EXPERTS: [NORM, QUANT, GEMM, "silu", QUANT, GEMM]}
    layers = [first, *[layer] * (LAYERS - 1)]
    inner = [name for parts in layers for names in parts.values() for name in names]
    return ["embedding", *inner, NORM, "lm_head", "argmax"]


def timed(names):
    return [Kernel(name, 3.0 * position, 2.0, 0) for position, name in enumerate(names)]


def split(layer):
    return split_step(
        timed(step_of(layer)),
        sparse=Part.SCORING in layer,
        stock_names=STOCK_NAMES,
        stock_output_launches={len(DENSE[Part.OUTPUT])},
    )


PROLOGUE = ["void mlafuse::a_projection_kernel<1>(P)", "void mlafuse::q_projection_kernel<1>(P)"]
REPLACEMENTS = {
    "nothing": {},
    "the prologue": {Part.PROLOGUE: PROLOGUE},
    "the norm and the store": {
        Part.PROLOGUE: ["mlafuse::norm_quant_kernel", GEMM, "mlafuse::rope_store_kernel"]
    },
    "attention, named": {Part.ATTENTION: ["mlafuse::decode_attention_kernel"]},
    "attention, unnamed": {Part.ATTENTION: ["mlafuse::split_kernel", "mlafuse::merge_kernel"]},
    "the experts, named": {Part.EXPERTS: ["mlafuse::moe::up_kernel", "mlafuse::moe::down_kernel"]},
    "the experts, unnamed": {Part.EXPERTS: ["mlafuse::up_kernel", "mlafuse::down_kernel"]},
    "everything": {
        Part.PROLOGUE: PROLOGUE,
        Part.ATTENTION: ["mlafuse::attention::split_kernel"],
        Part.OUTPUT: ["mlafuse::o_proj_kernel"],
        Part.EXPERTS: ["mlafuse::norm_router_kernel", "mlafuse::experts_kernel"],
    },
    "all but the norms": {
        Part.PROLOGUE: [
            TYPED_NORM,
            "void mlafuse::stage_kernel<true>(P)",
            *PROLOGUE,
            "void mlafuse::index_projection_kernel<1>(P)",
        ],
        Part.ATTENTION: ["void mlafuse::attention::attend_kernel<1>(P)"],
        Part.OUTPUT: [
            "void mlafuse::attention::w_uv_kernel<1>(P)",
            "void mlafuse::o_proj::linear_kernel<true, 1>(P)",
        ],
        Part.EXPERTS: [TYPED_NORM, "mlafuse::moe::router_kernel", "mlafuse::moe::down_kernel"],
    },
}


@pytest.mark.parametrize("stock", [DENSE, SPARSE], ids=["dense", "sparse"])
@pytest.mark.parametrize("replaced", REPLACEMENTS)
def test_each_kernel_goes_to_its_part(stock, replaced):
    layer = stock | REPLACEMENTS[replaced]
    found = split(layer)
    assert found.parts == {
        part: Cost(3.0 * len(names), len(names)) for part, names in layer.items()
    }
    assert found.layer.time_us == sum(cost.time_us for cost in found.parts.values())


@pytest.mark.parametrize(
    "replacement",
    [
        {Part.ATTENTION: ["mlafuse::one_kernel"], Part.EXPERTS: ["mlafuse::other_kernel"]},
        {Part.OUTPUT: ["mlafuse::unnamed_kernel", GEMM]},
    ],
    ids=["two parts", "a border"],
)
def test_a_doubt_leaves_only_the_whole_layer(replacement):
    layer = DENSE | replacement
    found = split(layer)
    assert found.refusal
    assert not found.parts
    assert found.layer.launches == sum(map(len, layer.values()))


def test_a_kernel_that_starts_parts_ahead_counts_where_it_ends():
    layer = SPARSE | REPLACEMENTS["all but the norms"]
    early = [
        kernel._replace(start_us=kernel.start_us - 13, duration_us=kernel.duration_us + 13)
        if "attention::" in kernel.name
        else kernel
        for kernel in timed(step_of(layer))
    ]
    early.sort(key=lambda kernel: kernel.start_us)
    assert split_step(early, sparse=True, stock_names=STOCK_NAMES).parts == split(layer).parts != {}


def test_a_trace_without_layers_is_refused():
    found = split_step(timed(map(str, range(50))), sparse=False, stock_names=())
    assert found.layer is None
    assert "no repeated layer" in found.refusal


def test_overlapping_kernels_are_counted_once():
    kernels = [Kernel("a", 0, 10, 0), Kernel("b", 2, 3, 1), Kernel("c", 8, 4, 1)]
    kernels.append(Kernel("d", 15, 5, 0))
    assert added_us(kernels) == [10, 0, 2, 8]
    assert busy_ms(kernels) == 0.017


def test_one_step_is_cut_from_a_prefill_and_several():
    step = step_of(DENSE)
    kept = last_step(timed([*step_of(SPARSE), *step * 3]), layers=LAYERS)
    assert [kernel.name for kernel in kept] == step
