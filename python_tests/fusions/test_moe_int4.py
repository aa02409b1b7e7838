"""`int4_moe_block` against its reference, and that against the hosts' own repacking."""

import pytest
import torch

import humming_packing
from devices import native, on_gpu
from mlafuse import ops
from mlafuse.errors import InputError
from mlafuse.fusions.moe.trial import random_tokens
from mlafuse.fusions.moe_4bit import reference, trial
from mlafuse.ops import Mlp, PlainMlp, Routing
from mlafuse.runtime.readback import relative_error
from mlafuse.runtime.scratch import Scratch

KIMI = {"hidden": 7168, "experts": 384, "routing": Routing(top_k=8, scale=2.827)}
SMALL = Routing(top_k=2, scale=1.8)
ROUNDING = 0.004  # of the activations and of the result, to bfloat16


def inputs(device, tokens, *, hidden=2048, width=64, experts=16, routing=SMALL):
    scratch = Scratch(device, torch.bfloat16, torch.float8_e4m3fn)
    layer = trial.int4_layer(scratch, hidden=hidden, width=width, experts=experts)
    return {"x": random_tokens(scratch, tokens, hidden), "routing": routing, **layer}


def check(given, by_reference):
    out, ids = ops.int4_moe_block(**given)
    with by_reference():
        want, wanted_ids = ops.int4_moe_block(**given)
    assert torch.equal(ids, wanted_ids)
    for token in range(len(out)):
        assert relative_error(out[token], want[token]) < ROUNDING, token
    return out, ids


def codes_and_scales(outputs=128, inputs=256):
    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(16, (outputs, inputs), generator=generator, dtype=torch.int32)
    scales = torch.randn(outputs, inputs // 32, generator=generator).bfloat16()
    return codes, scales


def assert_reads(tiles, tiled_scales, codes, scales):
    want = (codes - 8) * scales.float().repeat_interleave(32, 1)
    assert torch.equal(reference.widened_int4(tiles, tiled_scales), want)


@pytest.mark.vllm
def test_the_reference_reads_the_tiles_of_marlins_own_packing():
    from vllm.model_executor.layers.quantization.utils import marlin_utils, marlin_utils_test

    codes, scales = codes_and_scales()
    order = marlin_utils_test.get_weight_perm(4)
    tiles = marlin_utils_test.marlin_weights(codes.T, 256, 128, 4, order)
    assert_reads(tiles, marlin_utils.marlin_permute_scales(scales.T, 256, 128, 32), codes, scales)


@pytest.mark.vllm
def test_and_those_of_hummings():
    from humming import dtypes, transform

    codes, scales = codes_and_scales()
    words = (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8).view(torch.int32)
    with humming_packing.on_the_cpu():
        tiles = transform.transform_humming_weight(
            words, dtypes.uint4, dtypes.bfloat16, packed=True
        )
        assert_reads(tiles, transform.transform_humming_weight_scale(scales), codes, scales)


def test_the_trials_weights_hold_every_code():
    tiles = inputs(torch.device("cpu"), 1)["experts"].gate_up
    assert all(len((tiles >> shift & 15).unique()) == 16 for shift in range(0, 32, 4))


@native
@pytest.mark.parametrize(
    ("tokens", "shape"),
    [
        (1, KIMI | {"routing": Routing(top_k=1)}),
        (1, {"routing": Routing(top_k=8), "width": 320}),
        (2, {"hidden": 3072, "width": 128, "experts": 64, "routing": Routing(3, 8, top_groups=2)}),
        (13, {}),
        (32, {"experts": 8}),
    ],
)
def test_it_matches_the_reference(device, by_reference, tokens, shape):
    check(inputs(device, tokens, **shape), by_reference)


@native
def test_all_tokens_on_one_expert_and_no_shared_one(device, by_reference):
    given = inputs(device, 19, routing=Routing(top_k=1)) | {"shared": None}
    given["bias"][11] = 5
    assert check(given, by_reference)[1].unique().tolist() == [11]


@native
def test_all_tokens_on_different_experts(device, by_reference):
    given = inputs(device, 16, routing=Routing(top_k=1))
    given["router"] = given["x"].flip(0) / 256
    assert check(given, by_reference)[1].flatten().tolist() == list(range(16))[::-1]


@native
@pytest.mark.parametrize("real", [0, 2])
def test_padded_rows_choose_nothing_and_may_hold_nan(device, by_reference, real):
    given = inputs(device, 4)
    given["x"][real:] = torch.nan
    out, ids = check(given | {"is_padding": torch.arange(4, device=device) >= real}, by_reference)
    assert (ids[real:] == -1).all() and (ids[:real] >= 0).all()
    assert not out[real:].any()


@native
def test_a_row_that_is_not_finite_harms_no_other(device):
    given = inputs(device, 3)
    clean, _ = ops.int4_moe_block(**given)
    given["x"][1, 77] = torch.inf
    out, _ = ops.int4_moe_block(**given)
    assert not out[1].isfinite().any() and relative_error(out[::2], clean[::2]) < 1e-3


@native
def test_inputs_far_from_zero_on_average_cost_no_precision(device, by_reference):
    """The kernels subtract the weights' offset only from a group's sum."""
    given = inputs(device, 2) | {"shared": None}
    check(given | {"x": given["x"] + 64, "router": given["router"] * 0}, by_reference)


@native
def test_strided_arguments(device):
    def padded(tensor):
        wide = tensor.new_empty(*tensor.shape[:-1], tensor.shape[-1] + 32)
        return wide[..., 16:-16].copy_(tensor)

    given = inputs(device, 3)
    strided = {"x": padded(given["x"]), "experts": Mlp(*map(padded, given["experts"]))}
    strided["shared"] = PlainMlp(*map(padded, given["shared"]))
    assert torch.equal(ops.int4_moe_block(**given | strided)[0], ops.int4_moe_block(**given)[0])


@on_gpu
@pytest.mark.parametrize("width", [128, 256, 512])
def test_kimi_at_each_tensor_parallel_size_with_the_same_bits(device, by_reference, width):
    for tokens in 1, 4, 8, 9, 32:
        given = inputs(device, tokens, width=width, **KIMI)
        out, _ = check(given, by_reference)
        assert all(torch.equal(ops.int4_moe_block(**given)[0], out) for _ in range(50))


@native
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda it: {"x": it["x"].repeat(17, 1)}, "at most 32 tokens"),
        (lambda it: {"router": it["router"][:8]}, r"experts.gate_up: expected shape \[8,"),
        (lambda it: {"shared": it["experts"]}, "shared: expected a PlainMlp"),
        (lambda it: {"shared": it["shared"][::-1]}, "shared.gate_up: expected shape"),
        (
            lambda it: {"experts": it["experts"]._replace(down=it["experts"].down.float())},
            "experts.down: expected dtype torch.int32",
        ),
        (lambda it: inputs(it["x"].device, 2, hidden=1024), "of 1024, from 2048"),
    ],
)
def test_bad_input_is_refused(device, change, message):
    given = inputs(device, 2)
    with pytest.raises(InputError, match=message):
        ops.int4_moe_block(**given | change(given))
