"""A wrong argument is named, with what was expected and what came, and nothing is written."""

import inspect

import pytest
import torch

import layers
import v4_prologues
from fusions import (
    test_attention,
    test_grouped_output,
    test_hyper,
    test_linear,
    test_moe,
    test_moe_int4,
    test_moe_mxfp4,
    test_sparse_attention,
    test_window_attention,
)
from mlafuse import ops
from mlafuse.errors import InputError
from mlafuse.formats import CacheLayout, Quant
from tensors import assert_same_bytes

FP8 = torch.float8_e4m3fn


def ones(*size, dtype=torch.bfloat16, device="cpu"):
    return torch.ones(size, dtype=dtype, device=device)


def refused(op, arguments, message):
    tensors = [
        value for value in arguments.values() if torch.is_tensor(value) and not value.is_meta
    ]
    before = [tensor.clone() for tensor in tensors]
    with pytest.raises(ValueError, match=message):
        op(**arguments)
    assert all(torch.equal(a.float(), b.float()) for a, b in zip(tensors, before, strict=True))


def norm_arguments(device="cpu"):
    x, residual, weight = (
        ones(2, 256, device=device),
        ones(2, 256, device=device),
        ones(256, device=device),
    )
    return {"x": x, "weight": weight, "eps": 1e-6, "format": "fp8-group128", "residual": residual}


def store_arguments(device="cpu"):
    return {
        "cache": ones(2, 4, 576, dtype=FP8, device=device),
        "slots": torch.tensor([0, 1], device=device),
        "latent": ones(2, 512, device=device) * 2,
        "rope": ones(2, 64, device=device),
        "layout": "fp8",
    }


def rope_arguments(device="cpu"):
    return store_arguments(device) | {
        "query": ones(2, 4, 192, device=device),
        "weight": ones(512, device=device),
        "eps": 1e-6,
        "positions": torch.tensor([0, 1], device=device),
        "cos_sin": ones(8, 64, device=device),
        "w_uk": ones(4, 128, 512, device=device),
        "decode_query": ones(1, 4, 576, device=device),
    }


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"x": ones(2, 256, dtype=torch.float32)},
            "x: expected dtype torch.bfloat16 or torch.float16, got torch.float32",
        ),
        ({"x": ones(1, 2, 256)}, r"x: expected shape \[tokens, width\], got \[1, 2, 256\]"),
        (
            {"x": ones(256, 2).T},
            r"x: expected stride 1 in the last dimension, got strides \(1, 2\)",
        ),
        ({"x": ones(2, 192)}, "x: expected a width that is a positive multiple of 128 .* got 192"),
        ({"weight": ones(128)}, r"weight: expected shape \[256\], got \[128\]"),
        ({"weight": ones(256, dtype=torch.float16)}, "weight: expected dtype .* got torch.float16"),
        ({"weight": ones(256, device="meta")}, "weight: expected device cpu, got meta"),
        ({"residual": ones(3, 256)}, r"residual: expected shape \[2, 256\], got \[3, 256\]"),
        ({"residual": ones(1, 256).expand(2, 256)}, "residual: expected rows that do not overlap"),
        ({"eps": -1.0}, "eps: expected a number that is not negative, got -1"),
        (
            {"format": "fp8-row"},
            "format: unknown value 'fp8-row'; valid values are none, fp8-static",
        ),
        ({"format": "fp8-group128:wide"}, "format option: unknown value 'wide'"),
        ({"format": "fp8-group128:tma:column"}, "format: expected one layout, got tma and column"),
        ({"format": "fp8-token:group:floored"}, "format: expected one rule, got group and floored"),
        ({"format": "fp8-token:tma"}, "format: fp8-token has no groups"),
        ({"format": "fp8-group128:packed"}, "format: packed scales hold exponents"),
        ({"format": "fp8-tensor"}, "format: expected one of none, .* got fp8-tensor"),
        ({"format": "nvfp4:tma"}, "format: nvfp4 takes no option but row or swizzled"),
        ({"format": "mxfp8:floored"}, "format: mxfp8 takes no option but row or swizzled"),
        ({"format": "fp8-group128:swizzled"}, "format: only microscaling formats are swizzled"),
        ({"format": "mxfp4", "x": ones(2, 48)}, "x: .* multiple of 32 for mxfp4, got 48"),
        ({"format": "mxfp4", "scale": 1.0}, "scale: expected None for mxfp4, got a tensor"),
        ({"format": "nvfp4", "scale": torch.ones(2)}, r"scale: expected shape \[1\], got \[2\]"),
        ({"format": "fp8-static"}, "scale: expected a tensor for fp8-static, got None"),
        ({"scale": 1.0}, "scale: expected None for fp8-group128, got a tensor"),
        ({"fp8_dtype": torch.float8_e5m2}, "fp8_dtype: expected .* got torch.float8_e5m2"),
    ],
)
def test_norm_quant(change, message):
    refused(ops.norm_quant, norm_arguments() | change, message)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"layout": "fp4"},
            "layout: unknown value 'fp4'; valid values are 16-bit, fp8, fp8_ds_mla",
        ),
        (
            {"cache": ones(2, 4, 576, dtype=torch.uint8)},
            "cache: expected dtype torch.float8_e4m3fn or .* got torch.uint8",
        ),
        ({"layout": "16-bit"}, "cache: expected dtype torch.bfloat16, got torch.float8_e4m3fn"),
        (
            {"layout": "fp8_ds_mla"},
            r"cache: expected shape \[blocks, block_size, 656\], got \[2, 4, 576\]",
        ),
        (
            {"layout": "fp8_ds_mla", "latent": ones(2, 448)},
            "latent, rope: .* needs a latent width of 512 .* got 448",
        ),
        (
            {"slots": ones(2)},
            "slots: expected dtype torch.int64 or torch.int32, got torch.bfloat16",
        ),
        ({"slots": torch.arange(3)}, "slots: expected at most 2, .* got 3"),
        ({"rope": ones(3, 64)}, r"rope: expected shape \[2, rope_width\], got \[3, 64\]"),
        ({"scale": torch.ones(2)}, r"scale: expected shape \[1\], got \[2\]"),
    ],
)
def test_both_stores(change, message):
    refused(ops.store_kv, store_arguments() | change, message)
    refused(ops.rope_store, rope_arguments() | change, message)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"slots": None}, "slots: expected a tensor, since cache is given, got None"),
        ({"positions": torch.arange(1)}, r"positions: expected shape \[2\], got \[1\]"),
        ({"cos_sin": ones(8, 32)}, r"cos_sin: expected shape \[positions, 64\], got \[8, 32\]"),
        ({"cos_sin": ones(0, 64)}, "cos_sin: expected one row or more"),
        ({"query": ones(2, 4, 64)}, "query: expected heads wider than 64"),
        ({"latent_out": ones(2, 576)}, r"latent_out: expected shape \[2, 512\]"),
        ({"w_uk": None}, "w_uk: expected a tensor, since decode_query is given"),
        ({"w_uk": ones(4, 512, 128)}, r"w_uk: expected shape \[4, 128, 512\]"),
        ({"decode_query": ones(3, 4, 576)}, "decode_query: expected at most 2 rows, got 3"),
        ({"decode_query": ones(1, 4, 576, dtype=FP8)}, "query_scale: expected a tensor"),
    ],
)
def test_rope_store(change, message):
    refused(ops.rope_store, rope_arguments() | change, message)


def test_concat_k():
    refused(
        ops.concat_k, {"nope": ones(2, 4, 128), "rope": ones(3, 64)}, r"rope: expected shape \[2,"
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": ones(2, 384)}, "x: expected a width that is a positive multiple of 256, got 384"),
        ({"x": ones(2, 256, dtype=torch.float32)}, "x: expected dtype"),
        ({"format": "fp8-token"}, "format: expected fp8-group128"),
        ({"format": "fp8-group128:packed:ue8m0"}, "scales that are not packed"),
        ({"fp8_dtype": torch.float16}, "fp8_dtype: expected"),
    ],
)
def test_silu_quant(change, message):
    refused(ops.silu_quant, every_argument("silu_quant") | change, message)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"routed": ones(2, 64)}, r"routed: expected shape \[tokens, top_k, width\]"),
        ({"routed": ones(2, 0, 64)}, "routed: expected at least one expert"),
        ({"shared": ones(3, 64)}, r"shared: expected shape \[2, 64\]"),
        ({"shared": ones(2, 64, dtype=torch.float16)}, "shared: expected dtype"),
        ({"routed_scale": float("nan")}, "routed_scale: expected a positive number"),
    ],
)
def test_moe_sum(change, message):
    refused(ops.moe_sum, every_argument("moe_sum") | change, message)


def every_argument(name):
    """A valid call of a public op, with every tensor that it takes."""
    floats, outputs = torch.float32, {"latent_out": ones(2, 512), "rope_out": ones(2, 64)}
    scales = {"scale": torch.tensor(0.5), "query_scale": torch.tensor(0.25)}
    rope = rope_arguments() | outputs | scales | {"decode_query": ones(1, 4, 576, dtype=FP8)}
    if name in ("moe_block", "mlp"):
        block = test_moe.inputs(torch.device("cpu"), tokens=2, hidden=128)
        padding = {"is_padding": ones(2).bool(), "real_tokens": torch.tensor(1).int()}
        return {"x": block["x"], "weights": block["shared"]} if name == "mlp" else block | padding
    if name == "int4_moe_block":
        return test_moe_int4.inputs(torch.device("cpu"), tokens=2, hidden=128)
    if name == "mxfp4_moe_block":
        return test_moe_mxfp4.inputs(torch.device("cpu"), tokens=2, hidden=128, by_id=True)
    if name == "decode_attention":
        given = test_attention.inputs(torch.device("cpu"), lengths=[9, 3], layout=CacheLayout.FP8)
        return given | {"scale": scales["scale"], "out": ones(2, 2, 128)}
    if name == "sparse_attention":
        given = test_sparse_attention.inputs(torch.device("cpu"), lengths=[9, 3], tokens=[2, 1])
        return given | {"lengths": ones(3, dtype=torch.int32)}
    if name == "hyper_connection":
        return test_hyper.inputs(torch.device("cpu"), tokens=2) | {"out": ones(2, 4, 512)}
    if name == "window_attention":
        given = test_window_attention.inputs(torch.device("cpu"), [9, 3], [5, 70], selected=32)
        return given | {"out": ones(2, 8, 512)}
    if name == "grouped_output":
        return test_grouped_output.inputs(torch.device("cpu"), tokens=2)
    if name == "input_projections":
        return v4_prologues.input_arguments("cpu", tokens=2, hidden=128)
    if name == "window_query":
        return v4_prologues.query_arguments("cpu", tokens=2, q_latent=128)
    if name == "linear":
        x, projection = test_linear.inputs(torch.device("cpu"), Quant.FP8_GROUP128, tokens=2)
        return {"x": x, "projection": projection}
    if name == "decode_prologue":
        rest = {
            key: rope[key] for key in rope.keys() - {"query", "latent", "rope", "weight", "eps"}
        }
        rows = {key: ones(2, 256) for key in ("x", "residual", "normed_out")}
        weights = layers.layer(layers.Widths(256, 128, 128), 4, ("fp8-group128",) * 2, "cpu")
        return rest | rows | weights | {"q_latent_out": ones(2, 128)}
    return {
        "norm_quant": norm_arguments() | {"format": "fp8-static", "scale": scales["scale"]},
        "store_kv": store_arguments() | {"scale": scales["scale"]},
        "rope_store": rope,
        "indexer": {
            **{key: rope[key] for key in ("eps", "positions", "cos_sin", "slots")},
            **{key: ones(128, dtype=floats) for key in ("norm_weight", "norm_bias")},
            "query": ones(2, 4, 128),
            "key": ones(2, 128),
            "weights": ones(2, 4),
            "softmax_scale": 0.1,
            "cache": ones(2, 4, 132, dtype=torch.uint8),
            "selection": ones(2, 8, dtype=torch.int32),
        },
        "concat_k": {"nope": ones(2, 4, 128), "rope": ones(2, 64)},
        "silu_quant": {"x": ones(2, 256), "format": "fp8-group128"},
        "moe_sum": {"routed": ones(2, 4, 64), "shared": ones(2, 64), "routed_scale": 2.5},
        "gather_kv": {
            "cache": rope["cache"],
            "table": ones(1, 1, dtype=torch.int32),
            "starts": torch.tensor([0, 2]),
            "out": ones(2, 4, 576),
        },
    }[name]


def parameters_of(name):
    return inspect.signature(getattr(ops, name)).parameters


OPS = [name for name in ops.__all__ if inspect.isfunction(getattr(ops, name))]
PARAMETERS = [(name, parameter) for name in OPS for parameter in parameters_of(name)]
NORMS = "input_norm", "q_norm", "kv_norm"


@pytest.mark.parametrize(("name", "parameter"), PARAMETERS)
@pytest.mark.parametrize("wrong", [[[1.0, 2.0]], "false"], ids=["list", "string"])
def test_an_argument_of_another_type_is_named(name, parameter, wrong):
    op, given = getattr(ops, name), every_argument(name)
    op(**given)
    refused(op, given | {parameter: wrong}, f"^{parameter}: ")


@pytest.mark.parametrize(
    ("name", "parameter"),
    [pair for pair in PARAMETERS if "None" not in str(parameters_of(pair[0])[pair[1]].annotation)],
)
def test_so_is_none_where_it_is_no_choice(name, parameter):
    refused(getattr(ops, name), every_argument(name) | {parameter: None}, f"^{parameter}: ")


@pytest.mark.parametrize(
    ("name", "parameter"),
    [("decode_prologue", part) for part in (*NORMS, "a_proj", "q_b_proj")]
    + [("linear", "projection"), ("input_projections", "wqa_wkv")]
    + [("window_query", "wq_b"), ("window_query", "index_wq_b")],
)
def test_so_is_a_list_within_a_norm_or_a_projection(name, parameter):
    given = every_argument(name)
    for index in range(len(given[parameter])):
        parts = [*given[parameter][:index], [1.0], *given[parameter][index + 1 :]]
        refused(getattr(ops, name), given | {parameter: tuple(parts)}, f"^{parameter}")


@pytest.mark.parametrize("field", ops.Context._fields)
def test_so_is_a_list_within_a_context(field):
    given = test_attention.changed(every_argument("decode_attention"), **{field: [1]})
    refused(ops.decode_attention, given, f"^{field}: ")


def test_a_projections_format_has_one_layout():
    given = every_argument("decode_prologue")
    change = {"q_b_proj": (*given["q_b_proj"][:2], "fp8-group128:tma:column")}
    refused(ops.decode_prologue, given | change, "^q_b_proj's format: expected one layout")


@pytest.mark.parametrize("eps", [-2.0, float("nan"), float("inf"), 1e39])
def test_every_epsilon_is_finite_and_not_negative(eps):
    for name in "norm_quant", "rope_store", "indexer":
        refused(getattr(ops, name), every_argument(name) | {"eps": eps}, "^eps: expected a number")
    given = every_argument("decode_prologue")
    for norm in NORMS:
        change = {norm: (given[norm][0], eps)}
        refused(ops.decode_prologue, given | change, f"^{norm}: expected an epsilon")


@pytest.mark.parametrize("name", [name for name, key in PARAMETERS if key == "softmax_scale"])
def test_every_softmax_scale_is_finite(name):
    given = every_argument(name) | {"softmax_scale": float("nan")}
    refused(getattr(ops, name), given, "^softmax_scale: expected a number that is finite")


SCALES = [pair for pair in PARAMETERS if pair[1] in ("scale", "query_scale")]


@pytest.mark.parametrize(("name", "parameter"), SCALES)
def test_a_scale_that_would_make_nan_is_refused(name, parameter):
    for scale in 0, -1.0, 1e-50, float("nan"), float("inf"):
        with pytest.raises(InputError, match=f"^{parameter}: expected a positive number"):
            getattr(ops, name)(**every_argument(name) | {parameter: scale})


@pytest.mark.parametrize(("name", "parameter"), SCALES)
def test_a_scale_may_be_a_float(name, parameter):
    def outcome(scale):
        torch.manual_seed(0)
        given = every_argument(name)
        returned = getattr(ops, name)(**given | {parameter: scale}) or ()
        return [*returned, *filter(torch.is_tensor, given.values())]

    for got, want in zip(outcome(0.3), outcome(torch.tensor([0.3])), strict=True):
        assert_same_bytes(got, want)


def test_the_plain_format_may_name_its_default_layout():
    given = norm_arguments() | {"residual": None}
    normed, scales = ops.norm_quant(**given | {"format": "none:row"})
    assert scales is None
    assert_same_bytes(normed, ops.norm_quant(**given | {"format": "none"})[0])


def test_what_only_kernels_refuse(device):
    shifted = ones(2, 1024, device=device)[:, 1:]
    refused(
        ops.norm_quant,
        norm_arguments(device) | {"x": shifted[:, :256]},
        "x: expected rows aligned to 16 bytes, got strides .* offset 1",
    )
    refused(
        ops.rope_store,
        rope_arguments(device) | {"rope": shifted[:, :64]},
        "rope: expected rows aligned to 16 bytes",
    )
    wide = {
        "x": ones(1, 32768, device=device),
        "weight": ones(32768, device=device),
        "residual": None,
    }
    refused(ops.norm_quant, norm_arguments(device) | wide, "x: .* up to 16384, got 32768")


@pytest.mark.gpu
def test_mixed_devices():
    change = {"slots": torch.arange(2)}
    refused(
        ops.store_kv, store_arguments("cuda") | change, "slots: expected device cuda:0, got cpu"
    )
