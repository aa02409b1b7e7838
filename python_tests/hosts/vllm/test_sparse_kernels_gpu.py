"""Our ops against the two Triton kernels of vLLM's sparse models."""

import pytest
import torch

from mlafuse import ops
from mlafuse.runtime.readback import index_keys
from tensors import assert_last_bit_only, assert_same_bytes, random

pytestmark = [pytest.mark.gpu, pytest.mark.vllm]

TOKENS, POSITIONS = 300, 5000
# Sums in another order move float32 by a last bit, which seldom reaches FP8. Rounding to 16 bits on
# the way would move one value in thirty.
SELDOM = 0.001


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def rotary(dtype=torch.bfloat16):
    angles = torch.rand(POSITIONS, 32, device="cuda") * 7
    table = torch.cat([angles.cos(), angles.sin()], 1).to(dtype)
    return torch.randint(POSITIONS, (TOKENS,), device="cuda"), table


def our_indexer(query, key, weights, norm, positions, table, neox, **outputs):
    return ops.indexer(
        *(query, key, weights, *norm, 1e-6),
        softmax_scale=128**-0.5,
        positions=positions,
        cos_sin=table,
        neox=neox,
        **outputs,
    )


@pytest.mark.parametrize(("heads", "neox"), [(64, True), (32, False)])
@pytest.mark.parametrize("table_dtype", [torch.bfloat16, torch.float32])
def test_the_queries(heads, neox, table_dtype):
    from vllm.models.deepseek_v32.common.kernels import fused_q

    positions, table = rotary(table_dtype)
    index_query = random("cuda", TOKENS, heads, 128) * random("cuda", TOKENS, heads, 1).mul(3).exp()
    index_query[0] = 0
    query, weights = random("cuda", TOKENS, 16, 192), random("cuda", TOKENS, heads)
    want_query, want_weights, want_rope = fused_q(
        *(positions, query[..., 128:], table, index_query, table, query[..., :128]),
        *(torch.ones(1, device="cuda"), weights, 128**-0.5, heads**-0.5),
        index_rope_interleave=not neox,
        quantize_mqa=False,
    )
    norm = random("cuda", 128).float(), random("cuda", 128).float()
    got = our_indexer(
        index_query, random("cuda", TOKENS, 128), weights, norm, positions, table, neox
    )
    keys = random("cuda", TOKENS, 512), random("cuda", TOKENS, 64), random("cuda", 512), 1e-6
    ops.rope_store(query, *keys, positions=positions, cos_sin=table)
    assert_same_bytes(got[1], want_weights)
    for ours, theirs in (got[0], want_query), (query[..., 128:], want_rope):
        if table_dtype == torch.bfloat16:
            assert_same_bytes(ours, theirs)
        else:  # The products are no longer exact, and Triton fuses one into the sum.
            assert (ours.float() != theirs.float()).float().mean() <= SELDOM


@pytest.mark.parametrize(("layout", "neox"), [("fp8_ds_mla", True), ("16-bit", False)])
def test_both_caches_and_the_selection(layout, neox):
    from vllm.models.deepseek_v32.common.kernels import fused_norm_rope

    def memory():
        cache = torch.full((8, 64, 656 if scaled else 1152), 0x55, dtype=torch.uint8, device="cuda")
        return (
            cache if scaled else cache.view(torch.bfloat16),
            torch.full((8, 64, 132), 0x55, dtype=torch.uint8, device="cuda"),
            torch.zeros(TOKENS + 1, 2048, dtype=torch.int32, device="cuda"),
        )

    scaled, (positions, table) = layout == "fp8_ds_mla", rotary()
    latent, rope, key, gain = (
        random("cuda", TOKENS, 512),
        random("cuda", TOKENS, 64),
        random("cuda", TOKENS, 128),
        random("cuda", 512),
    )
    latent[1, :128] = 0
    norm = random("cuda", 128).float(), random("cuda", 128).float()
    slots = torch.randperm(8 * 64, device="cuda")[:TOKENS]
    slots[-3:] = -1
    got, want = memory(), memory()
    ops.rope_store(
        *(random("cuda", TOKENS, 1, 192), latent, rope, gain, 1e-6),
        positions=positions,
        cos_sin=table,
        cache=got[0],
        slots=slots,
        layout=layout,
        round_latent=False,
    )
    our_indexer(
        *(
            random("cuda", TOKENS, 1, 128),
            key,
            random("cuda", TOKENS, 1),
            norm,
            positions,
            table,
            neox,
        ),
        cache=got[1],
        slots=slots,
        selection=got[2][:TOKENS],
    )
    fused_norm_rope(
        *(positions, latent, gain, 1e-6, latent, gain, 1e-6, rope, table),
        *(key, *norm, 1e-6, table, want[2]),
        slot_mapping=slots,
        indexer_k_cache=want[1],
        mla_kv_cache=want[0],
        mla_kv_cache_dtype=layout if scaled else "auto",
        index_rope_interleave=not neox,
    )
    assert_last_bit_only(got[0][..., :512], want[0][..., :512], SELDOM)
    assert_same_bytes(got[0][..., 512:], want[0][..., 512:])
    (keys, scales), (want_keys, want_scales) = index_keys(got[1]), index_keys(want[1])
    assert_last_bit_only(keys, want_keys, SELDOM)
    assert_same_bytes(scales, want_scales)
    assert_same_bytes(got[2], want[2])
