"""A sparse layer's indexer inside `decode_prologue`."""

import pytest
import torch

import layers
from devices import native, on_gpu
from fusions.test_decode_prologue import BLOCK, PLAIN, TOKEN, device, inputs, run  # noqa: F401
from layers import DEEPSEEK, FP8, GLM_5, GLM_FLASH
from mlafuse import ops
from mlafuse.errors import InputError
from mlafuse.formats import Quant
from mlafuse.fusions.projections.trial import random_index
from mlafuse.runtime.readback import index_keys, relative_error
from mlafuse.runtime.scratch import Scratch
from tensors import assert_same_bytes

# A last bit of the 16-bit projection moves one FP8 value in some twenty by a step of 6 to 12%.
REQUANTISED = 0.03


def with_index(given, heads=8, form=BLOCK, **options):
    x = given["x"]
    scratch, widths = Scratch(x.device, x.dtype, FP8), (x.shape[1], len(given["q_norm"][0]))
    index = random_index(
        scratch,
        widths,
        heads=heads,
        quants=(Quant(options.pop("key", form)), Quant(form)),
        tokens=len(x),
    )
    table = scratch.random(layers.POSITIONS, 64, dtype=options.pop("table", None))
    return given | {"index": index._replace(cos_sin=table, **options)}


def indexed(given, op=ops.decode_prologue):
    """Every output of the op, in memory of its own."""
    names = ("query_out", "weights_out", "cache", "selection")
    own = {name: torch.zeros_like(getattr(given["index"], name)) for name in names}
    got = run(given | {"index": given["index"]._replace(**own)}, op=op)
    return got | {f"index.{name}": output for name, output in own.items()}


def scored(query, weights, cache):
    """What the scoring depends on, whichever scales were chosen."""
    keys, scales = index_keys(cache.cpu())
    return query.float().cpu() * weights.cpu()[..., None], keys.view(FP8).float() * scales[:, None]


def dense(weight, scale, quant):
    if quant == Quant.NONE:
        return weight.double()
    spread = (
        scale.repeat_interleave(128, 0).repeat_interleave(128, 1) if scale.dim() == 2 else scale
    )
    return weight.double() * spread.view(len(weight), -1)


def check(given, by_reference):
    """Against products in float64 from the kernel's own norms, and then `indexer`'s reference."""
    got, index = indexed(given), given["index"]
    both = torch.cat([dense(*index.key_proj), index.weights_proj.double()])
    keys = (got.get("normed_out", given["x"]).double() @ both.T).bfloat16()
    query = (got["q_latent_out"].double() @ dense(*index.query_proj).T).bfloat16()
    cache, selection = torch.zeros_like(index.cache), torch.zeros_like(index.selection)
    shared = ("norm_weight", "norm_bias", "eps", "softmax_scale", "cos_sin", "neox", "hadamard")
    with by_reference():
        parts = query.unflatten(1, (-1, 128)), keys[:, :128], keys[:, 128:]
        options = {name: getattr(index, name) for name in shared} | {
            "positions": given["positions"]
        }
        wanted = ops.indexer(*parts, **options, ue8m0=index.ue8m0, selection=selection)
        ops.indexer(*parts, **options, ue8m0=index.key_ue8m0, cache=cache, slots=index.slots)
    ours = scored(got["index.query_out"], got["index.weights_out"], got["index.cache"])
    for mine, theirs in zip(ours, scored(*wanted, cache), strict=True):
        for row in range(len(mine)):
            assert (mine[row] - theirs[row]).norm() <= REQUANTISED * theirs[row].norm(), row
    scales = index_keys(got["index.cache"].cpu())[1]
    assert bool((torch.frexp(scales[scales > 0]).mantissa == 0.5).all()) == index.key_ue8m0
    assert_same_bytes(got["index.selection"], selection)
    for name, want in run(given | {"index": None}).items():
        assert_same_bytes(got[name], want)


@native
@pytest.mark.parametrize(
    ("widths", "heads", "form", "tokens", "entry", "options"),
    [
        (GLM_FLASH, 8, BLOCK, 1, "residual", {"neox": False, "key": PLAIN}),
        (GLM_FLASH, 40, BLOCK, 1, "normed", {"hadamard": True, "key_ue8m0": False}),
        (GLM_FLASH, 8, TOKEN, 9, "normed", {"table": torch.float32}),
        (GLM_FLASH, 8, PLAIN, 17, "norm", {"ue8m0": False, "key_ue8m0": False}),
        (DEEPSEEK, 8, PLAIN, 2, "normed", {}),  # two slabs of weights
    ],
)
def test_each_kind_of_kernel(device, by_reference, widths, heads, form, tokens, entry, options):  # noqa: F811
    given = inputs(device, widths, 1, (form, form), tokens, entry)
    check(with_index(given, heads, form, **options), by_reference)


@on_gpu
@pytest.mark.parametrize(("widths", "heads", "index_heads"), [(DEEPSEEK, 16, 64), (GLM_5, 8, 32)])
@pytest.mark.parametrize("form", [BLOCK, TOKEN, PLAIN])
@pytest.mark.parametrize("entry", ["residual", "normed"])
def test_real_shapes(device, by_reference, widths, heads, index_heads, form, entry):  # noqa: F811
    for tokens in 1, 4, 13, 32:
        given = inputs(device, widths, heads, (form, form), tokens, entry)
        options = (
            {"hadamard": True, "key_ue8m0": False} if tokens % 2 else {"neox": False, "key": PLAIN}
        )
        given = with_index(given, index_heads, form, **options)
        check(given, by_reference)
        first = indexed(given)
        for _ in range(10):
            for name, again in indexed(given).items():
                assert_same_bytes(again, first[name])


@native
def test_the_op_makes_the_norm_that_the_indexer_reads(device, by_reference):  # noqa: F811
    """No `normed_out` is given. This also holds the kernels to the op's own reference."""
    given = with_index(inputs(device, heads=1, tokens=2))

    def without_copy(**arguments):
        ops.decode_prologue(**arguments | {"normed_out": None})

    names = [f"index.{name}" for name in ("query_out", "weights_out", "cache")]
    got, whole = indexed(given, op=without_copy), indexed(given)
    with by_reference():
        want = indexed(given, op=without_copy)
    for name in names:
        assert_same_bytes(got[name], whole[name])
    for mine, theirs in zip(
        scored(*map(got.get, names)), scored(*map(want.get, names)), strict=True
    ):
        assert relative_error(mine, theirs) < REQUANTISED


@native
def test_a_token_does_not_depend_on_padding_beside_it(device):  # noqa: F811
    given = with_index(inputs(device, heads=1, tokens=3, entry="normed"))
    clean = indexed(given)
    given["x"][1:] = torch.nan
    given["positions"][1:] = 1 << 40
    spoilt = indexed(given)
    for name in "index.query_out", "index.weights_out":
        assert_same_bytes(spoilt[name][:1], clean[name][:1])


@pytest.mark.parametrize("device", ["emulated"], indirect=True)
def test_bad_input_is_named(device):  # noqa: F811
    given = with_index(inputs(device))
    index, (weight, _, quant) = given["index"], given["index"].query_proj
    for message, spoilt in {
        "index: expected an Index": tuple(index),
        "index.key_proj: expected a tuple": index._replace(key_proj=None),
        "index.key_proj: expected shape": index._replace(key_proj=index.query_proj),
        "index.weights_proj: expected dtype": index._replace(
            weights_proj=index.weights_proj.float()
        ),
        "index.query_proj: expected scales": index._replace(query_proj=(weight, None, quant)),
        "index.query_out: expected dtype": index._replace(query_out=index.query_out.float()),
        "index.weights_out: expected shape": index._replace(weights_out=index.weights_out[:1]),
        "slots: expected a tensor": index._replace(slots=None),
        "a multiple of 8 heads": with_index(given, heads=4)["index"],
    }.items():
        with pytest.raises(InputError, match=message):
            run(given | {"index": spoilt})
