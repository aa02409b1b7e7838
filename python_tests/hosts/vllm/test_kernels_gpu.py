"""Our ops against vLLM's own kernels: quantisers and stores byte for byte."""

import pytest
import torch

from mlafuse import ops
from tensors import assert_last_bit_only, assert_same_bytes, random

pytestmark = [pytest.mark.gpu, pytest.mark.vllm]

FP8 = torch.float8_e4m3fn
HALVES = [torch.bfloat16, torch.float16]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def host_quantiser(name, scale):
    from vllm import _custom_ops
    from vllm.model_executor.layers.quantization.utils import fp8_utils

    if name in ("fp8-static", "fp8-token"):
        return lambda x: _custom_ops.scaled_fp8_quant(x, scale, use_per_token_if_dynamic=True)
    size = 128 if "128" in name else 64
    if "packed" in name:
        return lambda x: fp8_utils.per_token_group_quant_fp8_packed_for_deepgemm(
            x, size, use_ue8m0=True
        )
    options = {
        "column_major_scales": "column" in name or "tma" in name,
        "tma_aligned_scales": "tma" in name,
    }
    return lambda x: fp8_utils.per_token_group_quant_fp8(
        x, size, use_ue8m0="ue8m0" in name, **options
    )


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("tokens", "width"), [(3, 7168), (1001, 2304)])
@pytest.mark.parametrize(
    "name",
    [
        "fp8-static",
        "fp8-token",
        "fp8-group128",
        "fp8-group128:column",
        "fp8-group128:tma",
        "fp8-group128:tma:ue8m0",
        "fp8-group128:packed:ue8m0",
        "fp8-group64",
        "fp8-group64:column:ue8m0",
    ],
)
def test_quantisers(name, tokens, width, dtype):
    x = random("cuda", tokens, width, dtype=dtype)
    x[1], x[2, :128] = 0, 0
    weight = (random("cuda", width) * torch.logspace(-7, 2, width, device="cuda")).to(dtype)
    scale = torch.tensor([0.21], device="cuda") if name == "fp8-static" else None
    values, scales, normed = ops.norm_quant(x, weight, 1e-6, name, scale=scale, keep_normed=True)
    want, want_scales = host_quantiser(name, scale)(normed)
    assert scales.stride() == want_scales.stride()
    assert_same_bytes(scales, want_scales)
    assert_same_bytes(values, want)


@pytest.mark.parametrize("dtype", HALVES)
def test_norms(dtype):
    from vllm import _custom_ops

    x, residual = random("cuda", 33, 7168, dtype=dtype), random("cuda", 33, 7168, dtype=dtype)
    # vLLM's variants round at different points, which only a weight of ones takes out of play.
    ones, want = x.new_ones(7168), torch.empty_like(x)
    _custom_ops.rms_norm(want, x, ones, 1e-6)
    assert_last_bit_only(ops.norm_quant(x, ones, 1e-6, "none")[0], want)
    weight, total = random("cuda", 7168, dtype=dtype), residual.clone()
    normed, _ = ops.norm_quant(x, weight, 1e-6, "none", total)
    _custom_ops.fused_add_rms_norm(x, residual, weight, 1e-6)
    assert_same_bytes(total, residual)
    torch.testing.assert_close(normed, x, rtol=3 * torch.finfo(dtype).eps, atol=1e-6)


@pytest.mark.parametrize("tokens", [1, 3, 31, 32, 70])
def test_hoppers_block_gemm_gives_the_same_product(tokens):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("vLLM has this GEMM on Hopper only")
    import vllm.model_executor.kernels.linear  # noqa: F401

    from mlafuse.hosts.vllm.blocks.block_gemm import block_gemm

    weight = (random("cuda", 3072, 1536) * 100).clamp(-448, 448).to(FP8)
    weight_scales = torch.exp2(-torch.randint(8, 12, (24, 12), device="cuda").float())
    name = "fp8-group128:tma:ue8m0:swap_ab"
    values, scales, normed = ops.norm_quant(
        random("cuda", tokens, 1536), random("cuda", 1536), 1e-6, name, keep_normed=True
    )
    want = torch.ops.vllm.dynamic_flashinfer_deepgemm_blockscale_gemm(
        normed, weight, weight_scales, 128, True
    )
    assert_same_bytes(block_gemm(values, scales, weight, weight_scales, True), want)


@pytest.mark.parametrize(
    ("layout", "host_name", "row", "cache_dtype", "dtype"),
    [
        *(("16-bit", "auto", 576, dtype, dtype) for dtype in HALVES),
        *(("fp8", "fp8", 576, FP8, dtype) for dtype in HALVES),
        ("fp8_ds_mla", "fp8_ds_mla", 656, torch.uint8, torch.bfloat16),
    ],
)
def test_stores(layout, host_name, row, cache_dtype, dtype):
    from vllm import _custom_ops

    rows = (random("cuda", 300, 576) * torch.logspace(-5, 2.5, 300, device="cuda")[:, None]).to(
        dtype
    )
    rows[7, :128] = 0
    slots, scale = torch.randperm(320, device="cuda")[:290] - 1, torch.tensor(0.3, device="cuda")
    ours = torch.ones(5, 64, row, device="cuda").to(cache_dtype)
    theirs = ours.clone()
    ops.store_kv(ours, slots, rows[:, :512], rows[:, 512:], layout, scale)
    target = theirs if layout == "16-bit" else theirs.view(torch.uint8)
    _custom_ops.concat_and_cache_mla(rows[:, :512], rows[:, 512:], target, slots, host_name, scale)
    assert_same_bytes(ours, theirs)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("neox", [False, True])
def test_rope(neox, dtype):
    from vllm import _custom_ops

    query, keys, table = (
        random("cuda", *size, dtype=dtype) for size in [(70, 16, 192), (70, 576), (99, 64)]
    )
    positions = torch.randint(99, (70,), device="cuda")
    want_query, want_rope = query[..., 128:].contiguous(), keys[:, 512:].contiguous()
    _custom_ops.rotary_embedding(positions, want_query, want_rope, 64, table, neox)
    rope = torch.empty_like(want_rope)
    ops.rope_store(
        query,
        keys[:, :512],
        keys[:, 512:],
        keys[0, :512],
        1e-6,
        positions=positions,
        cos_sin=table,
        neox=neox,
        rope_out=rope,
    )
    assert_same_bytes(query[..., 128:], want_query)
    assert_same_bytes(rope, want_rope)


def test_decode_query_and_prefill_keys():
    from types import SimpleNamespace

    from vllm import _custom_ops
    from vllm.model_executor.layers.attention.mla_attention import MLACommonBaseImpl

    query, keys, w_uk = (
        random("cuda", 70, 16, 192),
        random("cuda", 70, 576),
        random("cuda", 16, 128, 512).abs(),
    )
    query[..., :128].abs_()  # no cancellation, so the order of the sum moves only last bits
    got, scale = query.new_empty(70, 16, 576, dtype=FP8), torch.tensor([0.3], device="cuda")
    unrotated = {"positions": torch.zeros(70, device="cuda").long(), "cos_sin": None}
    ops.rope_store(
        query,
        keys[:, :512],
        keys[:, 512:],
        keys[0, :512],
        1e-6,
        **unrotated,
        w_uk=w_uk,
        decode_query=got,
        query_scale=scale,
    )
    rows = torch.cat(
        [torch.bmm(query[..., :128].transpose(0, 1), w_uk).transpose(0, 1), query[..., 128:]], -1
    )
    assert_last_bit_only(got.flatten(1), _custom_ops.scaled_fp8_quant(rows.flatten(1), scale)[0])
    plain = SimpleNamespace(_use_flashinfer_concat_mla_k=False)
    want = MLACommonBaseImpl._concat_k_nope_k_pe(plain, query[..., :128], keys[:, None, 512:])
    assert_same_bytes(ops.concat_k(query[..., :128], keys[:, 512:]), want)
