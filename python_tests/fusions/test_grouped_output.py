"""`grouped_output` against the same steps in float64, with RoPE as complex numbers."""

import math
from dataclasses import replace

import pytest
import torch

from devices import native, on_gpu
from mlafuse import ops
from mlafuse.errors import InputError
from mlafuse.formats import Activation, PageLayout, Quant, WindowedShape
from mlafuse.fusions import Fusion, specs
from mlafuse.fusions.grouped_output.trial import of_layer, random_groups
from mlafuse.fusions.linear.trial import random_projection
from mlafuse.fusions.steps import Ours
from mlafuse.hardware import GPUS
from mlafuse.model.layer import Cache, Layer, Projection, Windowed
from mlafuse.plan import Kernels, Launch, decide
from mlafuse.runtime.readback import relative_error
from mlafuse.runtime.scratch import Scratch
from mlafuse.runtime.workload import Inputs, Workload
from mlafuse.settings import Settings

ROUNDING = 0.0025  # of the RoPE part and of the result, to bfloat16
CPU, FP8, POSITIONS = torch.device("cpu"), torch.float8_e4m3fn, 300


def inputs(device, tokens, *, groups=1, group_heads=2, rank=128):
    """`x` is a view of more heads, as attention leaves it."""
    scratch = Scratch(device, torch.bfloat16, FP8)
    weight, scale = random_groups(scratch, groups=groups, rank=rank, inputs=group_heads * 512)
    angles = 3 * scratch.random(POSITIONS, 32, dtype=torch.float32)
    return {
        "x": scratch.random(tokens, 64, 512)[:, : groups * group_heads],
        "weight": weight,
        "weight_scale": scale,
        "positions": scratch.shuffled(POSITIONS)[:tokens],
        "cos_sin": torch.cat([angles.cos(), angles.sin()], 1),
    }


def weights_of(given):
    scales = given["weight_scale"].double().repeat_interleave(128, 1).repeat_interleave(128, 2)
    return given["weight"].double() * scales


def in_float64(given):
    x, weights = given["x"].double(), weights_of(given)
    turns = torch.complex(*given["cos_sin"][given["positions"]].double().chunk(2, 1))
    pairs = torch.complex(x[..., 448::2], x[..., 449::2]) * turns.conj()[:, None]
    x[..., 448:] = torch.view_as_real(pairs).flatten(2)
    return torch.einsum("tgi,gri->tgr", x.reshape(len(x), len(weights), -1), weights).flatten(1)


def check(given, by_reference, **options):
    out, want = ops.grouped_output(**given, **options), in_float64(given)
    with by_reference():
        assert relative_error(ops.grouped_output(**given), want) < ROUNDING
    for token in range(len(out)):
        assert relative_error(out[token], want[token]) < ROUNDING, token
    return out


@native
@pytest.mark.parametrize(
    ("tokens", "shape"),
    [
        (1, {"groups": 2, "group_heads": 8}),
        (8, {"groups": 2, "rank": 256}),
        (9, {"group_heads": 6}),
        (17, {"group_heads": 4}),
        (32, {}),
    ],
)
def test_each_kernel(device, by_reference, tokens, shape):
    check(inputs(device, tokens, **shape), by_reference, settled=tokens % 2 == 1)


@native
def test_rope_alone_is_undone_in_every_head(device):
    """The weights pick the last 16 values of one head's latent, and the RoPE part of each."""
    given = inputs(device, 3, group_heads=8, rank=640)
    columns = torch.arange(4096, device=device).view(8, 512)[:, -80:].flatten()
    given["weight"] = torch.eye(4096, device=device)[None, columns].to(FP8)
    given["weight_scale"].fill_(1)
    out, want = ops.grouped_output(**given), in_float64(given)
    torch.testing.assert_close(out.double(), want, rtol=2**-8, atol=1e-6)
    assert torch.equal(out.view(3, 8, 80)[..., :16], given["x"][..., 432:448])


@native
def test_strided_weights_scales_and_positions(device):
    given = inputs(device, 3, groups=2)
    weight = given["weight"].view(torch.uint8).repeat(1, 2, 2).view(FP8)[:, 128:, 1024:]
    strided = {
        "weight": weight,
        "weight_scale": given["weight_scale"].permute(2, 1, 0).contiguous().permute(2, 1, 0),
        "positions": given["positions"].int().repeat_interleave(2)[::2],
        "cos_sin": given["cos_sin"].repeat(1, 2)[:, 64:],
    }
    assert torch.equal(ops.grouped_output(**given | strided), ops.grouped_output(**given))


@native
def test_a_padded_tokens_position_may_lie_outside_the_table(device, by_reference):
    given = inputs(device, 2)
    given["positions"][:] = torch.tensor([0, POSITIONS - 1])
    outside = given | {"positions": torch.tensor([-1, 2**40], device=device)}
    assert torch.equal(ops.grouped_output(**outside), check(given, by_reference))
    with by_reference():
        assert torch.equal(ops.grouped_output(**outside), ops.grouped_output(**given))


@native
def test_a_token_gets_the_same_bits_in_any_batch_and_its_group_keeps_its_nan(device):
    given = inputs(device, 9, groups=2)
    given["x"][1, 3, 500] = math.nan
    out = ops.grouped_output(**given)
    assert out.view(9, 2, 128).isnan().sum(2).tolist() == [[0, 0], [0, 128]] + [[0, 0]] * 7
    for tokens in slice(8, 9), slice(0):
        part = given | {name: given[name][tokens] for name in ("x", "positions")}
        assert torch.equal(ops.grouped_output(**part, settled=True, overlap_next=True), out[tokens])


def test_it_traces_as_one_op():
    given, graphs = inputs(CPU, 2), []
    traced = torch.compile(
        ops.grouped_output, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
    )
    assert torch.equal(traced(**given), ops.grouped_output(**given))
    assert "mlafuse.grouped_output" in graphs[0].code


@pytest.mark.vllm
def test_the_reference_equals_transformers():
    from transformers.models.deepseek_v4 import modeling_deepseek_v4 as model

    given = inputs(CPU, 4, groups=2, group_heads=8)
    cos, sin = given["cos_sin"][given["positions"]].repeat_interleave(2, 1).chunk(2, 1)
    heads = model.apply_rotary_pos_emb(given["x"].float(), cos, -sin)
    wo_a = model.DeepseekV4GroupedLinear(4096, 256, n_groups=2)
    wo_a.weight.data = weights_of(given).float().flatten(0, 1)
    want = wo_a(heads.view(4, 2, -1)).detach().flatten(1)
    assert relative_error(ops.grouped_output(**given), want) < ROUNDING


GEMM = "a GEMM"
BLOCK_FP8 = Projection("any", Quant.FP8_GROUP128, GEMM, Activation(Quant.FP8_GROUP128))
FLASH, PRO = (4096, 64), (7168, 128)


def layer_of(model, ranks, **projections):
    hidden, heads = model
    shape = WindowedShape(heads // ranks, 1024, 512, 64, 128, 4, heads // 8 // ranks, 1024)
    block = Windowed(shape, Cache(PageLayout.DS_V4, "asked for"), *[BLOCK_FP8] * 3)
    return Layer(0, hidden, "bfloat16", (BLOCK_FP8,), windowed=replace(block, **projections))


def plan_of(layer):
    launch = Launch("a host", specs(Fusion.GROUPED_OUTPUT), readable_gemms=(GEMM,))
    return decide([layer], GPUS["sm90"], launch, Settings(), Kernels())


@pytest.mark.parametrize(
    ("model", "ranks"), [(FLASH, 2), (FLASH, 4), (FLASH, 8), (PRO, 4), (PRO, 8)]
)
def test_it_is_on_where_linear_wins_and_both_ops_are_tried(model, ranks):
    layer = layer_of(model, ranks)
    columns = layer.windowed.shape.o_groups * 1024
    plan = plan_of(layer)
    tried = {str(trial) for _, trial in of_layer(plan, plan.layers[0])}
    assert tried == {"grouped_output(8)", f"linear({columns}, fp8-group128)"}


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (layer_of(PRO, 2), "is slower with more than 4096 inputs a rank, got 8192"),
        (layer_of(FLASH, 16), "4 heads a rank do not make 0 equal groups"),
        (layer_of(FLASH, 4, wo_a=Projection("wo_a")), "takes fp8-group128, not none"),
        (layer_of(FLASH, 4, wo_a=replace(BLOCK_FP8, gemm="Marlin")), "the weights of Marlin"),
        (layer_of(FLASH, 4, wo_b=replace(BLOCK_FP8, gemm="Marlin")), "the weights of Marlin"),
    ],
)
def test_the_guard_covers_both_projections(layer, reason):
    decision = plan_of(layer).layers[0].fusions[Fusion.GROUPED_OUTPUT]
    assert not decision.enabled and decision.reason.endswith(reason)


def test_bench_takes_a_batch_through_both_projections():
    layer, planned = layer_of((256, 64), 8), frozenset({"grouped_output"})
    work = Workload(256, None, Quant.NONE, None, None, FP8, CPU, layer=layer, planned=planned)
    out = Ours(work).grouped_output(Inputs(work, tokens=2))
    assert out.shape == (2, 256) and out.isfinite().all() and out.any()


@pytest.mark.parametrize("device", ["emulated"], indirect=True)
def test_bad_input_is_named(device):
    given = inputs(device, 2)
    x, weight, scale, cos_sin = (given[name] for name in ("x", "weight", "weight_scale", "cos_sin"))
    for message, change in {
        r"x: expected shape \[tokens, heads, width\]": {"x": x.flatten(1)},
        r"weight: expected shape \[groups, rank, inputs\]": {"weight": weight[0]},
        "weight: expected groups that share 1 heads": {"x": x[:, :1]},
        "weight: expected dtype": {"weight": weight.bfloat16()},
        "weight: expected dtype torch.float8_e4m3fn,": {
            "weight": weight.view(torch.float8_e4m3fnuz)
        },
        "weight_scale: expected dtype": {"weight_scale": scale.to(torch.uint8)},
        r"weight_scale: expected shape \[1, 1, 8\]": {"weight_scale": scale[0]},
        r"positions: expected shape \[2\]": {"positions": given["positions"][:1]},
        "cos_sin: expected dtype": {"cos_sin": cos_sin.bfloat16()},
        "cos_sin: expected one row": {"cos_sin": cos_sin[:0]},
        "with RoPE in 64, got 512 and 32": {"cos_sin": cos_sin[:, :32]},
        "needs bfloat16": {"x": x.half()},
        "a multiple of 128 outputs": {"weight": weight[:, :96]},
        "heads, not 3": inputs(device, 2, group_heads=3),
        "x: expected at most 32": inputs(device, 33),
    }.items():
        with pytest.raises(InputError, match=message):
            ops.grouped_output(**given | change)


@on_gpu
@pytest.mark.parametrize("groups", [1, 2, 4])
def test_each_models_wo_a_gives_the_same_bits_every_time(device, by_reference, groups):
    for tokens in 1, 8, 16, 32:
        given = inputs(device, tokens, groups=groups, group_heads=8, rank=1024)
        out = check(given, by_reference)
        for repeat in range(50):
            assert torch.equal(ops.grouped_output(**given, settled=bool(repeat % 2)), out)


@on_gpu
@pytest.mark.parametrize("tokens", [1, 16, 32])
def test_a_graph_of_the_overlapped_chain_is_replayed_with_other_inputs(device, tokens):
    from fusions import test_window_attention

    attention = test_window_attention.inputs(
        device, [128] * tokens, [900] * tokens, heads=16, selected=512
    )
    given = inputs(device, tokens, groups=2, group_heads=8, rank=1024)
    scratch = Scratch(device, torch.bfloat16, FP8)
    wo_b = random_projection(scratch, Quant.FP8_GROUP128, rows=4096, columns=2048)

    def chain(overlap):
        promises = {"settled": overlap, "overlap_next": overlap}
        ops.window_attention(**attention, out=given["x"], **promises)
        return ops.linear(ops.grouped_output(**given, **promises), wo_b, settled=overlap)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = chain(overlap=True)
    for _ in range(20):
        attention["query"].normal_()
        given["positions"].random_(POSITIONS)
        graph.replay()
        assert torch.equal(out, chain(overlap=False))


@on_gpu
@pytest.mark.vllm
@pytest.mark.parametrize("tokens", [1, 19])
def test_it_is_more_precise_than_vllm_on_the_weights_as_vllm_holds_them(device, tokens):
    from vllm.model_executor.layers.quantization.utils import fp8_utils
    from vllm.models.deepseek_v4.nvidia.ops import o_proj

    given = inputs(device, tokens, groups=2, group_heads=8, rank=1024)
    exponents = (given["weight_scale"].log2().round() + 127).to(torch.uint8)
    wo_a = torch.nn.Module()
    wo_a.weight, wo_a.weight_scale_inv = fp8_utils.deepgemm_post_process_fp8_weight_block(
        given["weight"].flatten(0, 1),
        exponents.flatten(0, 1),
        quant_block_shape=(128, 128),
        use_e8m0=True,
        is_bmm=True,
        bmm_batch_size=2,
    )
    given |= {"weight": wo_a.weight, "weight_scale": wo_a.weight_scale_inv}
    recipe, aligned = o_proj.compute_fp8_einsum_recipe()
    theirs = o_proj.deep_gemm_fp8_o_proj(
        given["x"],
        given["positions"],
        given["cos_sin"],
        wo_a,
        lambda flat: flat,
        n_groups=2,
        heads_per_group=8,
        nope_dim=448,
        rope_dim=64,
        o_lora_rank=1024,
        einsum_recipe=recipe,
        tma_aligned_scales=aligned,
    )
    want = in_float64(given)
    assert relative_error(ops.grouped_output(**given), want) < relative_error(theirs, want) < 0.05
