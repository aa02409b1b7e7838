import pytest
import torch

from devices import native
from mlafuse import ops
from mlafuse.formats import CacheLayout
from mlafuse.runtime.readback import empty_cache
from tensors import assert_last_bit_only, assert_same_bytes, random

FP8 = torch.float8_e4m3fn
# Heads, latent, nope, rope: DeepSeek and Kimi, GLM, MiniCPM3, no RoPE, and one that no tile fits.
SHAPES = [(3, 512, 128, 64), (2, 512, 192, 64), (5, 256, 64, 32), (2, 512, 256, 0), (1, 72, 40, 16)]


def check(
    device,
    by_reference,
    shape=SHAPES[0],
    *,
    tokens=7,
    decodes=3,
    dtype=torch.bfloat16,
    layout="fp8",
    neox=False,
    table_dtype=None,
    rotates=True,
    transposed=False,
):
    heads, width, nope, rope = shape

    def small_integers(*size):
        # Their sums are exact in any order, so the product can be compared bit for bit.
        return torch.randint(-3, 4, size, device=device).to(dtype)

    query = torch.cat(
        [small_integers(tokens, heads, nope), random(device, tokens, heads, rope, dtype=dtype)], -1
    )
    keys, weight = (
        random(device, tokens, 64 + width + rope, dtype=dtype)[:, 64:],
        random(device, width, dtype=dtype),
    )
    w_uk = small_integers(heads, 2 * nope, width)[:, :nope] / 16
    scale = torch.tensor(0.07, device=device)
    fixed = {
        "positions": torch.randint(50, (tokens,), device=device),
        "cos_sin": torch.randn(50, rope, device=device).to(table_dtype or dtype)
        if rotates and rope
        else None,
        "neox": neox,
        "slots": torch.randperm(tokens, device=device)[: tokens - 1] - 1,
        "layout": layout,
        "scale": scale,
        "w_uk": w_uk.mT.contiguous().mT if transposed else w_uk,
        "query_scale": scale if layout == "fp8" else None,
    }

    def run():
        own = query.clone()
        outputs = {
            "cache": empty_cache(CacheLayout(layout), tokens, 2, width, rope, dtype, FP8).to(
                device
            ),
            "latent_out": query.new_zeros(tokens, width),
            "rope_out": query.new_zeros(tokens, rope),
            "decode_query": query.new_zeros(
                decodes + 1, heads, width + rope, dtype=FP8 if layout == "fp8" else dtype
            ),
        }
        given = outputs | {"decode_query": outputs["decode_query"][:decodes]}
        ops.rope_store(own, keys[:, :width], keys[:, width:], weight, 1e-6, **fixed, **given)
        return outputs | {"query": own}

    got = run()
    with by_reference():
        want = run()
        assert_last_bit_only(got["latent_out"], want["latent_out"])
        ops.store_kv(
            want["cache"], fixed["slots"], got["latent_out"], got["rope_out"], layout, scale
        )
    for name in ("rope_out", "query", "decode_query", "cache"):
        assert_same_bytes(got[name], want[name])


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("neox", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_shapes(device, by_reference, shape, neox, dtype):
    check(device, by_reference, shape, neox=neox, dtype=dtype)


@pytest.mark.parametrize("layout", list(CacheLayout))
@pytest.mark.parametrize("table_dtype", [None, torch.float32])
@pytest.mark.parametrize("transposed", [False, True])
def test_layouts_tables_and_both_ways_to_absorb(
    device, by_reference, layout, table_dtype, transposed
):
    check(device, by_reference, layout=layout, table_dtype=table_dtype, transposed=transposed)


@pytest.mark.parametrize(
    ("tokens", "decodes"), [(1, 1), (9, 0), (8, 8), (35, 33), (300, 32), (300, 290)]
)
def test_batches(device, by_reference, tokens, decodes):
    shape = (128, 512, 128, 64) if device.type == "cuda" else (2, 64, 32, 16)
    check(device, by_reference, shape, tokens=tokens, decodes=decodes)


@native
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("shape", "tokens", "layout"),
    [
        ((130, 32, 64, 16), 75, "fp8"),  # a block takes three rounds, and one warp has columns
        ((65, 160, 32, 16), 9, "16-bit"),
        ((130, 32, 160, 16), 41, "16-bit"),
    ],
)
def test_a_block_that_multiplies_many_tokens(
    device, by_reference, shape, tokens, layout, transposed
):
    options = {"tokens": tokens, "decodes": tokens, "layout": layout, "transposed": transposed}
    check(device, by_reference, shape, **options)


@native
@pytest.mark.parametrize("decodes", [0, 2])
def test_a_batch_so_large_that_a_thread_rotates_two_heads(device, by_reference, decodes):
    check(device, by_reference, (127, 8, 8, 16), tokens=1033, decodes=decodes)


def test_a_rope_part_that_is_not_rotated(device, by_reference):
    check(device, by_reference, rotates=False)


@pytest.mark.parametrize(("neox", "partner"), [(False, 1), (True, 8)])
@pytest.mark.parametrize("position", [1, 10**9])
def test_a_quarter_turn(device, neox, partner, position):
    """Row 1, the last, turns every pair by 90 degrees."""
    table = torch.tensor([[1] * 8 + [0] * 8, [0] * 8 + [1] * 8], device=device).bfloat16()
    query = torch.zeros(1, 1, 8 + 16, device=device).bfloat16()
    query[0, 0, 8] = 5
    rope, latent = query[0, :, 8:].clone(), query.new_ones(1, 8)
    positions = torch.tensor([position], device=device)
    ops.rope_store(
        query,
        latent,
        rope,
        latent[0],
        0,
        positions=positions,
        cos_sin=table,
        neox=neox,
        rope_out=rope,
    )
    want = [5 * (i == partner) for i in range(16)]
    assert query[0, 0, 8:].tolist() == rope[0].tolist() == want


def test_no_tokens(device):
    query, keys = (
        torch.ones(2, 4, 192, device=device).half(),
        torch.ones(2, 576, device=device).half(),
    )
    positions, table = torch.zeros(0, device=device).long(), keys[:, :64] * 3
    ops.rope_store(
        query[:0],
        keys[:0, :512],
        keys[:0, 512:],
        keys[0, :512],
        0,
        positions=positions,
        cos_sin=table,
    )
    assert (query == 1).all()


@pytest.mark.parametrize("round_latent", [True, False])
def test_fp8_from_the_rounded_or_the_exact_norm(device, round_latent):
    """The norm is 17.0156, just over an FP8 tie. As bfloat16 it is 17, the tie, and goes to 16."""
    latent = torch.full((1, 8), 1.03125, device=device).bfloat16()
    cache, zero = torch.zeros(1, 1, 8, device=device).to(FP8), torch.zeros(1, device=device).long()
    ops.rope_store(
        *(latent[None].clone(), latent, latent[:, :0], torch.full_like(latent[0], 33)),
        4 - 1.03125**2,
        positions=zero,
        cos_sin=None,
        cache=cache,
        slots=zero,
        layout="fp8",
        round_latent=round_latent,
    )
    assert cache.float().unique().tolist() == [16 if round_latent else 18]
