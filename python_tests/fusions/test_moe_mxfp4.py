"""`mxfp4_moe_block` against its reference, and against transformers on repacked checkpoints."""

import itertools
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from torch.nn.functional import silu, softplus

import four_bit
import humming_packing
import moe_blocks
from devices import native, on_gpu
from mlafuse import ops
from mlafuse.errors import InputError
from mlafuse.formats import CacheLayout, MlaShape, Quant, mxfp4
from mlafuse.fusions import Fusion
from mlafuse.fusions.moe.trial import random_tokens
from mlafuse.fusions.moe_4bit import bench, reference, trial
from mlafuse.hardware import GPUS
from mlafuse.model import layer as layers
from mlafuse.ops import (
    InterleavedMxfp4Experts,
    Mlp,
    Mxfp4Experts,
    Routing,
    Scoring,
    TiledMxfp4Experts,
)
from mlafuse.plan import Kernels, Launch
from mlafuse.plan.spec import Context
from mlafuse.runtime import library
from mlafuse.runtime.readback import relative_error
from mlafuse.runtime.scratch import Scratch
from mlafuse.runtime.workload import Inputs, Workload
from mlafuse.settings import Backend

V4 = Routing(top_k=6, scale=1.5, scoring=Scoring.SQRT_SOFTPLUS)
FLASH, PRO = {"hidden": 4096, "experts": 256}, {"hidden": 7168, "experts": 384}
ROUNDING = 0.004  # of the activations and of the result, to bfloat16
LAYOUTS = {
    "humming": Mxfp4Experts,
    "marlin": TiledMxfp4Experts,
    "flashinfer": InterleavedMxfp4Experts,
}


def inputs(
    device,
    tokens,
    *,
    top_k=2,
    by_id=False,
    hidden=2048,
    width=128,
    experts=16,
    layout="humming",
    **factors,
):
    scratch = Scratch(device, torch.bfloat16, torch.float8_e4m3fn)
    sizes = {"hidden": hidden, "width": width, "experts": experts}
    given = trial.mxfp4_layer(scratch, kind=LAYOUTS[layout], **sizes, **factors)
    if by_id:
        given |= trial.random_table(scratch, tokens=tokens, experts=experts, top_k=top_k)
    x = random_tokens(scratch, tokens, hidden)
    return given | {"x": x, "routing": V4._replace(top_k=top_k), "swiglu_limit": 1.5}


def check(given, by_reference):
    out, ids = ops.mxfp4_moe_block(**given)
    with by_reference():
        want, wanted_ids = ops.mxfp4_moe_block(**given)
    assert torch.equal(ids, wanted_ids)
    for token in range(len(out)):
        assert relative_error(out[token], want[token]) < ROUNDING, token
    return out, ids


def checkpoint(device, *size, apart=0):
    """Codes and scales for weights of `size`, whose odd rows are 2^`apart` times smaller."""
    *rows, columns = size
    drawn = {"generator": torch.manual_seed(columns), "dtype": torch.uint8}
    codes = torch.randint(256, (*rows, columns // 2), **drawn)
    scales = torch.randint(114, 122, (*rows, columns // 32), **drawn)
    scales[..., 1::2, :] -= apart
    if len(rows) == 2:
        scales -= torch.randint(3, (rows[0], 1, 1), **drawn)
    if apart:
        scales -= torch.randint(3, (*rows, 1), **drawn)
    return codes.to(device), scales.to(device)


def as_packed(codes, scales):
    tensors = humming_packing.packed(codes, scales)[1]
    return tensors["weight"], tensors["weight_scale"], tensors["weight_scale_2"]


@pytest.mark.vllm
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("apart", "factors"), [(0, (3,)), (20, (3, 256))])
def test_the_reference_reads_exactly_what_humming_has_packed(where, apart, factors):
    stored = checkpoint(where, 3, 256, 384, apart=apart)
    packed = as_packed(*stored)
    assert packed[2].shape == factors
    got = [reference.widened_mxfp4(*expert) for expert in zip(*packed, strict=True)]
    assert torch.equal(torch.stack(got), four_bit.widened_mxfp4(*stored))


def as_tiled(codes, scales):
    """By vLLM's Python for Marlin, which orders these as SGLang does."""
    from vllm.model_executor.layers.quantization.utils import (
        marlin_utils,
        marlin_utils_fp4,
        marlin_utils_test,
    )

    order, tiles, ordered = marlin_utils_test.get_weight_perm(4), [], []
    for words, exponents in zip(codes.cpu().view(torch.int32), scales.cpu(), strict=True):
        nibbles, factors = four_bit.unpacked(words).T, (exponents.T - 127.0).exp2().bfloat16()
        tiles.append(marlin_utils_test.marlin_weights(nibbles, *nibbles.shape, 4, order))
        factors = marlin_utils.marlin_permute_scales(factors, *nibbles.shape, 32)
        ordered.append(marlin_utils_fp4.mxfp4_marlin_process_scales(factors).view(torch.uint8))
    return torch.stack(tiles).to(codes.device), torch.stack(ordered).to(codes.device)


@pytest.mark.vllm
def test_and_what_marlin_has_tiled():
    stored = checkpoint("cpu", 3, 256, 384, apart=20)
    got = [reference.widened_tiled_mxfp4(*it) for it in zip(*as_tiled(*stored), strict=True)]
    assert torch.equal(torch.stack(got), four_bit.widened_mxfp4(*stored))


def as_interleaved(codes, scales):
    """FlashInfer's Python orders the scales."""
    from flashinfer.fused_moe import interleave_moe_scales_for_sm90_mixed_gemm

    return four_bit.interleaved(codes), interleave_moe_scales_for_sm90_mixed_gemm(scales).flatten(2)


@pytest.mark.vllm
def test_and_what_flashinfer_has_interleaved():
    stored = checkpoint("cpu", 3, 256, 384, apart=20)
    experts = zip(*as_interleaved(*stored), strict=True)
    got = [reference.widened_interleaved_mxfp4(*expert) for expert in experts]
    assert torch.equal(torch.stack(got), four_bit.widened_mxfp4(*stored))


@pytest.mark.gpu
@pytest.mark.sglang
def test_flashinfers_kernel_interleaves_as_these_tests_do():
    from flashinfer.fused_moe import interleave_moe_weights_for_sm90_mixed_gemm

    codes, _ = checkpoint("cuda", 3, 256, 384)
    want = interleave_moe_weights_for_sm90_mixed_gemm(codes, "fp4")
    assert torch.equal(four_bit.interleaved(codes), want)


def by_transformers(given, gate_up, down):
    """DeepSeek-V4's block in float32, with these routed weights: its output and ids."""
    from transformers.models.deepseek_v4 import DeepseekV4Config, modeling_deepseek_v4

    x, table, shared = given["x"], given.get("tid2eid"), given["shared"]
    config = DeepseekV4Config(
        hidden_size=x.shape[1],
        moe_intermediate_size=down.shape[-1],
        n_routed_experts=len(down),
        num_experts_per_tok=given["routing"].top_k,
        routed_scaling_factor=given["routing"].scale,
        swiglu_limit=given["swiglu_limit"],
        vocab_size=1 if table is None else len(table),
        num_hidden_layers=1,
        mlp_layer_types=["moe" if table is None else "hash_moe"],
        experts_implementation="eager",
    )
    with torch.device("meta"):
        block = modeling_deepseek_v4.DeepseekV4SparseMoeBlock(config, 0)
    gate, up = moe_blocks.widened(*shared[:2]).chunk(2)
    state = {
        "gate.weight": given["router"].float(),
        "experts.gate_up_proj": gate_up,
        "experts.down_proj": down,
        "shared_experts.gate_proj.weight": gate,
        "shared_experts.up_proj.weight": up,
        "shared_experts.down_proj.weight": moe_blocks.widened(*shared[2:]),
    }
    if table is None:
        state["gate.e_score_correction_bias"] = given["bias"]
    else:
        state["gate.tid2eid"] = table
    block.load_state_dict(state, assign=True)
    chosen = []
    block.experts.register_forward_pre_hook(lambda _, inputs: chosen.append(inputs[1]))
    with torch.no_grad():
        return block(x.float()[None], given.get("input_ids"))[0], chosen[0]


@pytest.mark.vllm
@native
@pytest.mark.parametrize(
    ("by_id", "apart", "kind", "repack"),
    [
        (False, (0, 20), Mxfp4Experts, as_packed),
        (True, (20, 0), Mxfp4Experts, as_packed),
        (False, (0, 20), TiledMxfp4Experts, as_tiled),
        (True, (20, 0), InterleavedMxfp4Experts, as_interleaved),
    ],
)
def test_it_matches_transformers_on_a_repacked_checkpoint(device, by_id, apart, kind, repack):
    gate_up = checkpoint(device, 8, 256, 2048, apart=apart[0])
    down = checkpoint(device, 8, 2048, 128, apart=apart[1])
    down[1].add_(3)  # The routed experts then count as much as the shared one.
    given = inputs(device, 5, top_k=6, experts=8, by_id=by_id)
    loaded = [it.roll(128, 1) for it in gate_up] if kind is InterleavedMxfp4Experts else gate_up
    given["experts"] = kind(*repack(*loaded), *repack(*down))
    out, ids = ops.mxfp4_moe_block(**given)
    want, wanted_ids = by_transformers(
        given, four_bit.widened_mxfp4(*gate_up), four_bit.widened_mxfp4(*down)
    )
    assert torch.equal(ids.sort()[0], wanted_ids.sort()[0].int())
    assert relative_error(out, want) < ROUNDING
    for fault in {"swiglu_limit": None}, {"routing": V4._replace(scale=1.0)}, {"shared": None}:
        assert relative_error(ops.mxfp4_moe_block(**given | fault)[0], want) > 10 * ROUNDING


@native
@pytest.mark.parametrize(
    ("tokens", "shape"),
    [
        (1, FLASH | {"top_k": 6}),
        (1, PRO | {"top_k": 1, "by_output": True}),
        (2, {"hidden": 5120}),
        (3, {"width": 384, "by_output": True}),
        (1, {"by_id": True, "top_k": 3}),
        (13, {"by_id": True}),
        (32, {"experts": 8}),
        (1, FLASH | {"top_k": 6, "layout": "marlin"}),
        (1, FLASH | {"top_k": 6, "layout": "flashinfer"}),
        (11, {"hidden": 3072, "width": 256, "experts": 8, "by_id": True, "layout": "marlin"}),
        (11, {"hidden": 3072, "width": 384, "experts": 8, "layout": "flashinfer"}),
    ],
)
def test_it_matches_the_reference(device, by_reference, tokens, shape):
    check(inputs(device, tokens, **shape), by_reference)


@native
def test_several_clusters_share_the_units(device, by_reference):
    with patch.object(library, "multiprocessors", return_value=14):
        check(inputs(device, 2), by_reference)


@native
def test_a_ring_that_goes_round_within_one_visit(device, by_reference):
    given = inputs(device, 1, top_k=8, width=640, experts=8)
    check(given | {"shared": None, "swiglu_limit": None}, by_reference)


@native
@pytest.mark.parametrize("tokens", [1, 3])
def test_a_table_may_name_an_expert_twice(device, by_reference, tokens):
    given = inputs(device, tokens, top_k=4, by_id=True)
    rows = [[5, 5, 2, 5], [5, 2, 0, 0], [1, 2, 3, 5]]
    given["tid2eid"] = given["tid2eid"].new_tensor(rows)
    given["input_ids"] = torch.arange(tokens, device=device)
    assert check(given | {"bias": None}, by_reference)[1].tolist() == rows[:tokens]


@native
@pytest.mark.parametrize("token_ids", [[-1], [1, 23, -7, 2, (1 << 32) + 1]])
def test_a_token_whose_id_has_no_row_is_padding(device, by_reference, token_ids):
    given = inputs(device, len(token_ids), by_id=True)
    given["input_ids"] = torch.tensor(token_ids, device=device)
    out, ids = check(given, by_reference)
    real = [0 <= token_id < len(given["tid2eid"]) for token_id in token_ids]
    assert out.any(1).tolist() == (ids != -1).any(1).tolist() == real


@native
def test_a_table_cannot_name_an_expert_that_is_not_there(device, by_reference):
    given = inputs(device, 2, by_id=True)
    given["tid2eid"][:] = given["tid2eid"].new_tensor([-5, 1 << 20])
    assert check(given, by_reference)[1].tolist() == [[0, 15]] * 2


@native
@pytest.mark.parametrize("by_id", [False, True])
def test_padded_rows_choose_nothing_and_may_hold_nan(device, by_reference, by_id):
    given = inputs(device, 4, by_id=by_id)
    given["x"][1::2] = torch.nan
    given["is_padding"] = torch.arange(4, device=device) == 1
    out, ids = check(given | {"real_tokens": torch.tensor(3, device=device).int()}, by_reference)
    assert (ids[1::2] == -1).all() and (ids[::2] >= 0).all() and not out[1::2].any()


@native
def test_the_limit_hides_no_nan_and_it_harms_no_other_row(device):
    given = inputs(device, 3, by_id=True)
    clean, _ = ops.mxfp4_moe_block(**given)
    given["x"][1, 77] = torch.nan
    out, _ = ops.mxfp4_moe_block(**given)
    assert out[1].isnan().all() and torch.equal(out[::2], clean[::2])
    given["x"][1, 77], given["shared"].gate_up_scale[0, 0] = 0, torch.nan
    assert ops.mxfp4_moe_block(**given)[0].isnan().all()


@native
def test_scores_are_as_precise_as_float32_over_the_range_of_logits(device):
    """In each pair of experts, the bias leaves the first just ahead of a score of 0."""
    given = inputs(device, 1, top_k=1, experts=8) | {"shared": None}
    given["x"] = torch.eye(1, 2048, dtype=torch.bfloat16, device=device)
    for logit in -30.0, -12.0, -1.0, 0.0, 0.5, 6.0, 40.0:
        given["router"].zero_()[:, 0] = -200
        given["router"][0, 0] = logit
        score = softplus(torch.tensor(logit, dtype=torch.float64), threshold=50).sqrt()
        for margin, winner in (1 - 2e-6, 0), (1 + 2e-6, 1):
            given["bias"].zero_()[1] = score * margin
            assert ops.mxfp4_moe_block(**given)[1].item() == winner, logit


@native
@pytest.mark.parametrize("size", [2.0**-20, 2.0**20])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_activations_keep_their_range(device, by_reference, size, layout):
    given = inputs(device, 1, layout=layout) | {"swiglu_limit": None}
    check(given | {"x": given["x"] * size, "router": given["router"] / size}, by_reference)


@native
def test_strided_arguments(device):
    def padded(tensor):
        wide = tensor.new_empty(*tensor.shape[:-1], tensor.shape[-1] + 32)
        return wide[..., 16:-16].copy_(tensor)

    given = inputs(device, 3, by_id=True, by_output=True)
    strided = {name: padded(given[name]) for name in ("x", "router", "tid2eid")}
    strided["input_ids"] = given["input_ids"].long().repeat_interleave(2)[::2]
    strided["experts"] = Mxfp4Experts(*map(padded, given["experts"]))
    shared = Mlp(*map(padded, given["shared"]))
    strided["shared"] = shared._replace(gate_up_scale=shared.gate_up_scale.T.contiguous().T)
    assert torch.equal(ops.mxfp4_moe_block(**given | strided)[0], ops.mxfp4_moe_block(**given)[0])


@native
def test_no_tokens(device):
    given = inputs(device, 1, by_id=True)
    out, ids = ops.mxfp4_moe_block(**given | {key: given[key][:0] for key in ("x", "input_ids")})
    assert out.shape == (0, 2048) and ids.shape == (0, 2)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_traces_whole(layout):
    given = inputs(torch.device("cpu"), 1, by_id=True, layout=layout)
    traced = torch.compile(ops.mxfp4_moe_block, fullgraph=True, backend="eager")
    assert torch.equal(traced(**given)[0], ops.mxfp4_moe_block(**given)[0])


@on_gpu
@pytest.mark.parametrize("by_id", [False, True])
@pytest.mark.parametrize(("model", "width"), [(FLASH, 256), (FLASH, 512), (PRO, 384), (PRO, 768)])
def test_both_models_at_4_and_8_ranks_with_the_same_bits(device, by_reference, model, width, by_id):
    for tokens, layout in itertools.product((1, 4, 8, 9, 32), LAYOUTS):
        given = inputs(device, tokens, top_k=6, width=width, by_id=by_id, layout=layout, **model)
        out, _ = check(given, by_reference)
        assert all(torch.equal(ops.mxfp4_moe_block(**given)[0], out) for _ in range(50))


@on_gpu
@pytest.mark.parametrize("tokens", [1, 6, 32])
def test_a_graph_of_several_layers_replays_with_other_inputs(device, tokens):
    given = inputs(device, tokens, top_k=6, width=512, by_id=True, **FLASH)

    def model():
        x = given["x"]
        for table in given["tid2eid"], None, None, None:
            x = ops.mxfp4_moe_block(**given | {"x": x, "tid2eid": table})[0]
        return x

    model()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = model()
    for _ in range(50):
        given["x"].normal_(), given["input_ids"].random_(len(given["tid2eid"]))
        graph.replay()
        assert torch.equal(got, model())


@pytest.mark.vllm
@on_gpu
def test_it_is_at_least_as_precise_as_hummings_gemms(device):
    from humming.forward import humming_forward

    def through(x, gate_up, down):
        gate, up = gate_up(x).chunk(2, -1)
        return down(silu(gate) * up)

    def theirs(stored):
        config, tensors = humming_packing.packed(*(part[0] for part in stored))
        locks = torch.zeros(2048, dtype=torch.int32, device=device)
        return lambda x: humming_forward(config, x, locks=locks, **tensors)

    def exact(stored):
        return lambda x: x.double() @ four_bit.widened_mxfp4(*stored)[0].double().T

    stored = checkpoint(device, 8, 1024, 4096), checkpoint(device, 8, 4096, 512)
    given = inputs(device, 8, top_k=1, hidden=4096, width=512, experts=8, by_id=True)
    given |= {"shared": None, "swiglu_limit": None, "routing": V4._replace(top_k=1, scale=1.0)}
    given["experts"] = Mxfp4Experts(*as_packed(*stored[0]), *as_packed(*stored[1]))
    given["tid2eid"].zero_()
    want, stock = (through(given["x"], *map(side, stored)) for side in (exact, theirs))
    assert relative_error(ops.mxfp4_moe_block(**given)[0], want) <= relative_error(stock, want)


def with_experts(**changes):
    def change(given):
        experts = given["experts"]
        new = {name: edit(getattr(experts, name)) for name, edit in changes.items()}
        return {"experts": experts._replace(**new)}

    return change


@native
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda it: {"x": it["x"].repeat(17, 1), "tid2eid": None}, "at most 32 tokens"),
        (lambda it: {"router": it["router"][:8]}, r"experts.gate_up: expected shape \[8,"),
        (lambda it: {"experts": it["shared"]}, "experts: expected an Mxfp4Experts"),
        (lambda it: {"shared": it["shared"][2:] * 2}, "shared.gate_up: expected shape"),
        (lambda it: {"routing": Routing(2)}, "routing: expected sqrtsoftplus scores, got sigmoid"),
        (lambda it: {"routing": it["routing"]._replace(groups=2)}, "no groups with sqrtsoftplus"),
        (lambda it: {"tid2eid": None, "bias": None}, "bias: expected a tensor where there is no"),
        (lambda it: {"input_ids": None}, "input_ids: expected a tensor beside tid2eid"),
        (lambda it: {"input_ids": it["input_ids"][:1]}, r"input_ids: expected shape \[2\]"),
        (lambda it: {"tid2eid": it["tid2eid"].long()}, "tid2eid: expected dtype torch.int32"),
        (lambda it: {"tid2eid": it["tid2eid"][:, :1]}, r"tid2eid: expected shape \[vocabulary, 2"),
        (lambda it: {"tid2eid": it["tid2eid"][:0]}, "tid2eid: expected at least one row"),
        (lambda it: {"swiglu_limit": 0.0}, "swiglu_limit: expected a positive number"),
        (lambda it: {"swiglu_limit": torch.nan}, "swiglu_limit: expected a positive number"),
        (
            lambda it: {"experts": TiledMxfp4Experts(*it["experts"][:2], *it["experts"][3:5])},
            r"gate_up: expected shape \[16, 128, 512",
        ),
        (
            lambda it: {"experts": InterleavedMxfp4Experts(*it["experts"][:2] * 2)},
            "multiples of 128, got 2048 and 16",
        ),
        # Humming's layout for activations that are quantised by token
        (with_experts(down=lambda it: it.reshape(16, 4, -1)), r"down: expected shape \[16, 2,"),
        (with_experts(down_factor=torch.Tensor.bfloat16), "down_factor: expected dtype"),
        (with_experts(down_factor=lambda it: it.repeat(2)[1:17]), "down_factor: expected rows al"),
        (with_experts(down_scale=lambda it: it[:, :2]), "multiples of 128, got 2048 and 64"),
        (lambda it: inputs(it["x"].device, 2, hidden=1024), "of 1024, from 2048"),
    ],
)
def test_bad_input_is_refused(device, change, message):
    given = inputs(device, 2, by_id=True)
    with pytest.raises(InputError, match=message):
        ops.mxfp4_moe_block(**given | change(given))


def test_the_other_blocks_refuse_its_scores():
    given = inputs(torch.device("cpu"), 1)
    del given["swiglu_limit"]
    for op in ops.moe_block, ops.int4_moe_block:
        with pytest.raises(InputError, match="routing: expected sigmoid scores"):
            op(**given | {"experts": given["shared"], "shared": None})


FP8 = layers.Projection("shared", Quant.FP8_GROUP128, "a GEMM")
PACKED = layers.Projection("experts", gemm=mxfp4.PACKED_EXPERTS)
BLOCK = layers.Mlp(512, (PACKED, FP8, FP8), experts=256, routing=V4, swiglu_limit=10.0)


def verdict(fusion, hidden=4096, **changes):
    layer = layers.Layer(0, hidden, "bfloat16", (), mlp=replace(BLOCK, **changes))
    launch = Launch("a host", (), compiled=False, readable_gemms=(FP8.gemm,))
    context = Context(gpu=GPUS["sm90"], launch=launch, kernels=Kernels(), backend=Backend.NATIVE)
    decision = fusion.spec.guard(layer, context)
    return decision.enabled or decision.reason


@pytest.mark.parametrize("by_token_id", [False, True])
@pytest.mark.parametrize(("model", "width"), [(FLASH, 256), (FLASH, 512), (PRO, 384), (PRO, 768)])
def test_it_is_planned_for_both_models(model, width, by_token_id):
    assert verdict(Fusion.MXFP4_MOE_BLOCK, width=width, by_token_id=by_token_id, **model) is True


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"width": 192}, "a multiple of 128, got 192"),
        ({"width": 2048}, "up to 1024 wide"),
        ({"routing": Routing(6)}, "sqrtsoftplus scores"),
        ({"swiglu_limit": 0.0}, "must be positive"),
        ({"projections": (FP8,) * 3}, "are not MXFP4 experts"),
        ({"projections": (PACKED, layers.Projection("shared"))}, "shared are not in DeepSeek's"),
        ({"projections": (PACKED, replace(FP8, gemm="Marlin"))}, "read the weights of Marlin"),
    ],
)
def test_and_not_where_it_does_not_fit(changes, reason):
    assert reason in verdict(Fusion.MXFP4_MOE_BLOCK, **changes)


@pytest.mark.parametrize("fusion", [Fusion.MOE_BLOCK, Fusion.INT4_MOE_BLOCK, Fusion.MOE_SILU_QUANT])
def test_no_other_fusion_takes_its_scores_its_limit_or_its_table(fusion):
    sigmoid = {"routing": Routing(6)}
    assert "sigmoid scores" in verdict(fusion, swiglu_limit=None)
    assert "swiglu_limit" in verdict(fusion, **sigmoid)
    assert "token id" in verdict(fusion, swiglu_limit=None, by_token_id=True, **sigmoid)
    assert "swiglu_limit" in verdict(Fusion.DENSE_MLP, experts=0)


@pytest.mark.parametrize(
    ("name", "routing"), [("int4_moe_block", Routing(2)), ("mxfp4_moe_block", V4._replace(top_k=2))]
)
def test_each_batch_of_the_benchmark_chooses_its_own_experts(name, routing):
    mlp = layers.Mlp(128, (), experts=8, routing=routing)
    sizes = 256, MlaShape(1, 1, 1, 1, 1, 1), Quant.NONE, CacheLayout.FP8, None, torch.float8_e4m3fn
    layer = layers.Layer(0, 256, "bfloat16", (), mlp=mlp)
    work = Workload(*sizes, torch.device("cpu"), layer=layer, planned=frozenset({name}))
    step = getattr(bench.Ours(work), name)
    first, second = (step(Inputs(work, 3)) for _ in range(2))
    assert bench.timed(work) == [name] and relative_error(first, second) > 1
    with pytest.raises(NotImplementedError):
        step(Inputs(work, 33))
