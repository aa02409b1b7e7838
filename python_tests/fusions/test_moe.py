"""`moe_block` and `mlp` against their reference."""

import functools

import pytest
import torch

import moe_blocks
from devices import native, on_gpu
from mlafuse import ops
from mlafuse.errors import InputError
from mlafuse.fusions.moe import trial
from mlafuse.ops import Mlp, Routing
from mlafuse.runtime.readback import relative_error
from mlafuse.runtime.scratch import Scratch

R1 = Routing(top_k=8, groups=8, top_groups=4, scale=2.5)
FLAT = Routing(top_k=8, scale=2.5)
SMALL = Routing(top_k=2, scale=1.8)
ROUNDING = 0.004  # of the activations and of the result, to bfloat16


def inputs(device, tokens, *, hidden=2048, width=128, experts=16, routing=SMALL):
    scratch = Scratch(device, torch.bfloat16, torch.float8_e4m3fn)
    layer = trial.random_layer(scratch, hidden=hidden, width=width, experts=experts)
    return {"x": trial.random_tokens(scratch, tokens, hidden), "routing": routing, **layer}


def check(given, by_reference):
    out, ids = ops.moe_block(**given)
    with by_reference():
        want, wanted_ids = ops.moe_block(**given)
    assert torch.equal(ids, wanted_ids)
    for token in range(len(out)):
        assert relative_error(out[token], want[token]) < ROUNDING, token
    return out, ids


@native
@pytest.mark.parametrize(
    ("tokens", "shape"),
    [
        (1, {"hidden": 7168, "experts": 256, "routing": R1._replace(top_k=3)}),
        (1, {"hidden": 6144, "experts": 384, "routing": FLAT._replace(top_k=2)}),
        (2, {"experts": 256, "routing": R1._replace(round_logits=True)}),
        (2, {"experts": 384, "routing": R1._replace(top_k=3, renormalise=False)}),
        (3, {"experts": 64, "routing": Routing(top_k=4, groups=8, top_groups=1)}),
        (3, {"width": 256}),
        (2, {"width": 384}),
        (2, {"width": 1024}),
        (13, {}),
        (37, {"experts": 8}),
    ],
)
def test_it_matches_the_reference(device, by_reference, tokens, shape):
    check(inputs(device, tokens, **shape), by_reference)


@on_gpu
@pytest.mark.parametrize("width", [128, 256, 512])
@pytest.mark.parametrize(
    ("hidden", "experts", "routing"), [(7168, 256, R1), (7168, 384, FLAT), (6144, 256, FLAT)]
)
def test_each_model_at_each_tensor_parallel_size(
    device, by_reference, hidden, experts, routing, width
):
    for tokens in 1, 4, 8, 9, 32, 33, 64:
        shape = {"hidden": hidden, "width": width, "experts": experts, "routing": routing}
        check(inputs(device, tokens, **shape), by_reference)


@on_gpu
@pytest.mark.parametrize(("tokens", "width"), [(1, 128), (4, 256), (13, 128)])
def test_no_buffer_is_refilled_before_it_is_read(device, tokens, width):
    """Another stream's copies delay loads at random, and small experts refill quickly from L2."""
    given = inputs(device, tokens, hidden=7168, width=width, experts=384, routing=FLAT)
    want, _ = ops.moe_block(**given)
    other, large = torch.cuda.Stream(), torch.ones(1 << 26, device=device)
    differences = want.new_zeros((), dtype=torch.int64)
    for turn in range(2000):
        if turn % 4 == 0:
            with torch.cuda.stream(other):
                large.neg_()
        differences += (ops.moe_block(**given)[0] != want).sum()
    assert differences == 0


@native
@pytest.mark.parametrize(("tokens", "width"), [(1, 128), (5, 640), (11, 768)])
def test_a_dense_mlp(device, by_reference, tokens, width):
    given = inputs(device, tokens, width=width)
    out = ops.mlp(given["x"], given["shared"])
    with by_reference():
        assert relative_error(out, ops.mlp(given["x"], given["shared"])) < ROUNDING


@native
def test_all_tokens_on_one_expert(device, by_reference):
    given = inputs(device, 64, routing=Routing(top_k=1))
    given["bias"][11] = 5
    assert check(given, by_reference)[1].unique().tolist() == [11]


@native
def test_all_tokens_on_different_experts(device, by_reference):
    given = inputs(device, 16, routing=Routing(top_k=1))
    given["router"] = given["x"].flip(0) / 256
    assert check(given, by_reference)[1].flatten().tolist() == list(range(16))[::-1]


@native
def test_ties_go_to_the_lower_index(device, by_reference):
    given = inputs(device, 1, experts=256, routing=Routing(top_k=3, groups=8, top_groups=2))
    given["router"], given["bias"] = given["router"] * 0, given["bias"] * 0
    assert check(given, by_reference)[1].tolist() == [[0, 1, 2]]


@native
def test_without_a_shared_expert(device, by_reference):
    check(inputs(device, 3) | {"shared": None}, by_reference)


@native
@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("real", [0, 2])
@pytest.mark.parametrize("how", ["is_padding", "real_tokens"])
def test_padded_rows_choose_nothing_and_may_hold_nan(device, by_reference, how, real, shared):
    given = inputs(device, 4) | ({} if shared else {"shared": None})
    given["x"][real:] = torch.nan
    padding = {
        "is_padding": torch.arange(4, device=device) >= real,
        "real_tokens": torch.tensor([real], dtype=torch.int32, device=device),
    }
    out, ids = check(given | {how: padding[how]}, by_reference)
    assert (ids[real:] == -1).all() and (ids[:real] >= 0).all()
    assert not out[real:].any()


@native
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_row_that_is_not_finite_harms_no_other(device, poison):
    given = inputs(device, 3, experts=64, routing=Routing(top_k=3, groups=8, top_groups=2))
    clean, _ = ops.moe_block(**given)
    given["x"][1, 77] = poison
    out, ids = ops.moe_block(**given)
    assert not out[1].isfinite().any()
    assert relative_error(out[::2], clean[::2]) < 1e-3
    assert len(set(ids[1].tolist()) & set(range(64))) == 3


@native
@pytest.mark.parametrize("size", [2.0**-20, 2.0**20])
def test_activations_far_outside_float16(device, by_reference, size):
    given = inputs(device, 2)
    check(given | {"x": given["x"] * size, "router": given["router"] / size}, by_reference)


@native
def test_every_fp8_code_is_read_exactly(device):
    """One activation is 1, so the output is a column of the down projection."""
    given = inputs(device, 1)
    gate_up = torch.zeros(256, 2048, device=device)
    gate_up[5, 0], gate_up[128 + 5, 0] = 64, 1 / 64
    codes = torch.arange(2048, device=device).to(torch.uint8)
    codes[codes % 128 == 127] = 0
    down = given["shared"].down.clone()
    down.view(torch.uint8)[:, 5] = codes
    ones = functools.partial(torch.ones, device=device)
    weights = Mlp(gate_up.to(down.dtype), ones(2, 16), down, ones(16, 1))
    assert torch.equal(ops.mlp(torch.ones_like(given["x"]), weights)[0], down[:, 5].bfloat16())


@native
def test_strided_arguments(device, by_reference):
    given = inputs(device, 3, width=256)

    def padded(tensor):
        wide = torch.empty(*tensor.shape[:-1], tensor.shape[-1] + 32, device=device)
        return wide.to(tensor.dtype)[..., 16:-16].copy_(tensor)

    def relaid(mlp):
        by_column = [scale.mT.contiguous().mT for scale in (mlp.gate_up_scale, mlp.down_scale)]
        return Mlp(padded(mlp.gate_up), by_column[0], padded(mlp.down), by_column[1])

    strided = {name: padded(given[name]) for name in ("x", "router")}
    strided |= {name: relaid(given[name]) for name in ("experts", "shared")}
    assert torch.equal(check(given | strided, by_reference)[0], ops.moe_block(**given)[0])


@pytest.mark.vllm  # which brings transformers
@native
def test_two_ranks_sum_to_what_transformers_gives_for_the_whole(device):
    given = inputs(device, 5, width=256, experts=32, routing=Routing(4, 4, top_groups=2, scale=2.5))

    def share(mlp, rank):
        rows = [
            tensor.unflatten(-2, (2, 2, -1))[..., rank, :, :].flatten(-3, -2) for tensor in mlp[:2]
        ]
        return Mlp(*rows, *(tensor.chunk(2, -1)[rank] for tensor in mlp[2:]))

    ranks = [
        ops.moe_block(**given | {name: share(given[name], rank) for name in ("experts", "shared")})
        for rank in range(2)
    ]
    want, ids = moe_blocks.by_transformers(**given)
    assert all(torch.equal(chosen.sort()[0], ids.sort()[0].int()) for _, chosen in ranks)
    assert relative_error(ranks[0][0].float() + ranks[1][0], want) < ROUNDING


@on_gpu
@pytest.mark.parametrize("tokens", [1, 6, 40])
def test_every_replay_of_a_graph_gives_the_same_bits(device, tokens):
    given = inputs(device, tokens, hidden=7168, width=256, experts=256, routing=R1)

    def layers():
        x = given["x"]
        for _ in range(6):
            x = torch.nn.functional.rms_norm(ops.moe_block(**given | {"x": x})[0], [7168])
        return ops.moe_block(**given | {"x": ops.mlp(x, given["shared"])})[0]

    want = layers()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = layers()
    for _ in range(200):
        graph.replay()
        assert torch.equal(got, want)


@native
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda it: {"x": it["x"].repeat(33, 1)}, "at most 64 tokens"),
        (lambda it: {"x": it["x"].half(), "router": it["router"].half()}, "need bfloat16"),
        (lambda it: {"bias": it["bias"].bfloat16()}, "bias: expected dtype torch.float32"),
        (lambda it: {"router": it["router"][:8]}, r"experts.gate_up: expected shape \[8,"),
        (lambda it: {"shared": it["experts"]}, "shared.gate_up: expected shape"),
        (lambda it: {"experts": it["experts"][:2]}, "experts: expected an Mlp"),
        (lambda it: {"routing": 2}, "routing: expected a Routing"),
        (lambda it: {"routing": Routing(top_k=0)}, "top_k must be from 1 to 16"),
        (lambda it: {"routing": Routing(top_k=2.0)}, "top_k: expected an integer"),
        (lambda it: {"routing": Routing(top_k=2, scale=torch.nan)}, "scale must be finite"),
        (lambda it: {"routing": Routing(top_k=9)}, "a top-k of up to 8"),
        (lambda it: {"routing": Routing(top_k=2, groups=3)}, "3 equal groups"),
        (lambda it: {"routing": Routing(top_k=2, groups=4)}, "got 4 of 4"),
        (lambda it: {"routing": Routing(top_k=2, top_groups=2)}, "top_groups must be"),
        (lambda it: {"is_padding": it["bias"] > 0}, r"is_padding: expected shape \[2\]"),
        (lambda it: {"real_tokens": it["bias"][0].long()}, "real_tokens: expected dtype"),
    ],
)
def test_bad_input_is_refused(device, change, message):
    given = inputs(device, 2)
    with pytest.raises(InputError, match=message):
        ops.moe_block(**given | change(given))


@native
def test_no_tokens(device):
    given = inputs(device, 1)
    out, ids = ops.moe_block(**given | {"x": given["x"][:0]})
    assert (out.shape, ids.shape) == ((0, 2048), (0, 2))
