"""The indexer op against the six kernels that SGLang runs for DeepSeek-V3.2."""

import pytest
import torch

from mlafuse import ops
from mlafuse.formats.indexer import ROPE_WIDTH, TOKEN_BYTES, WIDTH
from mlafuse.runtime.readback import index_keys

pytestmark = [pytest.mark.gpu, pytest.mark.sglang]

HEADS, PAGE, PAGES, EPS = 64, 64, 40, 1e-6


def by_the_host(query, key, weight, bias, positions, table, cache, slots):
    from flashinfer.norm import layernorm
    from sglang.kernels.ops.attention.rope import apply_rope_with_cos_sin_cache_inplace as rotate
    from sglang.kernels.ops.quantization.act_quant_triton import act_quant
    from sglang.srt.layers.attention.dsa import dsa_indexer as host

    query, key = query.clone(), layernorm(key, weight, bias, EPS)
    parts = query[..., :ROPE_WIDTH], key[:, None, :ROPE_WIDTH]
    rotate(*parts, table, positions, is_neox=True)
    host.fused_store_index_k_cache(host.rotate_activation(key), cache.flatten(1), slots, PAGE)
    return act_quant(host.rotate_activation(query), WIDTH, "ue8m0")


def differing(one, other):
    return float((one.view(torch.uint8) != other.view(torch.uint8)).float().mean())


@pytest.mark.parametrize("tokens", [3, 2049])
def test_queries_and_cache_are_the_hosts(tokens):
    torch.manual_seed(0)
    with torch.device("cuda"):
        query, key = torch.randn(tokens, HEADS, WIDTH).bfloat16(), torch.randn(tokens, WIDTH)
        gates, angles = torch.randn(tokens, HEADS), 7 * torch.rand(4096, ROPE_WIDTH // 2)
        norm, positions = (1 + torch.rand(WIDTH), torch.rand(WIDTH)), torch.randperm(4096)[:tokens]
        slots = torch.randperm(PAGES * PAGE)[:tokens]
        ours, theirs = torch.zeros(2, PAGES, PAGE, TOKEN_BYTES, dtype=torch.uint8)
    key, table = key.bfloat16(), torch.cat([angles.cos(), angles.sin()], 1)
    values, weights = ops.indexer(
        *(query, key, gates, *norm, EPS),
        softmax_scale=WIDTH**-0.5,
        positions=positions,
        cos_sin=table,
        hadamard=True,
        cache=ours,
        slots=slots,
    )
    want, scales = by_the_host(query, key, *norm, positions, table, theirs, slots)
    (keys, key_scales), (want_keys, want_key_scales) = index_keys(ours), index_keys(theirs)
    shares = differing(values, want), differing(keys[slots], want_keys[slots])
    print(f"\nbytes that differ: {shares[0]:.2e} of queries, {shares[1]:.2e} of keys")
    # Sums in another order move a 16-bit value now and then, and one in 16 of those an FP8 one.
    assert max(shares) < 0.005
    torch.testing.assert_close(key_scales, want_key_scales, rtol=2**-7, atol=0)
    torch.testing.assert_close(weights, gates * scales[..., 0] * (WIDTH * HEADS) ** -0.5)
