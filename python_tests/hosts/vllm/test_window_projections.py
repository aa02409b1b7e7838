"""DeepSeek-V4's fused prologue against vLLM's own kernels."""

import pytest
import torch

from devices import on_gpu
from mlafuse import ops
from mlafuse.runtime.readback import read_v4_cache, relative_error
from posing import run_in_subprocess
from tensors import assert_last_bit_only, assert_same_bytes
from v4_prologues import (
    dequantised,
    exact_arguments,
    input_arguments,
    pages_of,
    projected,
    query_arguments,
    unrounded,
)

pytestmark = pytest.mark.vllm


def exact_product(x, projection):
    return (x.double() @ dequantised(projection).T).bfloat16()


def _compare_with_the_triton_kernels():
    """vLLM has the step after `wq_b` in Triton only for Intel's GPUs."""
    from vllm.models.deepseek_v4.common.ops import fused_indexer_q
    from vllm.models.deepseek_v4.xpu.xpu_qnorm_rope_kv_fp8_insert import (
        xpu_qnorm_rope_kv_fp8_insert,
    )

    from vllm_on_cpu import round_as_a_gpu

    round_as_a_gpu()
    given = exact_arguments("cpu", tokens=3, heads=2) | {"slots": torch.tensor([4, -1, 1])}
    given["index_wq_b"][0].view(torch.uint8)[:128] = 0  # This head takes the scale's floor.
    positions, table, want_pages = given["positions"], given["cos_sin"], pages_of(given["cache"])
    want_pages = want_pages.clone()
    query, index_query, weights = ops.window_query(**given)

    q_latent, key = (given["latents"] * torch.cat([given["q_norm"], given["kv_norm"]])).split(
        1024, 1
    )
    heads = (q_latent.double() @ dequantised(given["wq_b"]).T).float().view(3, 2, 512)
    xpu_qnorm_rope_kv_fp8_insert(
        heads, key.contiguous(), want_pages, given["slots"], positions, table, 0.0, 2
    )
    assert_last_bit_only(query, heads.bfloat16())
    assert_same_bytes(pages_of(given["cache"]), want_pages)

    heads = exact_product(q_latent, given["index_wq_b"]).view(3, 4, 128)
    want_query, want_weights = torch.empty_like(index_query), torch.empty_like(weights)
    fused_indexer_q._FUSED_INDEXER_Q_ROPE_QUANT_TRITON_KERNEL(
        *(positions, heads, table, given["index_weights"], 128**-0.5, 4**-0.5),
        *(want_query, want_weights),
        fp8_max=448.0,
        use_fnuz=False,
    )
    assert_same_bytes(index_query, want_query)
    assert_same_bytes(weights, want_weights)
    return weights.numel()


def test_the_reference_equals_the_triton_kernels():
    assert run_in_subprocess(_compare_with_the_triton_kernels, env={"TRITON_INTERPRET": "1"}) == 12


def block_fp8_product(x, projection):
    from vllm.model_executor.layers.quantization.utils import fp8_utils

    values, scales = fp8_utils.per_token_group_quant_fp8(x, 128, use_ue8m0=False)
    return fp8_utils.w8a8_triton_block_scaled_mm(
        values, projection[0], scales, projection[1], [128, 128], torch.bfloat16
    )


def as_vllm(given, pages, multiply):
    """What `window_query` returns, by vLLM's kernels. The keys go to `pages`."""
    import vllm._custom_ops  # noqa: F401  It loads the kernels.
    from vllm.models.common.ops.fused_qk_rmsnorm import fused_q_kv_rmsnorm
    from vllm.models.deepseek_v4.common.ops.fused_indexer_q import fused_indexer_q_rope_quant

    eps, positions, table = given["eps"], given["positions"], given["cos_sin"]
    latents = given["latents"].split([len(given["q_norm"]), 512], 1)
    q_latent, key = fused_q_kv_rmsnorm(*latents, given["q_norm"], given["kv_norm"], eps)
    heads = multiply(q_latent, given["wq_b"]).unflatten(1, (-1, 512))
    query = torch.ops._C.fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert(
        heads, key, pages, given["slots"], positions, table, 64, eps, given["cache"].shape[1]
    )
    heads = multiply(q_latent, given["index_wq_b"]).unflatten(1, (-1, 128))
    scales = 128**-0.5, heads.shape[1] ** -0.5
    return query, *fused_indexer_q_rope_quant(
        positions, heads, table, given["index_weights"], *scales
    )


@on_gpu
@pytest.mark.parametrize(("hidden", "q_latent"), [(4096, 1024), (7168, 1536)])
@pytest.mark.parametrize("tokens", [1, 16, 32])
def test_no_result_is_further_from_float64_than_vllms(device, hidden, q_latent, tokens):
    given = input_arguments(device, tokens, hidden, q_latent + 512, sides=(2048, 512, 64))
    x, ours, wanted = given["x"], ops.input_projections(**given), projected(given)
    theirs = block_fp8_product(x, given["wqa_wkv"])
    assert relative_error(ours[0], wanted[0]) <= relative_error(theirs, wanted[0])
    # Both sum in float32, in different orders.
    theirs = torch.mm(x, given["compressor"].T, out_dtype=torch.float32)
    assert relative_error(ours[1], wanted[1]) <= max(relative_error(theirs, wanted[1]), 2**-18)

    given = query_arguments(device, tokens, q_latent, heads=16, index_heads=64, block_size=64)
    pages, (want_query, _, want_index) = pages_of(given["cache"]).clone(), unrounded(given)
    ours = ops.window_query(**given, padded_heads=64)
    theirs = as_vllm(given, pages, block_fp8_product)
    errors = [
        (
            relative_error(query[:, :16], want_query),
            relative_error(index_query.float() * weights[..., None], want_index),
        )
        for query, index_query, weights in (ours, theirs)
    ]
    assert all(left <= right for left, right in zip(*errors, strict=True))
    assert_same_bytes(ours[0][:, 16:], theirs[0][:, 16:])
    # The order of the norm's sum may move a rare value by one step.
    caches = given["cache"], pages[:, : 64 * 584].unflatten(1, (64, 584))
    keys = [torch.cat(read_v4_cache(cache), 1)[given["slots"]] for cache in caches]
    assert relative_error(*keys) < 0.005


@on_gpu
def test_exact_sums_give_the_bytes_of_vllms_kernels(device):
    given = exact_arguments(device, tokens=13, heads=16, index_heads=64, block_size=64)
    # With a coarse table, a fused multiply-add rounds as a product and a sum do.
    given |= {"cos_sin": given["cos_sin"].bfloat16().float(), "slots": given["slots"][:11]}
    given["slots"][1] = -1
    pages = pages_of(given["cache"]).clone()
    ours, theirs = ops.window_query(**given, padded_heads=64), as_vllm(given, pages, exact_product)
    assert_same_bytes(pages_of(given["cache"]), pages)
    assert_same_bytes(ours[1], theirs[1])
    torch.testing.assert_close(ours[2], theirs[2], rtol=2**-22, atol=0)
    assert relative_error(ours[0], theirs[0]) < 0.004  # vLLM rounds a head before its norm too.
